"""Choosing the pool for a block of code, for cudamem's buffers and for other libraries."""

import contextlib
import copy
import pickle
import threading
import weakref
from functools import partial

import numpy as np
import pytest
from support import MIB, random_bytes, run_script
from support.buffers import Foreign, settle
from support.driver import on_new_thread
from support.memory_resources import Core, Rmm
from support.native import SOURCES, Client, build
from support.rawcuda import Status
from support.standins import CUPY, write_files

import cudamem as cm
from cudamem.adapters.client import SLABS, UNKNOWN_STREAMS, client

DATA = random_bytes(4096)
ROWS = DATA.reshape(16, -1)


@pytest.fixture
def second():
    with cm.MemPool() as made:
        yield made


def where():
    return cm.DeviceBuffer(1).pool


class TestBlocks:
    def test_they_nest(self, pool, second):
        default = cm.get_pool()
        with cm.use_pool(pool) as given:
            assert given is where() is cm.get_pool() is pool
            with cm.use_pool(second):
                assert where() is second
                with cm.use_pool(pool):
                    assert where() is pool
                assert where() is second
            assert where() is pool
        assert where() is cm.get_pool() is default

    def test_they_may_end_out_of_order(self, pool, second):
        with contextlib.ExitStack() as outer:
            outer.enter_context(cm.use_pool(pool))
            with cm.use_pool(second):
                outer.close()
                assert where() is second
            assert where() not in (pool, second)

    def test_an_exception_ends_one(self, pool):
        with pytest.raises(KeyError), cm.use_pool(pool):
            raise KeyError
        assert where() is not pool

    def test_a_named_pool_wins(self, pool, second):
        with cm.use_pool(pool):
            assert cm.DeviceBuffer(1, pool=second).pool is second.allocate(1).pool is second
        assert pool.stats().total_allocations == 0

    def test_a_new_default_takes_effect_after_the_block(self, pool, second):
        with cm.use_pool(pool):
            cm.set_pool(second)
            assert where() is pool
        assert where() is second

    def test_it_keeps_its_pool_only_while_it_lasts(self):
        with cm.use_pool(cm.MemPool()):
            kept = weakref.ref(cm.get_pool())
            settle()
            assert where() is kept()
        settle()
        assert kept() is None

    def test_the_pools_limit_holds(self):
        with cm.MemPool(max_size=4 * MIB) as pool, cm.use_pool(pool):
            for allocate in (cm.DeviceBuffer, client("scoped").allocate):
                with pytest.raises(cm.OutOfMemoryError, match="4.* MiB"):
                    allocate(5 * MIB)

    def test_closing_the_pool_ends_its_blocks(self, pool):
        with cm.use_pool(pool), cm.use_pool(inner := cm.MemPool()):
            buf = cm.DeviceBuffer.from_host(DATA)
            inner.close()
            assert where() is buf.copy().pool is pool
            lent = client("scoped").allocate(8)
            assert pool.stats().by_owner == {"scoped": lent.size}
        assert np.array_equal(buf.to_host(), DATA)

    def test_a_sleeping_pool_refuses_until_it_wakes(self, pool):
        pool.sleep()
        with cm.use_pool(pool):
            for allocate in (cm.DeviceBuffer, client("scoped").allocate):
                with pytest.raises(RuntimeError, match="asleep"):
                    allocate(8)
            pool.wake()
            assert where() is pool

    def test_bad_pools_are_refused(self):
        default = cm.get_pool()
        with cm.MemPool() as closed:
            pass
        with cm.DriverMemPool() as drivers:
            for bad, error in [
                *((each, TypeError) for each in (None, 0, "pool", cm.MemPool, cm.pinned_pool())),
                (closed, ValueError),
                (drivers, cm.NotSupportedError),
            ]:
                with pytest.raises(error), cm.use_pool(bad):
                    pass
        assert where() is default


class TestThreads:
    def test_each_has_its_own_choice(self, pool, second, others):
        together = threading.Barrier(2, timeout=60)

        def work(chosen):
            with cm.use_pool(chosen):
                together.wait()
                found = {where() for _ in range(200)}
                together.wait()
            return found

        assert list(others.map(work, [pool, second])) == [{pool}, {second}]

    def test_a_new_one_has_the_default(self, pool):
        default = cm.get_pool()
        with cm.use_pool(pool):
            assert on_new_thread(where) is default

    def test_a_block_that_outlives_its_thread_passes_to_no_other(self, pool):
        with contextlib.ExitStack() as blocks:
            on_new_thread(lambda: blocks.enter_context(cm.use_pool(pool)))
            assert pool not in [on_new_thread(where) for _ in range(20)]

    def test_another_thread_may_end_a_block(self, pool):
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(cm.use_pool(pool))
            on_new_thread(blocks.close)
            assert where() is not pool


def loaded(path, tree):
    cm.save(path, tree)
    return cm.load(path)


