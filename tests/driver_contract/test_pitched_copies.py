"""The rules of 2-D and 3-D copies that strided arrays rely on."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64

import numpy as np
import pytest
from support import random_bytes
from support.driver import PAGE, reports
from support.rawcuda import Status

UNIFIED = 4  # a memory type
SIZE = 4096


class End2D(ctypes.Structure):
    _fields_ = (
        ("origin", c_size_t * 2),
        ("type", c_int),
        ("host", c_uint64),
        ("address", c_uint64),
        ("array", c_uint64),
        ("pitch", c_size_t),
    )


class End3D(ctypes.Structure):
    _fields_ = (
        ("origin", c_size_t * 4),
        ("type", c_int),
        ("host", c_uint64),
        ("address", c_uint64),
        ("array", c_uint64 * 2),
        ("pitch", c_size_t),
        ("height", c_size_t),
    )


class Copy2D(ctypes.Structure):
    """CUDA_MEMCPY2D."""

    _fields_ = (("source", End2D), ("target", End2D), ("extent", c_size_t * 2))


class Copy3D(ctypes.Structure):
    """CUDA_MEMCPY3D."""

    _fields_ = (("source", End3D), ("target", End3D), ("extent", c_size_t * 3))


def copy(cuda, target, source, extent, stream=0):
    """Each end is an address, a pitch and, in three dimensions, the rows in a plane."""
    box, end = (Copy2D, End2D) if len(extent) == 2 else (Copy3D, End3D)
    ends = [
        end(type=UNIFIED, **dict(zip(("address", "pitch", "height"), given, strict=False)))
        for given in (source, target)
    ]
    return cuda.status(f"cuMemcpy{len(extent)}DAsync", byref(box(*ends, extent)), stream)


def filled(cuda, address, size=SIZE):
    data = random_bytes(size)
    cuda.upload(address, data)
    return data


def test_rows_need_no_alignment_and_leave_the_gaps_alone(cuda, own):
    source, target = own.memory(SIZE), own.memory(SIZE)
    data, expected = filled(cuda, source), np.zeros(70, "uint8")
    cuda.memset(target, 0, SIZE)
    assert copy(cuda, (target + 2, 7), (source + 1, 13), (3, 10)) == Status.SUCCESS
    expected.reshape(10, 7)[:, 2:5] = data[:130].reshape(10, 13)[:, 1:4]
    assert cuda.download(target, 70) == expected.tobytes()


def test_planes_are_a_number_of_rows_apart(cuda, own):
    source, target = own.memory(SIZE), own.memory(SIZE)
    data = filled(cuda, source)
    assert copy(cuda, (target, 3, 4), (source, 7, 5), (3, 4, 6)) == Status.SUCCESS
    assert cuda.download(target, 72) == data[:210].reshape(6, 5, 7)[:, :4, :3].tobytes()


def test_only_the_last_row_need_fit_in_the_allocation(cuda, own):
    source, target = own.memory(PAGE), own.memory(SIZE)
    last = source + PAGE - 4
    assert copy(cuda, (target, 4), (last - 64, 64), (4, 2)) == Status.SUCCESS
    assert copy(cuda, (target, 4, 2), (last - 64 - 512, 64, 8), (4, 2, 2)) == Status.SUCCESS
    cuda.synchronize()


def test_a_copy_may_cross_mappings(cuda, own):
    source, target = own.reservation(2 * PAGE), own.memory(SIZE)
    for offset in (0, PAGE):
        own.mapping(source + offset, PAGE, own.page(PAGE))
    start = source + PAGE - 130  # the third row lies in both
    data = filled(cuda, start)
    assert copy(cuda, (target, 4), (start, 64), (4, 64)) == Status.SUCCESS
    assert cuda.download(target, 256) == data.reshape(64, 64)[:, :4].tobytes()
    assert copy(cuda, (target, 4, 3), (start, 64, 8), (4, 3, 8)) == Status.SUCCESS
    assert cuda.download(target, 96) == data.reshape(8, 8, 64)[:, :3, :4].tobytes()


@pytest.mark.parametrize("pitches", [(8, 7), (7, 8)], ids=str)
def test_a_row_wider_than_a_pitch_is_refused(cuda, own, pitches):
    target, source = ((own.memory(SIZE), pitch) for pitch in pitches)
    assert copy(cuda, target, source, (8, 2)) == Status.INVALID_VALUE


def test_more_rows_than_a_plane_holds_are_refused(cuda, own):
    source, target = own.memory(SIZE), own.memory(SIZE)
    assert copy(cuda, (target, 8, 4), (source, 8, 3), (4, 4, 2)) == Status.INVALID_VALUE


@pytest.mark.sim
@pytest.mark.parametrize(("offset", "expected"), [(4, []), (3, ["race"])])
def test_only_the_rows_themselves_can_race(cuda, own, offset, expected):
    source, target = own.memory(SIZE), own.memory(SIZE)
    for start in (0, offset):
        status = copy(cuda, (target + start, 8), (source, 4), (4, 16), own.stream())
        assert status == Status.SUCCESS
    cuda.synchronize()
    assert reports() == expected
