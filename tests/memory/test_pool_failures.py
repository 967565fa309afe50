"""A pool when memory runs out or the driver fails: what it tries, what it says, what is left."""

import contextlib
import gc
import warnings

import pytest
from support import GIB, MIB, rawcuda

import cudamem as cm
from cudamem.runtime.spare_streams import drop_spares


@pytest.fixture(params=["pages", "slabs"])
def backing(request):
    return request.param


@pytest.fixture
def pool(backing):
    with cm.MemPool(backing=backing) as made:
        made._audit(always=True)
        yield made
        made._audit()


@pytest.fixture(autouse=True)
def _no_other_caches():
    gc.collect()
    cm.Device().synchronize()
    cm.get_pool().trim_to(0)


@contextlib.contextmanager
def only_free(nbytes):
    """Has another library take the rest of the device."""
    cuda = rawcuda.driver()
    with rawcuda.Scope(cuda) as own:
        own.memory(cuda.mem_info()[0] - nbytes)
        yield


def refusal(pool, nbytes):
    with pytest.raises(cm.OutOfMemoryError) as caught:
        pool.allocate(nbytes)
    return str(caught.value)


class TestTheMessage:
    def test_at_the_limit(self, pool):
        pool.max_size = "100MiB"
        with pool.allocate(40 * MIB, owner="weights"), pool.allocate(20 * MIB, owner="cache"):
            text = refusal(pool, 50 * MIB)
        for part in (
            *("50.00 MiB", "device 0", "60.00 MiB in use", "cached", "limit is 100.00 MiB"),
            *(
                "outside the pool",
                "weights 40.00 MiB, cache 20.00 MiB",
                "raise the pool's max_size",
            ),
        ):
            assert part in text

    @pytest.mark.parametrize("nbytes", [2**41, 2**62])
    def test_for_more_than_the_device_has(self, pool, nbytes):
        text = refusal(pool, nbytes)
        assert f"{nbytes} bytes" in text
        assert "max_size" not in text
        assert pool.stats().reserved_high == 0

    @pytest.mark.sim
    @pytest.mark.parametrize("nbytes", [200 * MIB, 2 * GIB])
    def test_when_others_hold_the_memory(self, pool, nbytes):
        with only_free(100 * MIB):
            assert "other processes" in refusal(pool, nbytes)
            assert cm.Device().memory_info()[0] == 100 * MIB  # a failed try keeps nothing
            assert pool.allocate(100 * MIB).nbytes == 100 * MIB

    def test_for_pinned_memory(self):
        pinned = cm.pinned_pool()
        limit, pinned.max_size = pinned.max_size, MIB
        try:
            with pytest.raises(cm.OutOfMemoryError, match=r"(?s)pinned host.*pinned_pool\(\)"):
                cm.PinnedHostBuffer(2 * MIB)
        finally:
            pinned.max_size = limit


class TestLastResorts:
    def test_work_on_freed_memory_is_waited_for(self, pool):
        pool.max_size = 64 * MIB
        for kind in ("pages", "slabs", "pages"):
            with pool.allocate(48 * MIB, cm.Stream(), backing=kind) as buf:
                buf[:64].zero()
        assert pool.stats().total_allocations == 3

    def test_the_collector_frees_buffers_in_cycles(self, pool):
        pool.max_size = 64 * MIB
        gc.disable()
        try:
            cycle = [pool.allocate(48 * MIB)]
            cycle.append(cycle)
            del cycle
            assert pool.allocate(48 * MIB).nbytes == pool.stats().used_high
        finally:
            gc.enable()

    @pytest.mark.parametrize("need", ["unpooled", "wake"])
    def test_the_collector_serves_memory_that_is_no_pools_block_too(self, pool, need):
        with cm.MemPool() as sleeper, sleeper.allocate(768 * MIB):
            sleeper.sleep(keep=False)
            gc.disable()
            try:
                cycle = [pool.allocate(GIB)]
                cycle.append(cycle)
                del cycle
                with only_free(256 * MIB):
                    sleeper.wake() if need == "wake" else cm.DeviceBuffer.unpooled(GIB).close()
            finally:
                gc.enable()
        assert pool.stats().allocations == 0

    def test_another_pool_gives_up_its_cache(self, pool):
        with cm.MemPool(initial_size=GIB) as other, other.allocate(64) as kept:
            kept.memset(1)
            with only_free(256 * MIB):
                pool.allocate(768 * MIB).close()
            assert other.stats().reserved_current <= 512 * MIB
            assert kept.to_host().all()

    def test_the_drivers_default_pool_gives_up_a_free_that_nobody_waited_for(self, pool, cuda, own):
        default, stream = cuda.create("cuDeviceGetDefaultMemPool", 0), own.stream()
        address = cuda.create("cuMemAllocFromPoolAsync", GIB, default, stream)
        with only_free(256 * MIB):
            cuda.memset(address, 1, 64, stream)
            cuda.call("cuMemFreeAsync", address, stream)
            assert pool.allocate(768 * MIB).nbytes == 768 * MIB

    @pytest.mark.gpu
    def test_cupy_gives_up_its_cache(self):
        cupy = pytest.importorskip("cupy")
        theirs = cupy.get_default_memory_pool()
        theirs.malloc(GIB)
        with cm.MemPool() as pool, only_free(256 * MIB):
            pool.allocate(768 * MIB).close()
        assert theirs.free_bytes() < GIB

    def test_none_of_them_ruins_another_librarys_capture(self, pool, cuda, own):
        capturing, other, target = own.stream(), own.stream(), own.memory(4)
        with cm.MemPool(backing="slabs") as slabs, cm.DriverMemPool() as drivers:
            for cache in (slabs, drivers):
                cache.allocate(64 * MIB, cm.Stream()).zero()
            with only_free(256 * MIB), cuda.capture(capturing) as graph:
                pool.allocate(8, capturing)
                with pytest.raises(cm.OutOfMemoryError):
                    pool.allocate(768 * MIB, other)
                cuda.memset(target, 7, 4, capturing)
        graph.launch(capturing)
        assert cuda.download(target, 4, capturing) == b"\7" * 4
        graph.destroy()

    def test_other_pools_keep_their_caches_when_only_the_limit_is_in_the_way(self, pool):
        pool.max_size = 8 * MIB
        with cm.MemPool(initial_size=32 * MIB) as other:
            buffers = [pool.allocate(MIB) for _ in range(8)]
            del buffers[::2]  # half is free, but every page or slab holds a live block
            with contextlib.suppress(cm.OutOfMemoryError):
                pool.allocate(4 * MIB)
            assert other.stats().reserved_current == 32 * MIB