MAKERS = {
    "constructor": lambda old: cm.DeviceBuffer(8),
    "on a stream": lambda old: cm.DeviceBuffer(8, stream=cm.Stream()),
    "on a device": lambda old: cm.DeviceBuffer(8, device=0),
    "zeros": lambda old: cm.DeviceBuffer.zeros(8),
    "full": lambda old: cm.DeviceBuffer.full(8, 1.5),
    "from_host": lambda old: cm.DeviceBuffer.from_host(DATA),
    "from_host_async": lambda old: cm.DeviceBuffer.from_host_async(DATA),
    "copy": lambda old: old.copy(),
    "copy of a view": lambda old: old[8:].copy(),
    "copy of borrowed memory": lambda old: cm.asbuffer(Foreign.over(old)).copy(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda old: pickle.loads(pickle.dumps(old)),
    "npy": lambda old: loaded("one.npy", DATA),
    "safetensors": lambda old: loaded("named.safetensors", {"x": DATA})["x"],
}


@pytest.mark.parametrize("name", MAKERS)
def test_every_new_buffer_is_from_the_pool(pool, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = cm.DeviceBuffer.from_host(DATA)
    with cm.use_pool(pool):
        assert MAKERS[name](old).pool is pool


def test_memory_of_other_kinds_is_not(pool):
    with cm.use_pool(pool):
        for make in (cm.DeviceBuffer.unpooled, cm.ManagedBuffer, cm.PinnedHostBuffer):
            make(8).close()
    assert pool.stats().total_allocations == 0


@pytest.mark.parametrize(
    "make",
    [partial(cm.data.Loader, ROWS, 1, prefetch=2), partial(cm.data.prefetch, ROWS)],
    ids=["Loader", "prefetch"],
)
class TestBatches:
    def test_they_follow_the_thread_that_takes_them(self, pool, make):
        with make() as batches:
            with cm.use_pool(pool):
                assert {batch.pool for batch in batches} == {pool}
            assert {batch.pool for batch in batches} == {cm.get_pool()}

    def test_a_named_pool_wins(self, pool, second, make):
        with make(pool=second) as batches, cm.use_pool(pool):
            assert {batch.pool for batch in batches} == {second}

    @pytest.mark.parametrize("end", ["block", "pool"])
    def test_a_loop_goes_on_after_the_end_of_the(self, make, end):
        with make() as batches, cm.MemPool() as pool, contextlib.ExitStack() as block:
            block.enter_context(cm.use_pool(pool))
            loop = iter(batches)
            taken = [next(loop)]
            (block if end == "block" else pool).close()
            taken += loop
            assert np.array_equal(np.vstack([batch.to_host() for batch in taken]), ROWS)
            assert taken[-1].pool is cm.get_pool()


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    return build(SOURCES / "from_c.c", tmp_path_factory.mktemp("c"))


class TestClients:
    @pytest.mark.parametrize("flags", [0, UNKNOWN_STREAMS, SLABS])
    def test_a_block_goes_back_to_the_pool_that_it_came_from(self, api, pool, flags):
        native = Client(api, flags)
        before = native.allocate(100)
        with cm.use_pool(pool):
            inside, elsewhere = native.allocate(20), on_new_thread(lambda: native.allocate(300))
            assert native.stats()["pool_used_current"] == 20
            native.free(before)
        assert pool.stats().by_owner == {native.name: 20}
        assert cm.get_pool().stats().by_owner[native.name] == 300
        assert native.stats()["used_current"] == 320
        native.free(inside, elsewhere)
        assert pool.stats().allocations == 0

    def test_it_overrides_the_pool_that_a_library_was_installed_with(self, pool, second):
        library = client("installed")
        library.use(second)
        with cm.use_pool(pool):
            lent = library.allocate(8)
            assert library.pool(0) is pool
        assert library.pool(0) is second
        assert (pool.stats().used_current, second.stats().used_current) == (lent.size, 0)

    def test_their_memory_sleeps_and_wakes(self, api, pool, cuda):
        native = Client(api)
        with cm.use_pool(pool):
            ptr = native.allocate(DATA.size)
            cuda.upload(ptr, DATA.tobytes())
            pool.sleep(pinned=True)
            assert api.allocate(native.address, 1) == (Status.ILLEGAL_STATE, 0)
        native.free(native.allocate(1))
        pool.wake()
        assert cuda.download(ptr, DATA.size) == DATA.tobytes()
        native.free(ptr)

    def test_slabs_stay_slabs_and_so_cannot_sleep(self, api, pool):
        native = Client(api, SLABS)
        with cm.use_pool(pool):
            ptr = native.allocate(8)
        with pytest.raises(cm.NotSupportedError, match="slabs"):
            pool.sleep()
        native.free(ptr)

    def test_memory_outlives_its_pool(self, api, cuda):
        native = Client(api)
        with cm.use_pool(cm.MemPool()):
            ptr = native.allocate(DATA.size)
        settle()
        cuda.upload(ptr, DATA.tobytes())
        assert cuda.download(ptr, DATA.size) == DATA.tobytes()
        native.free(ptr)

    def test_trimming_reaches_the_pool_after_the_block(self, api, pool):
        native = Client(api)
        with cm.use_pool(pool):
            native.free(native.allocate(MIB))
        assert pool.stats().reserved_current > 0
        assert api.trim(native.address) == 0
        assert pool.stats().reserved_current == 0


@pytest.mark.sim
def test_cupys_stand_in(tmp_path):
    write_files(tmp_path, CUPY)
    script = """
        import cupy, pytest
        cm.install("cupy")
        with cm.use_pool(cm.MemPool(max_size="16MiB")) as pool:
            inside = cupy.cuda.alloc(1024)
            error = pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.cuda.alloc, 17 << 20)
            print(error.value.args[2] >> 20)
        outside = cupy.cuda.alloc(2048)
        print(pool.stats().by_owner, cm.get_pool().stats().by_owner)
        print(cupy.get_default_memory_pool().used_bytes())
        del inside
        print(pool.stats().allocations)
    """
    printed = run_script(script, PYTHONPATH=tmp_path)
    assert printed == "16\n{'cupy': 1024} {'cupy': 2048}\n3072\n0\n"


@contextlib.contextmanager
def installed(name):
    cm.install(name)
    try:
        yield
    finally:
        cm.uninstall(name)


@pytest.mark.gpu
class TestLibraries:
    @pytest.mark.parametrize("pinned", [False, True])
    def test_cupys_arrays_sleep_apart_from_the_rest(self, pool, pinned):
        cupy = pytest.importorskip("cupy")
        with installed("cupy"):
            with cm.use_pool(pool):
                inside = cupy.arange(MIB, dtype="int32")
            outside = inside + 1
            assert pool.stats().by_owner == {"cupy": inside.nbytes}
            pool.sleep(pinned=pinned)
            outside += 1
            pool.wake()
            assert bool((outside - inside == 2).all())

    def test_numbas_arrays_are_slabs(self, pool):
        numba = pytest.importorskip("numba.cuda")
        with installed("numba"):
            with cm.use_pool(pool):
                inside = numba.to_device(DATA)
            outside = numba.to_device(DATA)
            assert pool.stats().by_owner == {"numba": DATA.size}
            with pytest.raises(cm.NotSupportedError, match="slabs"):
                pool.sleep()
            assert np.array_equal(inside.copy_to_host(), outside.copy_to_host())

    @pytest.mark.parametrize("kind", [Core, Rmm])
    def test_memory_resources(self, pool, kind):
        library = kind()
        with installed(library.name):
            with cm.use_pool(pool):
                inside = library.allocate(MIB)
            outside = library.allocate(2 * MIB)
            assert pool.stats().by_owner == {library.name: inside.size}
            assert cm.get_pool().stats().by_owner[library.name] == outside.size


@pytest.mark.sim
def test_each_device_has_its_own_choice():
    script = """
        from cudamem.adapters.client import client
        near, far, library = cm.MemPool(0), cm.MemPool(1), client("library")

        def chosen():
            lent = [library.allocate(8, device=device) for device in (0, 1)]
            ours = [cm.DeviceBuffer(1, device=n).pool is (near, far)[n] for n in (0, 1)]
            assert ours == ["library" in pool.stats().by_owner for pool in (near, far)]
            return ours

        with cm.use_pool(far):
            print(chosen(), cm.DeviceBuffer(1).copy().device.ordinal, far.access(0).name)
            with cm.use_pool(near):
                print(chosen())
        print(chosen())
    """
    printed = run_script(script, CUDAMEM_SIM_DEVICES=2)
    assert printed == "[False, True] 0 READ_WRITE\n[True, True]\n[False, False]\n"


@pytest.mark.sim
def test_a_reset_ends_the_block():
    script = """
        from cudamem.adapters.client import client
        with cm.use_pool(cm.MemPool()) as pool:
            cm.DeviceBuffer.zeros(8).to_host()
            cm.Device().reset()
            buf, lent = cm.DeviceBuffer.zeros(8), client("library").allocate(8)
            print(buf.pool is pool, buf.pool.stats().allocations)
    """
    assert run_script(script) == "False 2\n"


@pytest.mark.sim
def test_a_forked_child_can_leave_the_block_but_not_allocate():
    script = """
        import os, pytest
        from support.faults.processes import fork
        with cm.use_pool(cm.MemPool()) as pool:
            cm.DeviceBuffer(8)
            if (child := fork()) == 0:
                pytest.raises(cm.CudaError, cm.DeviceBuffer, 8).match("fork")
        if child == 0:
            pytest.raises(cm.CudaError, cm.DeviceBuffer, 8).match("fork")
            pytest.raises(cm.CudaError, cm.use_pool(pool).__enter__).match("fork")
        else:
            print(os.waitpid(child, 0)[1])
    """
    assert run_script(script) == "0\n"
