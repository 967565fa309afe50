"""The native readers that fill device buffers from a file or from its memory map."""

import errno
import itertools
import os

import numpy as np
import pytest
from support import KIB, MIB, rawcuda
from support.buffers import PACKED, assert_same, held_briefly, sample, settle, values

import cudamem as cm
from cudamem.buffers.files import read_file, read_mapped


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.bin"


def read(path, extents, **options):
    with open(path, "rb") as file:
        read_file(str(path), file.fileno(), extents, **options)


def test_extents_of_any_size_order_and_stream_are_filled_and_nothing_beside_them(path):
    data = sample(3 * MIB)
    data.tofile(path)
    spans = [(MIB + 1, MIB + 3), (7, 0), (0, 1), (0, 64 * KIB), (3 * MIB - 5, 5)]
    spans += [(13 * n, n) for n in range(50)]
    streams, told = itertools.cycle([None, cm.Stream()]), []
    wholes = [cm.DeviceBuffer.zeros(size + 2, stream=next(streams)) for _, size in spans]
    extents = [(start, whole[1:-1]) for (start, _), whole in zip(spans, wholes, strict=True)]
    read(path, extents, progress=told.append)
    assert sum(told) == sum(size for _, size in spans)
    for (start, size), whole in zip(spans, wholes, strict=True):
        assert_same(whole.to_host(), np.pad(data[start : start + size], 1))


def test_a_read_longer_than_the_staging_ring(path):
    data = np.arange(9 * MIB + 1)
    data.tofile(path)
    buf = cm.DeviceBuffer(data.shape, data.dtype)
    read(path, [(0, buf[: 5 * MIB]), (40 * MIB, buf[5 * MIB :])])
    assert_same(buf.to_host(), data)


@pytest.mark.parametrize("dtype", ["i2", "f8", "c8", PACKED], ids=str)
def test_another_byte_order_is_converted_across_extents(path, dtype):
    data, stored = sample(30_000, dtype), np.dtype(dtype).newbyteorder()
    path.write_bytes(b"odd" + data.byteswap().tobytes())
    buf = cm.DeviceBuffer(data.shape, dtype)
    read(path, [(3, buf[:7]), (3 + 7 * stored.itemsize, buf[7:])], stored=stored)
    assert_same(buf.to_host(), data)


def test_a_read_follows_the_work_queued_on_its_buffer(path):
    path.write_bytes(b"\2" * 100)
    busy, buf, before = cm.Stream(), cm.DeviceBuffer.zeros(100), cm.DeviceBuffer(100)
    read(path, [(0, before)])
    settle()
    with held_briefly(busy) as released:
        before.copy_from(buf, stream=busy)
        read(path, [(0, buf)])
        assert released.is_set()
    assert (values(before), values(buf)) == ({0}, {2})


@pytest.mark.parametrize("size", [1, 64 * KIB + 1, 5 * MIB])
def test_a_file_one_byte_short_is_named_and_the_next_read_works(path, size):
    path.write_bytes(b"\1" * size)
    buf = cm.DeviceBuffer(size)
    with pytest.raises(ValueError, match="data.bin: the file was cut short"):
        read(path, [(1, buf)])
    read(path, [(0, buf)])
    assert buf.to_host().all()


def test_the_systems_error_names_the_file(path):
    with open(path, "wb") as file, pytest.raises(OSError, match="data.bin") as caught:
        read_file(str(path), file.fileno(), [(0, cm.DeviceBuffer(4))])
    assert caught.value.errno == errno.EBADF


def test_progress_may_close_the_buffer_or_raise(path, pool):
    def progress(nbytes):
        buf.close()
        raise KeyboardInterrupt

    path.write_bytes(b"1234")
    buf = cm.DeviceBuffer(4, pool=pool)
    with pytest.raises(KeyboardInterrupt):
        read(path, [(0, buf)], progress=progress)
    assert pool.stats().allocations == 0


def test_a_capture_is_refused_and_not_ruined(cuda, path):
    path.write_bytes(b"1234")
    buf = cm.DeviceBuffer(4, stream=cm.Stream())
    with cuda.capture(buf.stream.handle) as graph, pytest.raises(cm.CudaError, match="captured"):
        read(path, [(0, buf)])
    graph.destroy()


def test_bad_arguments_are_refused(path):
    path.write_bytes(b"1234")
    buf, closed = cm.DeviceBuffer(3), cm.DeviceBuffer(3)
    closed.close()
    for extent, error in (
        ((0, None), TypeError),
        ((0, cm.PinnedHostBuffer(3)), TypeError),
        ((0, closed), ValueError),
        ((0, buf.as_readonly()), ValueError),
        ((-1, buf), OverflowError),
        ((2**63, buf), OSError),
    ):
        with pytest.raises(error):
            read(path, [extent])
    with pytest.raises(ValueError, match="whole number"):
        read(path, [(0, buf)], stored=np.dtype(">u2"))
    with pytest.raises(ValueError, match="not a file descriptor"):
        read_file(str(path), -1, [(0, buf)])
    with pytest.raises(ValueError, match="4 bytes into 3"):
        read_mapped(str(path), np.memmap(path), buf)


@pytest.mark.sim
def test_any_driver_call_may_fail(path):
    data = sample(300 * KIB)
    data.tofile(path)
    for nth in itertools.count(1):
        buf = cm.DeviceBuffer.zeros(data.shape, stream=cm.Stream())
        try:
            with cm.testing.fail("*", nth, rawcuda.Status.ILLEGAL_STATE) as fault:
                read(path, [(0, buf[:5]), (5, buf[5:])])
        except cm.CudaError:
            assert fault.count
        else:
            assert_same(buf.to_host(), data)
        if not fault.count:
            break
    assert nth > 3


@pytest.mark.parametrize("deleted", [False, True])
def test_a_map_of_any_layout_is_read(path, deleted):
    data = sample((500, 300), "i4")
    data.astype(">i4").tofile(path)
    mapped, buf = np.memmap(path, ">i4", "r", shape=(500, 300)), cm.DeviceBuffer((300, 500), "i4")
    if deleted:
        path.unlink()
    read_mapped(str(path), mapped.T, buf)
    assert_same(buf.to_host(), data.T)


@pytest.mark.parametrize("lost", [5000, MIB + 9])
def test_a_map_whose_file_was_cut_short_is_named(path, lost):
    sample(MIB + 10).tofile(path)
    mapped = np.memmap(path, mode="r")
    os.truncate(path, MIB + 10 - lost)
    with pytest.raises(ValueError, match="data.bin: the file was cut short"):
        read_mapped(str(path), mapped, cm.DeviceBuffer(MIB + 10))
