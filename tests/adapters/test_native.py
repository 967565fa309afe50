"""cudamem.h and capi.pxd, through extension modules built against the installed package."""

import ctypes
import importlib.util
import os
import threading
from concurrent.futures import wait

import pytest
from support import KIB, MIB, rawcuda, run_python, run_script
from support.driver_table import MOMENT
from support.native import SOURCES, Client, build, compile_c
from support.rawcuda import Status

import cudamem as cm
from cudamem.adapters.client import LASTING_STREAMS, SLABS, UNKNOWN_STREAMS

UNLIMITED = 2**64 - 1


@pytest.fixture(scope="module")
def c(tmp_path_factory):
    return build(SOURCES / "from_c.c", tmp_path_factory.mktemp("c"), "-Wall", "-Werror")


@pytest.fixture(scope="module")
def cython(tmp_path_factory):
    if importlib.util.find_spec("Cython") is None:
        pytest.skip("needs Cython")
    folder = tmp_path_factory.mktemp("cython")
    source = folder / "from_cython.c"
    done = run_python("-m", "cython", "-3", SOURCES / "from_cython.pyx", "-o", source)
    assert done.returncode == 0, done.stderr
    return build(source, folder)


@pytest.fixture(params=["c", "cython"])
def api(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def pool(pool):
    """The audited pool, as the default."""
    former = cm.get_pool()
    cm.set_pool(pool)
    yield pool
    cm.set_pool(former)


def test_the_header_is_plain_c_without_python(tmp_path):
    source = tmp_path / "plain.c"
    source.write_text("#include <cudamem.h>\nint old[CUDAMEM_API_VERSION];\ncudamem_api api;\n")
    compile_c("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", source)


def test_the_table_has_the_headers_version(cython):
    assert cython.versions == (2, 2)


def test_memory_is_usable_aligned_and_named(api, pool, cuda):
    client = Client(api)
    blocks = {size: client.allocate(size) for size in (1, 255, 1000, 3 * MIB)}
    for byte, (size, ptr) in enumerate(blocks.items()):
        cuda.memset(ptr, byte, size)
    for byte, (size, ptr) in enumerate(blocks.items()):
        assert ptr % 256 == 0
        assert cuda.download(ptr, size) == bytes([byte]) * size
    assert pool.stats().by_owner == {client.name: sum(blocks)}
    client.free(*blocks.values())
    assert pool.stats().allocations == 0


def test_nothing_is_null(api, pool):
    client = Client(api)
    assert client.allocate(0) == 0
    assert api.record_stream(client.address, 0, 0) == 0
    client.free(0)
    assert client.stats()["total_allocations"] == 0


def test_statistics_peaks_and_trimming(api, pool):
    client = Client(api)
    pool.max_size = 512 * MIB
    with pool.allocate(500):
        small, large = client.allocate(1000), client.allocate(64 * MIB)
        client.free(large)
        reserved = pool.stats().reserved_current
        assert client.stats() == {
            "used_current": 1000,
            "used_high": 64 * MIB + 1000,
            "allocations": 1,
            "total_allocations": 2,
            "limit": UNLIMITED,
            "pool_used_current": 1500,
            "pool_reserved_current": reserved,
            "pool_reserved_high": reserved,
            "pool_max_size": 512 * MIB,
        }
        assert (api.trim(client.address), api.reset_peaks(client.address)) == (0, 0)
        stats = client.stats()
        assert stats["used_high"] == 1000
        assert stats["pool_reserved_high"] == stats["pool_reserved_current"] < 64 * MIB
        client.free(small)


def test_a_limit_binds_only_its_client(api, pool):
    client, other = Client(api), Client(api)
    assert api.set_limit(client.address, MIB) == 0
    ptr = client.allocate(MIB)
    assert api.allocate(client.address, 1) == (Status.OUT_OF_MEMORY, 0)
    other.free(other.allocate(2 * MIB))
    assert api.set_limit(client.address, UNLIMITED) == 0
    client.free(ptr, client.allocate(1))


@pytest.mark.parametrize("nbytes", [65 * MIB, 2**62, UNLIMITED])
def test_running_out_changes_nothing(api, pool, nbytes):
    client = Client(api)
    pool.max_size = 64 * MIB
    assert api.allocate(client.address, nbytes) == (Status.OUT_OF_MEMORY, 0)
    assert client.stats()["used_current"] == client.stats()["used_high"] == 0
    client.free(client.allocate(64 * MIB))


def test_a_name_has_one_client(c, cython):
    client = Client(c, SLABS)
    assert cython.open_client(client.name, SLABS) == client.address
    for api in (c, cython):
        with pytest.raises(ValueError, match="other flags"):
            api.open_client(client.name)
        with pytest.raises(ValueError, match="unknown flags"):
            api.open_client("flags", 64)
    with pytest.raises(ValueError, match="needs a name"):
        c.open_client(None)


def test_bad_clients_and_devices_are_refused(api, pool):
    good = Client(api).address
    for client, device in [(0, 0), (good, -2), (good, cm.device_count())]:
        statuses = {
            api.allocate(client, 1, 0, device)[0],
            api.stats(client, device)[0],
            api.reset_peaks(client, device),
            api.set_limit(client, 1, device),
            api.trim(client, device),
        }
        assert statuses == {Status.INVALID_VALUE}


def test_bad_pointers_are_refused(c, pool):
    client, other = Client(c), Client(c)
    ptr, freed = client.allocate(KIB), client.allocate(KIB)
    client.free(freed)
    mine = client.address
    for who, what in [(0, ptr), (other.address, ptr), (mine, ptr + 256), (mine, freed)]:
        assert c.free(who, what) == c.record_stream(who, what, 0) == Status.INVALID_VALUE
    assert c.without_results(mine) == (Status.INVALID_VALUE, Status.INVALID_VALUE)
    client.free(ptr)


def test_a_stream_reuses_its_own_blocks_at_once(c, pool, cuda, scope):
    client, stream = Client(c), scope.stream()
    ptr = client.allocate(MIB, stream)
    with cuda.hold(stream):
        cuda.memset(ptr, 1, MIB, stream)
        client.free(ptr)
        assert client.allocate(MIB, stream) == ptr
    client.free(ptr)


@pytest.mark.parametrize("flags", [0, LASTING_STREAMS, UNKNOWN_STREAMS])
def test_a_block_is_not_reused_under_another_streams_work(api, pool, cuda, scope, flags):
    client, home, other = Client(api, flags), scope.stream(), scope.stream()
    client.free(client.allocate(8 * MIB, home))
    cuda.synchronize()
    ptr = client.allocate(MIB, home)
    with cuda.hold(other):
        cuda.memset(ptr, 1, MIB, other)
        if flags != UNKNOWN_STREAMS:
            assert api.record_stream(client.address, ptr, other) == 0
        client.free(ptr)
        again = client.allocate(MIB, home)
        cuda.memset(again, 2, MIB, home)
    cuda.synchronize()
    assert cuda.download(again, MIB) == b"\2" * MIB
    client.free(again)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_stream_may_die_before_its_blocks(c, pool, cuda, scope, recorded):
    client, doomed = Client(c), cuda.create_stream()
    pool.max_size = 8 * MIB
    ptr = client.allocate(8 * MIB, 0 if recorded else doomed)
    if recorded:
        assert c.record_stream(client.address, ptr, doomed) == 0
    cuda.memset(ptr, 1, 8 * MIB, doomed)
    cuda.destroy_stream(doomed)
    heir = scope.stream()  # it may well have the same handle
    client.free(ptr)
    again = client.allocate(8 * MIB, heir)
    cuda.memset(again, 2, 8 * MIB, heir)
    cuda.synchronize()
    assert cuda.download(again, 8 * MIB) == b"\2" * 8 * MIB
    client.free(again)


@pytest.mark.parametrize("mode", [rawcuda.GLOBAL, rawcuda.THREAD_LOCAL, rawcuda.RELAXED])
def test_a_graph_keeps_its_temporaries_until_it_dies(c, pool, cuda, scope, mode):
    client, stream, result = Client(c), scope.stream(), scope.memory(MIB)
    with cuda.capture(stream, mode) as graph:
        temporary = client.allocate(MIB, stream)
        cuda.memset(temporary, 7, MIB, stream)
        cuda.copy(result, temporary, MIB, stream)
        client.free(temporary)
    assert c.trim(client.address) == 0
    sentinels = [client.allocate(MIB, stream) for _ in range(4)]
    for ptr in sentinels:
        cuda.memset(ptr, 9, MIB, stream)
    graph.launch(stream)
    assert cuda.download(result, MIB, stream) == b"\7" * MIB
    assert all(cuda.download(ptr, MIB, stream) == b"\11" * MIB for ptr in sentinels)
    client.free(*sentinels)
    graph.destroy()
    cuda.synchronize()
    assert c.trim(client.address) == 0
    if cm.testing.is_simulated():  # a real driver tells of a graph's end when it likes
        assert pool.stats().reserved_current == 0


def test_a_block_of_unknown_streams_belongs_to_a_capture_that_it_was_made_in(c, pool, cuda):
    client, stream, result = Client(c, UNKNOWN_STREAMS), cm.Stream(), cm.DeviceBuffer.zeros(MIB)
    with cm.Graph.capture(stream) as graph:
        temporary = client.allocate(MIB)
        cuda.memset(temporary, 7, MIB, stream.handle)
        cuda.copy(result.ptr, temporary, MIB, stream.handle)
    client.free(temporary)
    cm.Device().synchronize()
    sentinels = [cm.DeviceBuffer.zeros(MIB) for _ in range(8)]
    cm.Device().synchronize()
    graph.launch()
    assert (result.to_host(stream=stream) == 7).all()
    assert not any(buf.to_host().any() for buf in sentinels)


def test_slabs_are_plain_allocations(c, pool, cuda):
    client = Client(c, SLABS)
    ptr = client.allocate(KIB)
    capable = cuda.create("cuPointerGetAttribute", 10, ptr, kind=ctypes.c_int)  # of legacy IPC
    assert capable
    client.free(ptr)


@pytest.mark.parametrize("flags", [0, LASTING_STREAMS, UNKNOWN_STREAMS, SLABS])
def test_native_threads_need_no_gil(c, pool, cuda, scope, flags):
    client, rounds = Client(c, flags), 300
    functions = (cuda.library.cuCtxSetCurrent, cuda.library.cuMemsetD8Async)
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    streams = (scope.stream(), scope.stream(), 0, rawcuda.PER_THREAD_STREAM)
    assert c.run_threads(client.address, *addresses, cuda.context, streams, rounds) == [0] * 4
    stats = client.stats()
    assert (stats["used_current"], stats["total_allocations"]) == (0, 4 * rounds)


def test_a_native_caller_may_keep_the_gil_while_python_threads_wait_for_the_pool(c):
    source = f"""
        import sys, threading
        sys.path.insert(0, {os.path.dirname(c.__file__)!r})
        import from_c as c
        sys.setswitchinterval(1e-5)
        client, pool, done = c.open_client("holding"), cm.get_pool(), threading.Event()

        def keep_the_lock_busy():
            while not done.is_set():
                pool.allocate("64MiB").close()
                pool.trim_to(0)

        def ask():
            while not done.is_set():
                pool.stats()

        threads = [threading.Thread(target=job) for job in (keep_the_lock_busy, ask, ask)]
        for thread in threads:
            thread.start()
        statuses = {{c.stats(client)[0] for _ in range(30_000)}}
        done.set()
        print(statuses)
    """
    assert run_script(source) == "{0}\n"


def test_clients_follow_the_default_pool(c, pool, cuda):
    client = Client(c)
    first = client.allocate(1000)
    with cm.MemPool() as other:
        cm.set_pool(other)
        second = client.allocate(2000)
        assert (pool.stats().used_current, other.stats().used_current) == (1000, 2000)
    third = client.allocate(4000)
    with cm.get_pool() as replacement:
        assert replacement.stats().by_owner == {client.name: 4000}
        cuda.memset(second, 5, 2000)
        assert cuda.download(second, 2000) == b"\5" * 2000
        assert client.stats()["used_current"] == 7000
        client.free(first, second, third)
    assert pool.stats().allocations == client.stats()["allocations"] == 0


def test_a_sleeping_pool_refuses(c, pool):
    client = Client(c)
    client.free(client.allocate(KIB))
    pool.sleep()
    assert c.allocate(client.address, KIB) == (Status.ILLEGAL_STATE, 0)
    pool.wake()
    client.free(client.allocate(KIB))


@pytest.mark.sim
def test_devices_are_counted_apart(c):
    source = f"""
        import sys
        sys.path.insert(0, {os.path.dirname(c.__file__)!r})
        import from_c as c
        client = c.open_client("two")
        c.allocate(client, 100)
        c.allocate(client, 20, 0, 1)
        cm.Device(1).make_current()
        c.allocate(client, 3)
        print([c.stats(client, device)[1]["used_current"] for device in (0, 1, -1)])
        print(cm.get_pool(1).stats().by_owner, cm.testing.races())
    """
    assert run_script(source, CUDAMEM_SIM_DEVICES=2) == "[100, 23, 23]\n{'two': 23} []\n"


class TestRunningOutOfMemory:
    """A native client gets the memory that waits in the release queue, as Python does."""

    @staticmethod
    def held_by_a_release(pool, stream):
        owner = pool.allocate(8 * MIB)
        cm.DeviceBuffer.from_ptr(owner.ptr, KIB, owner=owner, stream=stream).memset(1)

    def test_an_owner_whose_work_is_over(self, api, pool):
        client, stream, pool.max_size = Client(api), cm.Stream(), 8 * MIB
        with cm.testing.hold(stream):
            self.held_by_a_release(pool, stream)
        client.free(client.allocate(8 * MIB))

    def test_an_owner_whose_work_is_still_running(self, api, pool, others):
        client, stream, pool.max_size = Client(api), cm.Stream(), 8 * MIB
        with cm.testing.hold(stream):
            self.held_by_a_release(pool, stream)
            wanted = others.submit(client.allocate, 8 * MIB)
            assert not wait([wanted], 10 * MOMENT).done
        client.free(wanted.result())

    def test_an_owner_that_needs_the_callers_lock_is_no_deadlock(self, c, pool):
        client, stream, pool.max_size = Client(c), cm.Stream(), 8 * MIB
        lock, entered = threading.Lock(), threading.Event()

        class Owner:
            buf = None

            def __del__(self):
                entered.set()
                with lock:
                    self.buf = None

        owner = Owner()
        owner.buf = pool.allocate(8 * MIB)
        with cm.testing.hold(stream):
            cm.DeviceBuffer.from_ptr(owner.buf.ptr, KIB, owner=owner, stream=stream).memset(1)
            del owner
        with lock:
            assert c.allocate(client.address, 8 * MIB)[0] == Status.OUT_OF_MEMORY
            assert entered.is_set()
        client.free(client.allocate(8 * MIB))

    @pytest.mark.sim
    def test_unpooled_memory_that_fills_the_device(self, api, pool):
        client, stream = Client(api), cm.Stream()
        free, _ = cm.Device().memory_info()
        with cm.testing.hold(stream):
            cm.DeviceBuffer.unpooled(free - 4 * MIB, stream=stream)
        client.free(client.allocate(64 * MIB))
