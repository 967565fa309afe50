"""A DriverMemPool across streams, threads and captures."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import GIB, MIB
from support.buffers import (
    StreamOwner,
    finishes,
    is_stuck,
    new_streams,
    settle,
    values,
)

import cudamem as cm


@pytest.fixture
def pool():
    with cm.DriverMemPool(initial_size=32 * MIB) as made:
        yield made
        made._audit()


def held_by_driver(pool):
    return pool.attribute("used_mem_current")


class TestFreeing:
    def test_one_stream_reuses_its_memory_at_once(self, pool):
        stream = cm.Stream()
        with cm.testing.hold(stream):
            for _ in range(8):
                pool.allocate(24 * MIB, stream)[:8].zero()
        assert pool.stats().reserved_high == 32 * MIB

    def test_follows_a_reader_on_another_stream_and_holds_up_nobody(self, pool):
        home, reader = new_streams(2)
        result = cm.DeviceBuffer.zeros(MIB)
        buf = cm.DeviceBuffer.full(MIB, 1, "uint8", pool=pool, stream=home)
        with cm.testing.hold(reader):
            result.copy_from(buf, reader)
            del buf
            again = cm.DeviceBuffer.full(MIB, 2, "uint8", pool=pool, stream=home)
            assert finishes(home)
            assert (pool.stats().used_current, held_by_driver(pool)) == (MIB, 2 * MIB)
        assert (values(result), values(again)) == ({1}, {2})
        settle()
        assert held_by_driver(pool) == MIB

    def test_another_stream_follows_the_allocation_and_no_more(self, pool):
        home, other = new_streams(2)
        early = pool.allocate(8, home)
        with cm.testing.hold(home):
            early.zero(other)
            assert finishes(other)
            late = pool.allocate(8, home)
            late.zero(other)
            assert is_stuck(other)

    def test_never_touches_a_bare_handle_again(self, pool, cuda):
        handle = cuda.create_stream()
        buf = cm.DeviceBuffer.zeros(MIB, pool=pool, stream=handle)
        cuda.destroy_stream(handle)
        del buf
        settle()
        assert held_by_driver(pool) == 0

    @pytest.mark.parametrize("kind", [int, StreamOwner])
    def test_another_librarys_stream_reuses_its_memory_too(self, pool, scope, kind):
        stream = kind(scope.stream())
        with cm.testing.hold(stream):
            for _ in range(8):
                pool.allocate(24 * MIB, stream)[:8].zero()
        assert pool.stats().reserved_high == 32 * MIB

    def test_exported_memory_waits_for_unknown_streams(self, pool, scope, cuda):
        stream, result = scope.stream(), scope.memory(8)
        buf = cm.DeviceBuffer.full(8, 1, "uint8", pool=pool)
        address = buf.__cuda_array_interface__["data"][0]
        cm.Device().synchronize()
        with cm.testing.hold(stream):
            cuda.copy(result, address, 8, stream)
            del buf
            assert cm.DeviceBuffer.full(8, 2, "uint8", pool=pool).ptr != address
        assert set(cuda.download(result, 8, stream)) == {1}

    def test_at_the_limit_the_stream_waits_and_not_the_host(self, pool):
        home, busy = new_streams(2)
        pool.max_size = 16 * MIB
        buf = pool.allocate(16 * MIB, home)
        with cm.testing.hold(busy):
            buf[:8].memset(1, busy)
            del buf
            again = pool.allocate(16 * MIB, home)[:8]
            again.memset(2)
            assert is_stuck(home)
        assert values(again) == {2}

    @pytest.mark.sim
    def test_a_host_that_runs_ahead_does_not_fill_the_device(self, pool):
        home, busy = new_streams(2)
        with cm.testing.hold(busy):
            for _ in range(24):
                pool.allocate(256 * MIB, home)[:8].zero(busy)
        assert pool.stats().reserved_high <= 2 * GIB

    def test_the_threshold_reaches_blocks_that_were_shared(self, pool):
        pool.release_threshold = 0
        pool.allocate(MIB).zero(cm.Stream())
        cm.Device().synchronize()
        assert pool.stats().reserved_current == 0

    def test_trimming_does_not_hang_on_a_stuck_stream(self, pool):
        stream = cm.Stream()
        buf = pool.allocate(MIB)
        with cm.testing.hold(stream):
            buf.zero(stream)
            del buf
            pool.trim_to()
            assert pool.stats().reserved_current == 32 * MIB

    def test_threads_share_a_limit(self, pool):
        pool.max_size = 4 * MIB
        shared, *streams = new_streams(5)

        def work(index):
            for turn in range(25):
                with pool.allocate(MIB, streams[index]) as buf:
                    buf[:8].memset(index, shared if turn % 2 else None)
                    assert values(buf[:8]) == {index}

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
        stats = pool.stats()
        assert (stats.allocations, stats.total_allocations) == (0, 100)
        assert stats.used_high <= 4 * MIB

    @pytest.mark.sim
    def test_a_host_function_may_drop_a_pool_and_its_buffers(self):
        settle()
        stream, free = cm.Stream(), cm.Device().memory_info()[0]
        things = [cm.DriverMemPool(initial_size=1), cm.DriverMemPool().allocate(8)]
        stream.launch_host_function(things.clear)
        stream.synchronize()
        settle()
        assert (things, cm.Device().memory_info()[0]) == ([], free)

    def test_closing_under_threads_that_allocate(self):
        owner = cm.DriverMemPool()
        pool = cm.DriverMemPool.borrow(owner.handle, owner)
        del owner

        def work(index):
            with pytest.raises(ValueError, match="closed"):
                for turn in itertools.count():
                    pool.allocate(8).zero()
                    if (index, turn) == (0, 20):
                        pool.close()

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(work, range(3)))


class TestCapture:
    def test_a_graph_of_ours_fills_managed_memory_from_the_pools(self, pool):
        stream, result = cm.Stream(), cm.ManagedBuffer.zeros(8)
        with cm.Graph.capture(stream) as graph:
            scratch = cm.DeviceBuffer.full(8, 3, "uint8", pool=pool, stream=stream)
            result.copy_from(scratch, stream)
            del scratch
        with graph:
            graph.launch(stream)
            assert values(result.numpy()) == {3}

    @pytest.mark.parametrize("kind", ["ours", "theirs", "blocking"])
    def test_what_a_graph_uses_is_the_pools_and_stays_until_it_is_destroyed(
        self, pool, scope, cuda, kind
    ):
        stream = cm.Stream() if kind == "ours" else StreamOwner(scope.stream(kind == "blocking"))
        result = cm.DeviceBuffer.zeros(8, stream=stream)
        earlier = cm.DeviceBuffer.full(4, 5, "uint8", pool=pool, stream=stream)
        bystander = pool.allocate(512)
        cm.Device().synchronize()
        with cuda.capture(stream.handle) as graph:
            scratch = cm.DeviceBuffer.full(4, 6, "uint8", pool=pool, stream=stream)
            result[:4].copy_from(earlier)
            result[4:].copy_from(scratch)
            del earlier, scratch, bystander
            pool.allocate(512).close()
            assert pool.stats().allocations == 0
        sentinels = [cm.DeviceBuffer.full(4, 9, "uint8", pool=pool) for _ in range(8)]
        for _ in range(2):
            graph.launch(stream.handle)
        cuda.synchronize()
        assert result.to_host().tolist() == [5] * 4 + [6] * 4
        assert all(values(buf) == {9} for buf in sentinels)
        sentinels.clear()
        settle()
        assert held_by_driver(pool) > 0
        graph.destroy()
        for _ in range(1000):  # the driver tells of a graph's end from a thread of its own
            cm.Device().synchronize()
            if held_by_driver(pool) == 0:
                break
            time.sleep(0.001)
        assert held_by_driver(pool) == 0
