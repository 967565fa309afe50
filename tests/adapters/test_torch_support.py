"""The table in torch_shim/support.h, called as the shim calls it. It needs no PyTorch."""

import contextlib
import random
import time
from ctypes import byref, c_uint64

import pytest
from support import MIB, run_script
from support.buffers import is_stuck, new_streams, settle
from support.rawcuda import Status
from support.torch_support import Library, Ranges, support

import cudamem as cm
from cudamem.adapters.client import LASTING_STREAMS, client


@pytest.fixture
def library():
    return Library("supported")


@pytest.fixture
def held(library, pool):
    """The audited pool, as the shim holds it."""
    with cm.use_pool(pool):
        made = support.hold_pool(library.address, 0)
    yield made
    support.drop_pool(made)


@contextlib.contextmanager
def watching():
    """Yield the ranges, kept up to date by the watcher alone."""
    settle()
    ranges = Ranges.listed()
    support.watch_ranges(ranges.visitor)
    try:
        yield ranges
    finally:
        support.watch_ranges(type(ranges.visitor)())


class TestRanges:
    @pytest.mark.parametrize("seed", range(8))
    def test_the_changes_add_up_to_a_later_list(self, library, seed):
        chance, streams, live, pools = random.Random(seed), new_streams(3), [], []

        def allocate():
            size = chance.choice([500, MIB, 2 * MIB, 3 * MIB + 512, 4 * MIB, 9 * MIB])
            backing = chance.choice(["pages"] * 5 + ["slabs"])
            stream = chance.choice(streams)
            live.append(buf := chance.choice(pools).allocate(size, stream, backing=backing))
            buf[:4].zero(chance.choice(streams))

        def free():
            for _ in range(min(len(live), chance.randint(1, 3))):
                live.pop(chance.randrange(len(live)))

        def add_a_pool():
            with cm.use_pool(cm.MemPool(initial_size=chance.choice([0, 6 * MIB]))) as made:
                pools.append(made)
            del pools[:-2]

        def trim():
            chance.choice(pools).trim_to(chance.choice([0, 8 * MIB]))

        with watching() as watched:
            add_a_pool()
            steps = [allocate, free, trim, cm.Device().synchronize, add_a_pool]
            for step in chance.choices(steps, [50, 22, 3, 8, 2], k=200):
                step()
                assert watched == Ranges.listed()
                assert watched.nbytes == library.reserved()[0]
                assert all(watched.covers(buf.ptr, buf.nbytes) for buf in live)
            live.clear()
            pools.clear()
            cm.Device().synchronize()
            assert watched == Ranges.listed()

    def test_a_stitch_moves_memory_to_its_address_and_back(self, pool, held):
        kept = [pool.allocate(4 * MIB) for _ in range(4)]
        holes = [buf.ptr for buf in kept[::2]]
        del kept[::2]
        with watching() as watched:
            before = Ranges.listed()
            with pool.allocate(8 * MIB) as buf:
                assert not before.covers(buf.ptr, 1) and watched.covers(buf.ptr, buf.nbytes)
                assert not any(watched.covers(hole, 1) for hole in holes)
                assert watched == Ranges.listed()
            assert watched == before

    def test_a_pool_counts_once_a_library_may_use_it(self, library, pool):
        with watching() as watched:
            before = library.reserved()
            buf = pool.allocate(4 * MIB)
            assert library.reserved() == before and not watched.covers(buf.ptr, 1)
            with cm.use_pool(pool):
                assert library.reserved() == tuple(each + 4 * MIB for each in before)
            assert watched.covers(buf.ptr, buf.nbytes)

    def test_a_sleeping_pool_keeps_its_ranges_but_has_no_memory(self, library, pool, held):
        with pool.allocate(4 * MIB), watching() as watched:
            before, reserved = Ranges.listed(), library.reserved()[0]
            pool.sleep()
            assert library.reserved()[0] == reserved - 4 * MIB
            assert watched == before == Ranges.listed()

    def test_nothing_is_reported_after_the_watch(self, pool, held):
        with watching() as watched:
            pass
        with pool.allocate(MIB) as buf:
            assert not watched.covers(buf.ptr, 1) and Ranges.listed().covers(buf.ptr, 1)


