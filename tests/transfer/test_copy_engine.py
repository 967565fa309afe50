"""Large copies between the device and ordinary host memory, which go through staging."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import KIB, MIB, random_bytes, run_script
from support.buffers import (
    PACKED,
    assert_same,
    finishes,
    held_briefly,
    is_stuck,
    new_streams,
    sample,
    values,
    whole_pages,
)

import cudamem as cm

# Where the engine changes its route, staging buffer, piece size or number of chunks.
THRESHOLDS = [32 * KIB, 64 * KIB, 192 * KIB, 256 * KIB, 384 * KIB]
THRESHOLDS += [2 * MIB, 8 * MIB, 16 * MIB, 32 * MIB, 64 * MIB]
SPAN = 80 * MIB

both_ways = pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "async"])


@pytest.fixture(scope="module")
def noise():
    """Random bytes. Each test takes them from another offset, so stale staging never passes."""
    return random_bytes(SPAN)


@pytest.fixture(scope="module")
def scratch():
    return np.empty(SPAN, "uint8")


def upload(buf, source, blocking, stream=None):
    (buf.copy_from if blocking else buf.copy_from_async)(source, stream=stream)


def download(buf, target, blocking, stream=None):
    (buf.copy_to if blocking else buf.copy_to_async)(target, stream=stream)
    if not blocking:
        (stream or buf.stream).synchronize()


def contents(buf):
    """Read a buffer with one plain transfer, which does not involve the engine."""
    return buf.to_host(pinned=True)


@both_ways
@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_sizes_around_each_threshold(noise, scratch, threshold, blocking):
    whole = cm.DeviceBuffer(threshold + 3)
    for start, size in enumerate((threshold - 1, threshold, threshold + 1), 1 + 3 * blocking):
        source, target = noise[start : start + size], scratch[start : start + size + 2]
        whole.memset(0xEE)
        upload(whole[1 : size + 1], source, blocking)
        landed = contents(whole)
        assert_same(landed[1 : size + 1], source)
        assert landed[0] == landed[size + 1] == 0xEE
        target[0] = target[-1] = 0x55
        download(whole[1 : size + 1], target[1:-1], blocking)
        assert_same(target[1:-1], source)
        assert target[0] == target[-1] == 0x55


@pytest.mark.parametrize("skew", [0, 4095, 4096, MIB + 17, 2 * MIB - 1])
def test_a_large_download_starts_anywhere_in_a_huge_page(noise, scratch, skew):
    source = noise[skew % 97 :][: 70 * MIB + 5]
    start = (skew - scratch.ctypes.data) % (2 * MIB)
    target = scratch[start : start + source.size]
    cm.DeviceBuffer.from_host(source).copy_to(target)
    assert_same(target, source)


def shaped(raw, dtype, *shape):
    dtype = np.dtype(dtype)
    return raw[: int(np.prod(shape)) * dtype.itemsize].view(dtype).reshape(shape)


LARGE_LAYOUTS = {
    "long rows": lambda raw: shaped(raw, "u1", 70, 1_000_003)[:, 1:],
    "short rows": lambda raw: shaped(raw, "u4", 600_001, 9)[:, 1:8],
    "transposed": lambda raw: shaped(raw, "u8", 37, 60_011).T,
    "reversed": lambda raw: shaped(raw, "u2", 3, 101, 9001)[::-1, ::2, ::-1],
    "swapped": lambda raw: shaped(raw, ">u8", 9 * MIB + 1),
    "swapped, filling a staging buffer": lambda raw: shaped(raw, ">u4", MIB // 2),
    "swapped records": lambda raw: shaped(raw, PACKED.newbyteorder(), 1_100_001),
    "swapped and strided": lambda raw: shaped(raw, ">c16", 1201, 1001)[::-1, 3:],
    "swapped wide records": lambda raw: shaped(raw, [("a", ">u4", (10_001,))], 451),
}


@both_ways
@pytest.mark.parametrize("select", LARGE_LAYOUTS.values(), ids=LARGE_LAYOUTS)
def test_large_strided_and_swapped_arrays(noise, scratch, select, blocking):
    source, target = select(noise[16 * blocking :]), select(scratch)
    buf = cm.DeviceBuffer(source.shape, source.dtype)
    upload(buf, source, blocking)
    assert_same(contents(buf), source.astype(buf.dtype, order="C"))
    download(buf, target, blocking)
    assert_same(target, source)


def test_a_large_strided_download_leaves_the_gaps_alone():
    target = np.zeros((3000, 1001), "uint32")
    buf = cm.DeviceBuffer.full((3000, 999), 7, "uint32")
    for blocking in (True, False):
        download(buf, target[:, 1:-1], blocking)
        assert (target[:, 1:-1] == 7).all() and not target[:, [0, -1]].any()
        target[...] = 0


@both_ways
@pytest.mark.parametrize("size", [12 * KIB, 48 * KIB, 3 * MIB])
@pytest.mark.parametrize("third", [0, 1, 2], ids=["start", "middle", "end"])
def test_an_array_that_is_partly_registered(third, size, blocking):
    array, data = whole_pages(size), sample(size)
    array[:] = data
    with cm.PinnedHostBuffer.register(array.reshape(3, -1)[third]):
        buf = cm.DeviceBuffer(size)
        upload(buf, array, blocking)
        assert_same(contents(buf), data)
        array[:] = 0
        download(buf, array, blocking)
        assert_same(array, data)


@pytest.mark.parametrize("size", [100, 40 * KIB, MIB, 10 * MIB, 20 * MIB, 70 * MIB])
def test_a_blocking_upload_is_done_with_its_source_on_return(size):
    stream = cm.Stream()
    buf = cm.DeviceBuffer(size, stream=stream)
    for source in (np.ones(size, "uint8"), cm.PinnedHostBuffer.zeros(size).numpy()):
        source[:] = size % 251
        with held_briefly(stream):
            buf.copy_from(source)
            source[:] = 0
        assert (buf.to_host() == size % 251).all()


@pytest.mark.parametrize("size", [100, 40 * KIB, MIB, 40 * MIB])
def test_async_copies_return_while_the_stream_is_held(noise, scratch, size):
    stream = cm.Stream()
    source, target = noise[11 : 11 + size], scratch[:size]
    buf = cm.DeviceBuffer(size, stream=stream)
    target[:] = 0
    with cm.testing.hold(stream):
        buf.copy_from_async(source)
        buf.copy_to_async(target)
        assert is_stuck(stream) and not target.any()
    stream.synchronize()
    assert_same(target, source)


@pytest.mark.parametrize("size", [40 * KIB, 200 * KIB])
def test_more_queued_uploads_than_there_are_staging_buffers(noise, size):
    streams = new_streams(6)
    source = noise[13 : 13 + 30 * size].reshape(30, size)
    buf = cm.DeviceBuffer(source.shape)
    with cm.testing.hold(streams[0]):
        for stream in streams[1:]:
            stream.wait(streams[0])
        for row in range(30):
            buf[row].copy_from_async(source[row], stream=streams[row % 6])
        assert is_stuck(streams[-1])
    assert_same(contents(buf), source)


def test_a_held_stream_that_has_the_staging_buffers_does_not_stall_another(noise, scratch):
    held, free = new_streams(2)
    waiting = cm.DeviceBuffer((14, 100 * KIB), stream=held)
    buf = cm.DeviceBuffer(40 * MIB, stream=free)
    with cm.testing.hold(held):
        for row in waiting:
            row.copy_from_async(noise[: 100 * KIB])
        for size in (100 * KIB, 40 * MIB):
            source, target = noise[17 : 17 + size], scratch[:size]
            buf[:size].copy_from(source)
            assert_same(buf[:size].to_host(), source)
            buf[:size].copy_from_async(source[::-1])
            buf[:size].copy_to_async(target)
            assert finishes(free)
            assert_same(target, source[::-1])


def test_many_python_threads_copy_at_once(noise):
    streams = [None, None, 2, *new_streams(3)]  # 2 is each thread's own default stream
    start = threading.Barrier(len(streams))

    def work(number):
        buf = cm.DeviceBuffer(33 * MIB, stream=streams[number])
        result = np.empty(33 * MIB, "uint8")
        start.wait()
        for turn, size in enumerate([KIB, 33 * MIB, 300 * KIB, 3 * MIB, 33 * MIB, 40 * KIB]):
            source = noise[100 * number + turn :][:size]
            upload(buf[:size], source, blocking=(number + turn) % 2)
            download(buf[:size], result[:size], blocking=(number + turn) % 3)
            assert_same(result[:size], source)

    with ThreadPoolExecutor(len(streams)) as threads:
        list(threads.map(work, range(len(streams))))


@pytest.mark.parametrize("threads", [1, 8])
def test_the_environment_sets_the_number_of_threads(threads):
    script = """
        import pathlib
        data = np.arange(9 * 2**20 + 1, dtype="uint64")
        for make in (cm.DeviceBuffer.from_host, cm.DeviceBuffer.from_host_async):
            data = data[::-1]
            buf = make(data)
            back = buf.to_host()
            assert np.array_equal(back, data)
            buf.copy_to_async(back[::-1])
            buf.stream.synchronize()
            assert np.array_equal(back[::-1], data)
            del buf, back
        names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
        print(names.count("cudamem-worker\\n"))
    """
    assert int(run_script(script, CUDAMEM_THREADS=threads)) == threads - 1


@pytest.mark.parametrize("threads", [2, 4, 16])
def test_downloads_are_exact_wherever_the_number_of_threads_changes_their_caching(threads):
    script = """
        data = np.random.default_rng(0).integers(0, 256, 2**25 + 1, dtype="uint8")
        buf = cm.DeviceBuffer.from_host(data)
        for size in [mib * 2**20 + odd for mib in (2, 8, 16, 32) for odd in (-1, 1)]:
            for copy in (buf[:size].copy_to, buf[:size].copy_to_async):
                padded = np.zeros(size + 67, "uint8")
                copy(padded[3:-64])
                buf.stream.synchronize()
                assert np.array_equal(padded[3:-64], data[:size]), size
                assert not padded[:3].any() and not padded[-64:].any(), size
    """
    assert run_script(script, CUDAMEM_THREADS=threads) == ""


@pytest.mark.sim
@pytest.mark.parametrize("text", ["0", "many"])
def test_a_bad_number_of_threads_is_named(text):
    script = """
        try:
            cm.DeviceBuffer.from_host(np.zeros(2**20))
        except ValueError as error:
            print(error)
    """
    assert "CUDAMEM_THREADS" in run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_THREADS=text)


@pytest.mark.sim
def test_staging_is_at_most_256_mib_whatever_is_queued(noise):
    streams = new_streams(8)
    buf = cm.DeviceBuffer(SPAN)
    buf.copy_from(noise)
    with cm.testing.hold(streams[0]):
        for stream in streams:
            stream.wait(streams[0])
            for size in (MIB, MIB, 10 * MIB, SPAN):
                buf[:size].copy_from_async(noise[:size], stream=stream)
        pinned = cm.testing.handles()["pinned_bytes"] - cm.pinned_pool().stats().reserved_current
    assert 0 < pinned <= 256 * MIB


@pytest.mark.parametrize("direction", ["copy_from", "copy_to"])
def test_other_python_threads_run_during_a_copy(scratch, direction):
    buf = cm.DeviceBuffer.zeros(SPAN)
    copy = functools.partial(getattr(buf, direction), scratch)
    copy()
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the GIL changes hands only when it is given up
    try:
        other.start()
        go.set()
        assert any(copy() or ran for _ in range(100))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.sim
@pytest.mark.parametrize("call", ["cm.DeviceBuffer.from_host", "buf.copy_from_async"])
def test_other_python_threads_run_while_an_upload_fences_the_arrays_writer(call):
    script = f"""
        import faulthandler, os, threading
        from support.driver_table import block_for_good

        buf, pin = cm.DeviceBuffer(64), cm.PinnedHostBuffer(64)
        array = pin.numpy()[::-1]
        source = cm.DeviceBuffer(64, stream=cm.Stream())
        source.copy_to_async(pin)
        block_for_good("cuEventRecord")  # as when the stream's queue is full
        faulthandler.dump_traceback_later(20, exit=True)
        threading.Timer(0.2, os._exit, [0]).start()
        {call}(array)
        print("it never fenced", flush=True)
    """
    assert run_script(script) == ""


@pytest.mark.sim
@pytest.mark.parametrize("nth", [1, 2, 3])
@pytest.mark.parametrize(
    ("method", "function"),
    [
        ("copy_from", "cuMemcpyHtoDAsync"),
        ("copy_from", "cuEventRecord"),
        ("copy_from", "cuStreamSynchronize"),
        ("copy_to", "cuMemcpyDtoHAsync"),
        ("copy_to", "cuEventRecord"),
        ("copy_to", "cuEventQuery"),
        ("copy_from_async", "cuMemcpyHtoDAsync"),
        ("copy_from_async", "cuLaunchHostFunc"),
        ("copy_from_async", "cuEventRecord"),
        ("copy_to_async", "cuMemcpyDtoHAsync"),
        ("copy_to_async", "cuLaunchHostFunc"),
    ],
)
def test_a_failure_midway_is_never_silent_and_does_not_last(noise, scratch, method, function, nth):
    size = 66 * MIB if method == "copy_from" else 33 * MIB
    source, target = noise[19 + nth :][:size], scratch[:size]
    stream = cm.Stream()
    buf = cm.DeviceBuffer.zeros(size, stream=stream)
    uploading = "from" in method
    if not uploading:
        buf.copy_from(source)
    try:
        with cm.testing.fail(function, nth):
            getattr(buf, method)(source if uploading else target)
    except cm.CudaError:
        getattr(buf, method)(source if uploading else target, stream=cm.Device().default_stream)
    else:
        assert "Memcpy" not in function and "HostFunc" not in function
    cm.Device().synchronize()
    assert_same(contents(buf) if uploading else target, source)


@pytest.mark.sim
def test_copies_do_without_staging_that_cannot_be_pinned_and_try_again_later():
    script = """
        data, stream = np.arange(5 * 2**19), cm.Stream()
        buf = cm.DeviceBuffer(data.shape, data.dtype, stream=stream)
        with cm.testing.fail("cuMemHostRegister", error="out_of_memory", count=None):
            for size in (8, 2**16, len(data)):
                for upload, download in ((buf[:size].copy_from, buf[:size].copy_to_async),
                                         (buf[:size].copy_from_async, buf[:size].copy_to)):
                    data += 1
                    upload(data[:size][::-1])
                    download(back := np.empty(size, data.dtype))
                    stream.synchronize()
                    assert np.array_equal(back, data[:size][::-1])
        assert cm.testing.handles()["pinned_bytes"] == 0
        for _ in range(100):
            buf[:8].to_host()
        print(cm.testing.handles()["pinned_bytes"] > 0, cm.testing.races())
    """
    assert run_script(script, CUDAMEM_DRIVER="sim") == "True []\n"


HUGE = 2**32 + 16
MARKERS = {0: 1, 2**31 - 1: 2, 2**31: 3, 2**32 - 1: 4, 2**32: 5, HUGE - 1: 6}


def read_markers(buf):
    return {offset: int(buf[offset].to_host()) for offset in MARKERS}


def marked_array():
    array = np.zeros(HUGE, "uint8")  # untouched pages cost nothing
    array[list(MARKERS)] = list(MARKERS.values())
    return array


def test_sizes_and_offsets_beyond_32_bits(pool):
    buf = cm.DeviceBuffer(HUGE, pool=pool)
    assert (buf.nbytes, len(buf), buf[2**32 :].ptr - buf.ptr) == (HUGE, HUGE, 2**32)
    for offset in MARKERS:
        buf[offset].fill(0xEE)
    buf.zero()
    assert set(read_markers(buf).values()) == {0}
    for offset, marker in MARKERS.items():
        buf[offset].fill(marker)
    twin = buf.copy()
    assert read_markers(twin) == MARKERS
    assert twin[2**32 - 2 : 2**32 + 2].to_host().tolist() == [0, 4, 5, 0]

    twin.view("uint64").fill(0x0807060504030201)
    assert read_markers(twin) == {offset: offset % 8 + 1 for offset in MARKERS}
    twin.copy_from(marked_array())
    assert read_markers(twin) == MARKERS


@pytest.mark.gpu
def test_the_host_engine_goes_beyond_32_bits(pool):
    array = marked_array()
    buf = cm.DeviceBuffer.full(HUGE, 0xEE, "uint8", pool=pool)
    assert values(buf[-32:]) == {0xEE}
    buf.copy_from_async(array)
    assert read_markers(buf) == MARKERS
    for blocking in (True, False):
        array[list(MARKERS)] = 0xEE
        download(buf, array, blocking)
        assert {offset: array[offset] for offset in MARKERS} == MARKERS
    assert np.count_nonzero(array) == len(MARKERS)
