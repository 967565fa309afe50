"""Other libraries' copies and pinned memory, through the C API and the shim's table."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import KIB, MIB, random_bytes, rawcuda, run_python, run_script
from support.buffers import held_briefly
from support.torch_support import DECLINED, MAY_WAIT, NEVER_WAIT, SYNCHRONOUS, Library, api, support

import cudamem as cm
from cudamem.adapters.routing import routed
from cudamem.runtime.host import copy_threads

pytestmark = pytest.mark.skipif(copy_threads() < 2, reason="needs two threads for copies")

NOISE = random_bytes(80 * MIB)
INVALID_VALUE, NOT_READY = 1, 600


@pytest.fixture
def library():
    return Library("copier")


@pytest.fixture(params=["default", "ours", "foreign"])
def stream(request, own):
    if request.param == "foreign":
        yield own.stream()
    else:
        made = cm.Stream() if request.param == "ours" else cm.Device().default_stream
        yield made.handle


def finished(buf):
    cm.Device().synchronize()
    return buf.to_host()


@pytest.mark.parametrize("waiting", [MAY_WAIT, SYNCHRONOUS, NEVER_WAIT])
@pytest.mark.parametrize("size", [MIB, 5 * MIB + 3, 70 * MIB + 1])
def test_a_round_trip_is_right_and_counted(library, stream, waiting, size):
    buf, source, back = cm.DeviceBuffer.unpooled(size), NOISE[:size].copy(), np.empty(size, "u1")
    before = routed()
    assert library.upload(buf.ptr, source, stream, waiting) == 0
    source[:] = 0
    assert library.download(back, buf.ptr, stream) == 0
    assert np.array_equal(back, NOISE[:size])
    for old, new in zip(before, routed(), strict=True):
        assert (new[0] - old[0], new[1] - old[1]) == (1, size) and new[2] > old[2]


def test_a_run_of_uploads_keeps_each_ones_bytes(library, stream):
    sizes = [n * MIB + n for n in (1, 20, 20, 20, 3, 33, 1, 40, 9)]
    buffers = [cm.DeviceBuffer.unpooled(size) for size in sizes]
    for start, buf in enumerate(buffers):
        assert library.upload(buf.ptr, NOISE[start:][: buf.nbytes], stream) == 0
    for start, buf in enumerate(buffers):
        assert np.array_equal(finished(buf), NOISE[start:][: buf.nbytes])


def test_a_synchronous_upload_has_arrived(library, cuda, own):
    buf, stream = cm.DeviceBuffer.unpooled(8 * MIB), own.stream()
    assert library.upload(buf.ptr, NOISE[: buf.nbytes], stream, SYNCHRONOUS) == 0
    assert cuda.status("cuStreamQuery", stream) == 0


def test_never_waiting_on_a_busy_stream(library):
    stream, sizes = cm.Stream(), [30 * MIB, 30 * MIB, 30 * MIB, 70 * MIB]
    buffers = [cm.DeviceBuffer.unpooled(size) for size in sizes]
    with cm.testing.hold(stream):
        for start, buf in enumerate(buffers):
            source = NOISE[start:][: buf.nbytes].copy()
            assert library.upload(buf.ptr, source, stream.handle, NEVER_WAIT) == 0
            source[:] = 0
    for start, buf in enumerate(buffers):
        assert np.array_equal(finished(buf), NOISE[start:][: buf.nbytes])
    assert cm.pinned_pool().stats().by_owner.get("copier", 0) == 0


def test_a_source_that_the_stream_has_yet_to_fill(library):
    stream, array = cm.Stream(), np.zeros(4 * MIB, "u1")
    source, target = cm.DeviceBuffer.full(array.size, 1, "u1"), cm.DeviceBuffer.unpooled(array.size)
    with held_briefly(stream):
        source.copy_to_async(array, stream)
        assert library.upload(target.ptr, array, stream.handle) == 0
    assert (finished(target) == 1).all()


def test_a_source_that_another_librarys_host_function_fills(library, cuda):
    stream, array = cm.Stream(), np.zeros(4 * MIB, "u1")
    target = cm.DeviceBuffer.unpooled(array.size)
    fill = rawcuda.HostFunction(lambda _: array.fill(1))
    with held_briefly(stream):
        cuda.call("cuLaunchHostFunc", stream.handle, fill, 0)
        assert library.upload(target.ptr, array, stream.handle) == 0
    assert (finished(target) == 1).all()


def test_one_threads_busy_stream_holds_up_no_other(library, others):
    busy, free = cm.Stream(), cm.Stream()
    first, second = (cm.DeviceBuffer.unpooled(70 * MIB) for _ in range(2))
    back = np.empty(70 * MIB, "u1")
    with cm.testing.hold(busy):
        waiting = others.submit(library.upload, first.ptr, NOISE[: 70 * MIB], busy.handle)
        assert library.upload(second.ptr, NOISE[-70 * MIB :], free.handle, SYNCHRONOUS) == 0
        assert library.download(back, second.ptr, free.handle) == 0
    assert waiting.result() == 0
    assert np.array_equal(back, NOISE[-70 * MIB :])
    assert np.array_equal(finished(first), NOISE[: 70 * MIB])


@pytest.mark.parametrize("shared", [True, False])
def test_threads(library, shared):
    common = cm.Stream()

    def work(number):
        stream, size = common if shared else cm.Stream(), (number % 4 * 12 + 1) * MIB
        buf, back = cm.DeviceBuffer.unpooled(size), np.empty(size, "u1")
        assert library.upload(buf.ptr, NOISE[number:][:size], stream.handle, number % 3) == 0
        assert library.download(back, buf.ptr, stream.handle) == 0
        return np.array_equal(back, NOISE[number:][:size])

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(18)))


def test_a_mapped_file_is_a_source(library, tmp_path):
    NOISE[: 9 * MIB].tofile(tmp_path / "data")
    buf = cm.DeviceBuffer.unpooled(9 * MIB)
    assert library.upload(buf.ptr, np.memmap(tmp_path / "data", mode="r")) == 0
    assert np.array_equal(finished(buf), NOISE[: 9 * MIB])


class TestWhatIsLeftToTheLibrary:
    @pytest.fixture
    def declines(self, library):
        buf = cm.DeviceBuffer.full(4 * MIB, 7)
        cm.Device().synchronize()

        def check(array, stream=0):
            array[:], before = 1, routed()
            assert library.upload(buf.ptr, array, stream) == DECLINED
            assert library.download(array, buf.ptr, stream) == DECLINED
            assert (array == 1).all() and routed() == before

        yield check
        assert (buf.to_host() == 7).all()

    @pytest.mark.parametrize("size", [0, KIB, MIB - 1])
    def test_a_small_copy(self, declines, size):
        declines(np.empty(size, "u1"))

    def test_pinned_memory(self, declines):
        declines(cm.PinnedHostBuffer(4 * MIB).numpy())

    def test_a_capture(self, declines):
        stream = cm.Stream()
        with cm.Graph.capture(stream):
            declines(np.empty(4 * MIB, "u1"), stream.handle)

    def test_a_process_with_one_thread_for_copies(self):
        script = """
            from support.torch_support import Library
            print(Library("copier").upload(cm.DeviceBuffer(2**22).ptr, np.empty(2**22, "u1")))
        """
        assert run_script(script, CUDAMEM_THREADS=1) == f"{DECLINED}\n"

    def test_bad_arguments(self, library):
        array, buf = NOISE[:MIB], cm.DeviceBuffer(MIB)
        good = [library.address, buf.ptr, array.ctypes.data, MIB, 0, 0, MAY_WAIT]
        for place, bad in ((0, None), (1, None), (2, None), (3, 2**63), (4, 99), (6, 3)):
            assert api.upload(*good[:place], bad, *good[place + 1 :]) == INVALID_VALUE


class TestPinnedMemory:
    def test_it_is_counted_reused_and_returned(self, library):
        support.trim_pinned()
        before = support.pinned_reserved()
        assert library.allocate_pinned(before + 5 * MIB, device=-1)[0] == NOT_READY
        status, block = library.allocate_pinned(before + 5 * MIB)
        assert status == 0 and cm.pinned_pool().stats().by_owner["copier"] == before + 5 * MIB
        library.free_pinned(block)
        status, again = library.allocate_pinned(before + 5 * MIB, device=-1)
        assert (status, again.ptr) == (0, block.ptr)
        library.free_pinned(again)
        assert support.trim_pinned() == 0 and support.pinned_reserved() == before

    def test_blocks_start_at_pages(self, library):
        blocks = [library.allocate_pinned(size)[1] for size in (100, 8 * KIB, 1, MIB)]
        assert [block.ptr % 4096 for block in blocks] == [0] * 4
        for block in blocks:
            library.free_pinned(block)

    def test_rising_sizes_do_not_pile_up_while_the_gpu_is_busy(self):
        script = """
            from support.torch_support import Library, support
            library = Library("copier")
            with cm.testing.hold(cm.Stream()):
                for size in range(2, 97, 2):
                    library.free_pinned(library.allocate_pinned(size << 20)[1])
                print(support.pinned_reserved() >> 20)
        """
        assert int(run_script(script)) <= 5 * 96  # each in a slab of its own, they would take 2,352

    def test_a_fork_shares_it(self):
        script = """
            import ctypes, os, warnings
            from support.torch_support import Library
            warnings.simplefilter("ignore")
            own, (_, block) = cm.PinnedHostBuffer(8).numpy(), Library("copier").allocate_pinned(8)
            if os.fork() == 0:
                own[0] = ctypes.c_char.from_address(block.ptr).value = 7
                os._exit(0)
            os.wait()
            print(own[0], ctypes.string_at(block.ptr, 1)[0])
        """
        assert run_script(script) == "0 7\n"

    def test_a_block_outlasts_the_streams_that_use_it(self, library, cuda, own):
        stream, buf = own.stream(), cm.DeviceBuffer.unpooled(MIB)
        _, block = library.allocate_pinned(MIB)
        _, spare = library.allocate_pinned(8 * MIB)  # so that nothing need be pinned meanwhile
        library.free_pinned(spare)
        ctypes.memset(block.ptr, 1, MIB)
        with cm.testing.hold(stream):
            cuda.call("cuMemcpyHtoDAsync", buf.ptr, block.ptr, MIB, stream)
            library.free_pinned(block, stream)
            later = [library.allocate_pinned(MIB)[1] for _ in range(4)]
            for each in later:
                ctypes.memset(each.ptr, 2, MIB)
        for each in later:
            library.free_pinned(each)
        assert (finished(buf) == 1).all()


NUMBA = """
import sys
import numpy as np
import cudamem as cm
from cudamem.adapters.routing import routed
from support.numba_checks import load