class TestForeignMemory:
    def test_it_shares_the_limit_with_blocks(self, pool, held):
        pool.max_size = 16 * MIB
        with pool.allocate(4 * MIB):
            assert not support.count_foreign(held, 12 * MIB + 1)
            assert support.count_foreign(held, 7 * MIB)
            for backing in ("pages", "slabs"):
                with pytest.raises(cm.OutOfMemoryError):
                    pool.allocate(6 * MIB, backing=backing)
            with pool.allocate(4 * MIB):
                assert not support.count_foreign(held, MIB + 1)
                assert pool.stats().reserved_current == 8 * MIB
            support.uncount_foreign(held, 7 * MIB)
            assert pool.allocate(12 * MIB).nbytes == 12 * MIB

    def test_the_cache_makes_room_for_it(self, pool, held):
        pool.max_size = 16 * MIB
        pool.allocate(16 * MIB).close()
        settle()
        assert support.count_foreign(held, 16 * MIB)
        assert pool.stats().reserved_current == 0
        support.uncount_foreign(held, 16 * MIB)

    def test_without_a_limit_it_costs_the_cache_nothing(self, pool, held):
        pool.allocate(4 * MIB).close()
        assert support.count_foreign(held, 2**50)
        assert pool.stats().reserved_current == 4 * MIB
        support.uncount_foreign(held, 2**50)


class TestSegments:
    def test_they_come_from_the_held_pool_and_sleep_with_it(self, library, pool, held, cuda):
        status, ptr = library.allocate_segment(held, 2 * MIB)
        assert (status, held.scoped, pool.stats().by_owner) == (0, True, {"supported": 2 * MIB})
        cuda.memset(ptr, 7, 8)
        pool.sleep(pinned=True)
        assert library.allocate_segment(held, MIB) == (Status.ILLEGAL_STATE, 0)
        pool.wake()
        assert cuda.download(ptr, 8) == bytes([7]) * 8
        assert (library.free(ptr), pool.stats().allocations) == (0, 0)

    def test_outside_a_block_the_default_pool_is_held(self, library):
        held = support.hold_pool(library.address, 0)
        status, ptr = library.allocate_segment(held, MIB)
        support.drop_pool(held)
        assert (status, held.scoped, cm.get_pool().stats().by_owner["supported"]) == (0, False, MIB)
        assert library.free(ptr) == 0

    def test_a_fixed_one_is_a_whole_allocation_of_the_driver(self, library, pool, held, cuda):
        _neighbour = pool.allocate(512, backing="slabs")
        status, ptr = library.allocate_segment(held, 2 * MIB, fixed=True)
        base, size = c_uint64(), c_uint64()
        cuda.call("cuMemGetAddressRange", byref(base), byref(size), ptr)
        assert (status, base.value, size.value) == (0, ptr, 2 * MIB)
        assert library.free(ptr) == 0

    def test_the_limit_holds(self, library, pool, held):
        pool.max_size = 4 * MIB
        assert library.allocate_segment(held, 6 * MIB) == (Status.OUT_OF_MEMORY, 0)
        assert pool.stats().allocations == 0

    def test_memory_that_a_stream_still_uses_is_not_given(self, library, pool, held):
        stream = cm.Stream()
        with cm.testing.hold(stream):
            with pool.allocate(2 * MIB, stream) as buf:
                buf.zero()
                busy = buf.ptr
            status, ptr = library.allocate_segment(held, 2 * MIB)
        assert status == 0 and ptr != busy
        assert library.free(ptr) == 0

    def test_a_freed_one_is_reused_after_the_work_of_any_stream(self, library, pool, held, cuda):
        pool.max_size, (first, second) = 2 * MIB, new_streams(2)
        ptr = library.allocate_segment(held, 2 * MIB)[1]
        with cm.testing.hold(first):
            cuda.memset(ptr, 1, 4, first.handle)
            assert library.free(ptr) == 0
            buf = pool.allocate(2 * MIB, second)[:4]
            buf.memset(2)
            assert is_stuck(second)
        assert buf.to_host().tolist() == [2] * 4

    def test_a_held_pool_that_was_dropped_still_serves_and_returns_its_memory(self, library):
        with cm.use_pool(cm.MemPool()):
            held = support.hold_pool(library.address, 0)
        settle()
        before = library.reserved()[0]
        status, ptr = library.allocate_segment(held, 2 * MIB)
        support.drop_pool(held)
        assert (status, library.reserved()[0]) == (0, before + 2 * MIB)
        assert library.free(ptr) == 0
        settle()
        assert library.reserved()[0] == before