def grow(pool, streams):
    pool.allocate(40 * MIB, streams[0])


def use_scattered_memory(pool, streams):
    pool.allocate(10 * MIB)[-4:].zero()


def take_from_another_stream(pool, streams):
    pool.max_size = 32 * MIB
    for stream in streams:
        pool.allocate(18 * MIB, stream)[:4].zero()


def swap_kinds(pool, streams):
    pool.max_size = 32 * MIB
    pool.allocate(18 * MIB, backing="pages" if pool.backing == "slabs" else "slabs")


def free_after_exports(pool, streams):
    buf = pool.allocate(10 * MIB, streams[0])
    buf.record_stream(streams[1])
    assert buf.__cuda_array_interface__
    del buf
    pool.trim_to(0)


def trim(pool, streams):
    pool.allocate(10 * MIB)
    pool.trim_to(0)


def start_another_pool(pool, streams):
    cm.MemPool(backing=pool.backing, initial_size=4 * MIB, debug=True).allocate(8)


def memory_handles():
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        cm.Device().synchronize()
    assert not warned, "a pool that is gone is still failing to return its memory"
    drop_spares()
    kinds = ("allocations", "pages", "mappings", "reservations", "device_bytes", "streams")
    return {kind: cm.testing.handles()[kind] for kind in kinds}


@pytest.mark.sim
@pytest.mark.parametrize(("error", "count"), [("unknown", 1), ("out_of_memory", 1), ("unknown", 3)])
@pytest.mark.parametrize(
    "scenario",
    [
        grow,
        use_scattered_memory,
        take_from_another_stream,
        swap_kinds,
        free_after_exports,
        trim,
        start_another_pool,
    ],
)
def test_a_failure_at_any_driver_call_leaves_the_pool_whole(backing, scenario, error, count):
    streams = cm.Stream(), cm.Stream()
    for nth in range(1, 400):
        before = memory_handles()
        with cm.MemPool(backing=backing) as pool:
            pool._audit(always=True)
            kept = [pool.allocate(4 * MIB) for _ in range(6)]
            del kept[::2]
            for buf in kept:
                buf[-4:].memset(1)
            with (
                warnings.catch_warnings(record=True) as warned,
                cm.testing.fail("*", nth, error, count=count) as fault,
                contextlib.suppress(cm.CudaError),
            ):
                warnings.simplefilter("always", RuntimeWarning)
                scenario(pool, streams)
            pool._audit()
            assert pool.stats().used_current == 12 * MIB, nth
            scenario(pool, streams)
            assert all(buf[-4:].to_host().all() for buf in kept), nth
            del buf, kept
        assert cm.testing.races() == [], nth
        # What the driver would not take back is lost, and that is worth a warning.
        assert memory_handles() == before or warned or count > 1, nth
        if not fault.count:
            break
    assert nth > 1
    assert not fault.count, "the scenario makes ever more calls"
