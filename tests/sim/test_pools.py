"""What the simulator reports about the driver's pools, and how they reuse memory."""

from ctypes import byref, c_uint64

import pytest
from support import rawcuda
from support.driver import STEP, output, pool_attribute, reports, set_pool_attribute
from support.rawcuda import PoolAttribute, Status

import cudamem as cm

pytestmark = pytest.mark.sim


@pytest.fixture
def streams(own):
    return own.stream(), own.stream()


def allocate(cuda, pool, stream, size=STEP):
    return cuda.create("cuMemAllocFromPoolAsync", size, pool, stream)


class TestReports:
    @pytest.mark.parametrize("ordered", [False, True])
    def test_use_before_the_allocation(self, cuda, own, streams, ordered):
        address = own.block(own.pool(), 8, streams[0])
        if ordered:
            cuda.order(*streams)
        cuda.memset(address, 0, 8, streams[1])
        assert reports() == ([] if ordered else ["race"])

    @pytest.mark.parametrize("function", ["cuMemFree", "cuMemFreeAsync"])
    def test_free_under_queued_work(self, cuda, own, streams, function):
        address = allocate(cuda, own.pool(), streams[0])
        cuda.synchronize()
        cuda.memset(address, 0, 8, streams[1])
        cuda.call(function, address, streams[0])
        assert reports() == ["race"]

    def test_use_after_the_free(self, cuda, own):
        address = allocate(cuda, own.pool(), 0)
        cuda.call("cuMemFreeAsync", address, 0)
        assert cuda.status("cuMemsetD8Async", address, 0, 8, 0) == Status.INVALID_VALUE
        assert reports() == ["use after free"]

    def test_destroyed_pool_lasts_until_its_last_free(self, cuda):
        before = cm.testing.handles()
        pool = cuda.create("cuMemPoolCreate", rawcuda.pool_properties())
        address = allocate(cuda, pool, 0)
        cuda.call("cuMemPoolDestroy", pool)
        assert cuda.status("cuMemPoolTrimTo", pool, 0) == Status.INVALID_VALUE
        assert reports() == ["stale handle"]
        cuda.call("cuMemFreeAsync", address, 0)
        assert cm.testing.handles()["device_bytes"] == before["device_bytes"] + STEP
        cuda.synchronize()
        assert cm.testing.handles() == before

    def test_allocation_in_a_capture_is_not_modelled(self, cuda, own, streams):
        pool = own.pool()
        with cuda.capture(streams[0]) as graph:
            status = cuda.status("cuMemAllocFromPoolAsync", byref(c_uint64()), 8, pool, streams[0])
        graph.destroy()
        assert status == Status.NOT_SUPPORTED


class TestReuse:
    @pytest.mark.parametrize("follow", [False, True])
    @pytest.mark.parametrize("ordered", [False, True])
    def test_another_stream_needs_an_event(self, cuda, own, streams, follow, ordered):
        pool = own.pool()
        set_pool_attribute(cuda, pool, PoolAttribute.FOLLOW_EVENTS, follow)
        cuda.call("cuMemFreeAsync", first := allocate(cuda, pool, streams[0]), streams[0])
        if ordered:
            cuda.order(*streams)
        assert (own.block(pool, STEP, streams[1]) == first) == (follow and ordered)

    def test_full_pool_waits_for_a_free_if_it_may(self, cuda, own, streams):
        pool = own.pool(max_size=STEP)
        cuda.call("cuMemFreeAsync", first := allocate(cuda, pool, streams[0]), streams[0])
        set_pool_attribute(cuda, pool, PoolAttribute.INSERT_WAITS, 0)
        with pytest.raises(rawcuda.DriverError, match="status 2"):
            allocate(cuda, pool, streams[1])
        set_pool_attribute(cuda, pool, PoolAttribute.INSERT_WAITS, 1)
        assert own.block(pool, STEP, streams[1]) == first

    def test_neighbouring_frees_join_up(self, cuda, own):
        pool = own.pool(max_size=STEP)
        quarters = [allocate(cuda, pool, 0, STEP // 4) for _ in range(4)]
        for address in reversed(quarters):
            cuda.call("cuMemFreeAsync", address, 0)
        assert own.block(pool, STEP) == quarters[0]

    def test_trim_spares_a_free_that_is_not_known_to_be_over(self, cuda, own):
        pool = own.pool()
        cuda.call("cuMemFreeAsync", allocate(cuda, pool, 0), 0)
        cuda.call("cuMemPoolTrimTo", pool, 0)
        assert pool_attribute(cuda, pool, PoolAttribute.RESERVED) == STEP

    def test_idle_memory_is_given_up_to_other_allocations(self):
        source = f"""
            cuda.make_current()
            pool = cuda.create("cuDeviceGetDefaultMemPool", 0)
            cuda.call("cuMemPoolSetAttribute", pool, 4, (ctypes.c_uint64 * 1)(2**64 - 1))
            block = cuda.create("cuMemAllocFromPoolAsync", {2 * STEP}, pool, 0)
            print(cuda.status("cuMemAllocFromPoolAsync", (ctypes.c_uint64 * 1)(), 1, pool, 0))
            cuda.call("cuMemFreeAsync", block, 0)
            cuda.synchronize()
            print(cuda.mem_info()[0], cuda.alloc({STEP}) > 0)
        """
        assert output(source, memory=str(2 * STEP)) == ["2", "0", "True"]


def test_access_from_a_peer_reaches_earlier_allocations():
    source = """
        cuda.make_current()
        pool = cuda.create("cuDeviceGetDefaultMemPool", 1)
        block = cuda.create("cuMemAllocFromPoolAsync", 8, pool, 0)
        for access in (0, 3, 0):
            cuda.call("cuMemPoolSetAccess", pool, (ctypes.c_int * 3)(1, 0, access), 1)
            print(cuda.status("cuMemsetD8Async", block, 0, 8, 0))
    """
    assert output(source, devices="2") == ["1", "0", "1"]