class TestStreams:
    def test_null_is_ignored_and_an_unknown_address_refused(self, library):
        assert support.record_stream(library.address, 0, 0, 0) == 0
        with cm.DeviceBuffer(8) as buf:
            assert support.record_stream(library.address, buf.ptr, 0, 0) == Status.INVALID_VALUE

    def test_a_noticed_capture_keeps_what_is_freed_in_it(self, library, pool, cuda, scope):
        stream = scope.stream()
        with cm.use_pool(pool):
            lent = library.client.allocate(2 * MIB)
        address = lent.ptr
        settle()
        with cuda.capture(stream) as graph:
            cuda.memset(address, 1, 4, stream)
            support.notice_stream(library.address, 0, stream)
            lent.free()
        settle()
        pool.trim_to(0)
        assert pool.stats().reserved_current == 2 * MIB
        graph.destroy()

    @pytest.mark.sim
    @pytest.mark.parametrize("flags", ["0", "LASTING_STREAMS"])
    @pytest.mark.parametrize("stream", ["cm.Stream(1)", "cm.Stream.borrow(0, device=1)", "foreign"])
    def test_another_devices_stream_can_be_recorded(self, flags, stream):
        script = f"""
            from cudamem.adapters.client import LASTING_STREAMS
            from support import rawcuda
            from support.torch_support import Library, support
            library, pool, cuda = Library("torch", {flags}), cm.MemPool(0), rawcuda.driver()
            pool.max_size = 2**21
            with cm.use_pool(pool):
                lent = library.client.allocate(2**21, device=0)
            cm.Device(0).synchronize()
            cm.Device(1).make_current()
            foreign = cm.Stream.borrow(cuda.create_stream())
            far = {stream}
            with cm.testing.hold(far):
                cuda.memset(lent.ptr, 1, 4, far.handle)
                cm.Device(0).make_current()
                assert support.record_stream(library.address, lent.ptr, 1, far.handle) == 0
                lent.free()
                buf = pool.allocate(2**21)[:4]
                buf.memset(2)
            far.synchronize()
            print(buf.to_host(), cm.testing.races())
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "[2 2 2 2] []\n"


@pytest.mark.parametrize("pending", [0, 4])
@pytest.mark.parametrize("on_default", [False, True])
def test_a_block_leaves_its_stream_only_after_every_other_streams_work(
    cuda, own, pool, on_default, pending
):
    """With many pending frees, its stream is made to wait for them, which must not count."""
    owner = client("like pytorch", LASTING_STREAMS)
    owner.fence_frees_over_context()
    maker, reader, other, third, late = (own.stream() for _ in range(5))
    maker = 0 if on_default else maker
    seen = cm.DeviceBuffer.unpooled(4 * MIB)
    with cm.use_pool(pool):
        block, guard = owner.allocate(4 * MIB, maker), owner.allocate(2 * MIB, maker)
        cuda.memset(block.ptr, 1, 4 * MIB, maker)
        cuda.synchronize()
        with cm.testing.hold(reader), cm.testing.hold(late):
            for _ in range(pending):
                owner.allocate(32 * MIB, third).record_stream(late)
            cuda.call("cuMemcpyDtoDAsync", seen.ptr, block.ptr, 4 * MIB, reader)
            block.free()
            kept = [guard, owner.allocate(32 * MIB, maker)]
            time.sleep(0.05)
            kept.append(owner.allocate(4 * MIB, other))
            cuda.memset(kept[-1].ptr, 2, 4 * MIB, other)
            time.sleep(0.05)
    cuda.synchronize()
    assert (seen.to_host() == 1).all()
