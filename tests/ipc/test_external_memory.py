"""Memory that arrives as an opaque file descriptor."""

import contextlib
import ctypes
import os
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from support import MIB, rawcuda, rawvulkan
from support.buffers import PADDED, assert_same, new_streams, sample, settle, values
from support.peer import open_files

import cudamem as cm

SIZE = 4 * MIB


class Source(NamedTuple):
    fd: int
    address: int  # where its owner sees the same bytes


@pytest.fixture
def source(cuda, scope):
    """Memory that the driver exports in the form that Vulkan does."""
    properties = rawcuda.PageProperties(type=1, handle_types=1, location_type=1)
    page = cuda.create("cuMemCreate", SIZE, ctypes.byref(properties), 0)
    scope.callback(cuda.call, "cuMemRelease", page)
    fd = cuda.create("cuMemExportToShareableHandle", page, 1, 0, kind=ctypes.c_int)
    scope.callback(os.close, fd)
    try:
        cm.ExternalMemory.from_fd(fd, SIZE).close()
    except cm.CudaError as error:
        if cm.testing.is_simulated() or "importing" not in str(error):
            raise
        pytest.skip(f"this driver does not take its own descriptors as external memory: {error}")
    settle()
    return Source(fd, scope.mapping(scope.reservation(SIZE), SIZE, page))


@pytest.fixture
def memory(source):
    with cm.ExternalMemory.from_fd(source.fd, SIZE) as made:
        yield made


def test_both_sides_see_the_same_bytes(cuda, source, memory):
    data = sample((5, 3), PADDED)
    cuda.upload(source.address + MIB + 8, data.tobytes())
    cuda.synchronize()
    buf = memory.map(MIB + 8, (5, 3), PADDED)
    assert_same(buf.to_host(), data)
    buf[1:].memset(9)
    buf.stream.synchronize()
    assert set(cuda.download(source.address + MIB + 8 + data[0].nbytes, data[1:].nbytes)) == {9}


def test_overlapping_buffers_are_ordered_across_streams(memory):
    first, second = new_streams(2)
    whole, part = memory.map(0, 100, stream=first), memory.map(50, 10, stream=second)
    assert (part.ptr, part.stream) == (whole.ptr + 50, second)
    whole.zero()  # on a GPU, a first fill waits for held streams
    part.zero()
    with cm.testing.hold(first):
        whole.fill(1)
        part.fill(2)
    assert whole.to_host().tolist() == [1] * 50 + [2] * 10 + [1] * 40


@pytest.mark.parametrize(("offset", "shape"), [(SIZE, (0,)), (0, (3, 0)), (SIZE - 4, ())])
def test_empty_and_0_d_buffers(memory, offset, shape):
    buf = memory.map(offset, shape, "int32")
    buf.fill(3)
    assert_same(buf.to_host(), np.full(shape, 3, "int32"))


def test_buffers_keep_it_alive_and_the_descriptor_stays_the_callers(source):
    before = open_files()
    with os.fdopen(os.dup(source.fd), "rb", buffering=0) as file:
        buf = cm.ExternalMemory.from_fd(file, "4MiB").map(0, 10)
    settle()
    buf.fill(4)
    assert values(buf) == {4}
    del buf
    settle()
    assert open_files() <= before


@pytest.mark.sim
def test_it_is_released_after_queued_work_without_waiting(cuda, source):
    (stream,) = new_streams(1)
    buf = cm.ExternalMemory.from_fd(source.fd, SIZE).map(0, 10, stream=stream)
    before = cm.testing.calls()["cuDestroyExternalMemory"]
    with cm.testing.hold(stream):
        cuda.memset(buf.ptr, 5, 10, stream.handle)
        del buf
        assert cm.testing.calls()["cuDestroyExternalMemory"] == before
    stream.synchronize()
    assert cm.testing.calls()["cuDestroyExternalMemory"] == before + 1
    assert set(cuda.download(source.address, 10)) == {5}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((SIZE - 3, 1, "int32"), ValueError, "do not fit"),
        ((SIZE + 1, 0), ValueError, "do not fit"),
        ((2**62, 2**62), ValueError, "do not fit"),
        ((-1, 1), ValueError, "offset"),
        ((None, 1), TypeError, "offset"),
        ((0, -1), ValueError, "negative"),
        ((2, 1, "float32"), ValueError, "multiple of 4"),
        ((0, 1, object), TypeError, "Python objects"),
    ],
)
def test_a_bad_map_is_refused(memory, arguments, error, message):
    with pytest.raises(error, match=message):
        memory.map(*arguments)


@pytest.mark.parametrize(
    ("fd", "size", "error", "message"),
    [
        (None, 1, TypeError, "fd"),
        (-1, 1, ValueError, "not a file descriptor"),
        (2**32, 1, ValueError, "not a file descriptor"),
        (2**31 - 1, 1, OSError, "Bad file descriptor"),
        (0, 0, ValueError, "size"),
        (0, 2**64, ValueError, "size"),
    ],
)
def test_a_bad_import_is_refused(fd, size, error, message):
    with pytest.raises(error, match=message):
        cm.ExternalMemory.from_fd(fd, size)


def test_a_descriptor_of_something_else_is_refused_and_left_open():
    with open(os.devnull) as file:
        with pytest.raises(cm.CudaError, match="importing external memory"):
            cm.ExternalMemory.from_fd(file, SIZE)
        assert file.read() == ""


@pytest.mark.sim
@pytest.mark.parametrize("function", ["cuImportExternalMemory", "cuExternalMemoryGetMappedBuffer"])
def test_a_failing_call_leaks_nothing(source, function):
    before = cm.testing.handles(), open_files()
    with cm.testing.fail(function), pytest.raises(cm.CudaError, match="external memory"):
        cm.ExternalMemory.from_fd(source.fd, SIZE, dedicated=True)
    assert (cm.testing.handles(), open_files()) == before


def test_it_is_a_resource_like_any_other(memory):
    assert (memory.size, memory.device, memory.closed) == (SIZE, cm.Device(0), False)
    assert memory.handle and repr(memory) == "<ExternalMemory of 4.00 MiB on device 0>"
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(memory)
    with pytest.raises(TypeError, match="from_fd"):
        cm.ExternalMemory()

    class Closing:
        def __index__(self):
            memory.close()
            return 0

    for closed in (memory, cm.ExternalMemory.__new__(cm.ExternalMemory)):
        with pytest.raises(ValueError, match="ExternalMemory is closed"):
            closed.map(Closing(), 1)
        assert closed.closed and repr(closed) == "<ExternalMemory closed>"


@pytest.mark.gpu
def test_memory_from_vulkan():
    with contextlib.ExitStack() as stack:
        try:
            fd = stack.enter_context(rawvulkan.exported_memory(cm.Device(0).uuid, SIZE))
        except rawvulkan.UnavailableError as error:
            pytest.skip(f"needs Vulkan: {error}")
        stack.callback(os.close, fd)
        stack.callback(settle)
        data = sample(1000, "float32")
        with cm.ExternalMemory.from_fd(fd, SIZE) as one, cm.ExternalMemory.from_fd(fd, SIZE) as two:
            one.map(MIB, 1000, "float32").copy_from(data)
            settle()
            assert_same(two.map(MIB, 1000, "float32").to_host(), data)