cuda = load("numba.cuda")
exec(sys.argv[1])
array = np.arange(2**20)
for stream in (0, cuda.stream()):
    assert (cuda.to_device(array, stream).copy_to_host(stream=stream) == array).all()
    assert (cuda.to_device(array[:9], stream).copy_to_host() == array[:9]).all() or stream
print([copies for copies, _, _ in routed()])
"""


@pytest.mark.parametrize(
    ("options", "statement", "copies"),
    [
        ([], "", 2),
        (["--no-copies"], "", 0),
        (["--no-copies"], "cm.install()", 0),
        ([], "cm.install('numba', copies=False)", 0),
        ([], "cm.install(copies=False); cm.install()", 2),
        ([], "cm.uninstall()", 0),
    ],
)
def test_the_switches_and_the_report(tmp_path, options, statement, copies):
    pytest.importorskip("numba")
    (tmp_path / "program.py").write_text(NUMBA)
    command = "-m", "cudamem", "run", "--report", *options, tmp_path / "program.py", statement
    done = run_python(*command, **rawcuda.driver_variables(tmp_path))
    assert done.stdout == f"{[copies] * 2}\n", done.stderr
    rows = [line.split()[:6] for line in done.stderr.splitlines() if "GB/s" in line]
    wanted = [[way, "16.00", "MiB", "in", "2", "copies,"] for way in ("uploads", "downloads")]
    assert rows == (wanted if copies else [])


def test_copies_must_be_a_bool():
    with pytest.raises(TypeError, match="copies must be True or False, not str"):
        cm.install(copies="no")
