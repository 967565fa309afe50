"""Giving a pool's GPU memory away, and taking it back at the same addresses."""

import contextlib
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support import KIB, MIB, random_bytes, rawcuda, run_script
from support.buffers import Foreign, settle, values
from support.driver_table import MOMENT, during

import cudamem as cm

SIZE = 4 * KIB
PAGE_TABLES = 16 * MIB  # by which the driver's free count may move on its own account


def populate(pool):
    """Returns (buffer, contents) pairs of every sort: tiny, odd, and made of scattered pages."""

    def make(size, seed):
        data = random_bytes(size, seed)
        return cm.DeviceBuffer.from_host(data, pool=pool), data

    pairs = [make(size, seed) for seed, size in enumerate([4 * MIB] * 4 + [3, MIB + 1])]
    del pairs[0:4:2]
    return [*pairs, make(7 * MIB, 9)]


def intact(pairs):
    return all(np.array_equal(buf.to_host(), data) for buf, data in pairs)


def driver_free():
    return cm.Device().memory_info()[0]


class TestRoundTrip:
    def test_contents_and_addresses_come_back(self, pool):
        pairs = populate(pool)
        addresses, before = [buf.ptr for buf, _ in pairs], pool.stats()
        pool.sleep()
        assert pool.asleep
        assert (pool.stats().reserved_current, pool.stats().by_owner) == (0, before.by_owner)
        assert "asleep" in repr(pool)
        pool.wake()
        assert not pool.asleep
        assert [buf.ptr for buf, _ in pairs] == addresses
        assert intact(pairs)

    def test_the_driver_gets_the_memory_and_the_cache_does_not_return(self, pool):
        buf = pool.allocate(256 * MIB)
        pool.allocate(128 * MIB).close()
        cm.Device().synchronize()
        before = driver_free()
        pool.sleep(keep=False)
        assert abs(driver_free() - before - 384 * MIB) <= PAGE_TABLES
        pool.wake()
        assert abs(driver_free() - before - 128 * MIB) <= PAGE_TABLES
        buf[-2:].memset(1)
        assert buf[-2:].to_host().tolist() == [1, 1]

    def test_twice_each_with_a_buffer_dropped_between(self, pool):
        for dropped in range(5):
            pairs = populate(pool)
            pool.sleep()
            pool.sleep(keep=False)
            del pairs[dropped]
            pool.wake()
            pool.wake()
            assert intact(pairs)
            del pairs

    def test_trimming_and_limits_while_asleep_lose_nothing(self, pool):
        pairs = populate(pool)
        pool.sleep()
        del pairs[0]
        pool.trim_to(0)
        pool.release_threshold = 0
        pool.wake()
        assert intact(pairs)

    def test_queued_work_on_any_stream_is_kept(self, pool):
        cuda = rawcuda.driver()
        ours, theirs = pool.allocate(4, cm.Stream()), pool.allocate(4)
        with rawcuda.Scope(cuda) as own:
            ours.memset(1)
            cuda.memset(theirs.ptr, 2, 4, own.stream())
            pool.sleep()
            pool.wake()
        assert (ours.to_host().tolist(), theirs.to_host().tolist()) == ([1] * 4, [2] * 4)

    def test_a_graph_replays_after_waking(self, pool):
        cuda, stream = rawcuda.driver(), cm.Stream()
        source, result = cm.DeviceBuffer.full(4, 3, "uint8", pool=pool), pool.allocate(4)
        cm.Device().synchronize()
        with cuda.capture(stream.handle) as graph, pool.allocate(8 * MIB, stream) as scratch:
            cuda.copy(scratch[-4:].ptr, source.ptr, 4, stream.handle)
            cuda.copy(result.ptr, scratch[-4:].ptr, 4, stream.handle)
        pool.sleep()
        pool.wake()
        graph.launch(stream.handle)
        assert result.to_host(stream=stream).tolist() == [3] * 4
        graph.destroy()

    @pytest.mark.sim  # a mistake here would fault the whole context
    def test_a_graph_whose_temporary_was_scattered_replays_after_waking(self, pool):
        cuda, stream = rawcuda.driver(), cm.Stream()
        kept = [pool.allocate(4 * MIB) for _ in range(6)]
        del kept[::2]
        cm.Device().synchronize()
        with cuda.capture(stream.handle) as graph, pool.allocate(12 * MIB, stream) as scratch:
            cuda.memset(scratch.ptr, 4, 4, stream.handle)
            cuda.copy(kept[0].ptr, scratch.ptr, 4, stream.handle)
        pool.sleep()
        pool.wake()
        graph.launch(stream.handle)
        assert kept[0][:4].to_host(stream=stream).tolist() == [4] * 4
        graph.destroy()

    def test_the_slab_at_the_end_of_an_odd_limit_must_be_free(self):
        with cm.MemPool(backing="pages", max_size=5 * MIB) as pool:
            buffers = [pool.allocate(MIB) for _ in range(5)]
            with pytest.raises(cm.NotSupportedError, match="multiple of 2 MiB"):
                pool.sleep(keep=False)
            buffers.pop()
            pool.sleep(keep=False)
            assert pool.stats().reserved_current == 0

    def test_an_empty_pool(self, pool):
        pool.sleep()
        pool.wake()
        assert pool.allocate(1).nbytes == 1

    @pytest.mark.parametrize("end", ["wake", "close", "discard"])
    def test_no_host_memory_stays(self, pool, end):
        with pool.allocate(16 * MIB):
            pinned = cm.pinned_pool().stats().used_current
            tracemalloc.start()
            try:
                pool.sleep(keep=end != "discard")
                if end != "discard":
                    getattr(pool, end)()
                assert tracemalloc.get_traced_memory()[0] < MIB
            finally:
                tracemalloc.stop()
            assert cm.pinned_pool().stats().used_current == pinned


class TestWhileAsleep:
    def test_every_use_raises(self, pool):
        buf, awake = pool.allocate(8), cm.DeviceBuffer(8)
        assert buf.__cuda_array_interface__
        view = buf[:4]
        pool.sleep()
        for use in (
            *(buf.to_host, buf.zero, buf.copy, buf.__dlpack__, view.to_host, lambda: buf.fill(1)),
            *(lambda: buf.copy_from(bytes(8)), lambda: buf.copy_from_async(bytes(8))),
            *(lambda: awake.copy_from(buf), lambda: awake.copy_to(buf), lambda: pool.allocate(1)),
            lambda: buf.__cuda_array_interface__,
        ):
            with pytest.raises(RuntimeError, match="asleep"):
                use()
        assert buf.nbytes == 8
        assert cm.DeviceBuffer.zeros(1).to_host().tolist() == [0]

    @pytest.mark.sim  # were it to go on, it would fault the whole context
    def test_a_buffer_that_came_back_through_dlpack_raises_too(self, pool):
        buf = pool.allocate(8)
        twin = cm.from_dlpack(buf.__dlpack__())
        pool.sleep()
        with cm.testing.fail("cuMemsetD8Async"), pytest.raises(RuntimeError, match="asleep"):
            twin.memset(1)

    def test_closing_leaves_buffers_that_raise_and_can_be_dropped(self, pool):
        before = driver_free()
        buf = pool.allocate(64 * MIB)
        pool.sleep(keep=False)
        pool.close()
        with pytest.raises((RuntimeError, ValueError)):
            buf.zero()
        del buf
        cm.Device().synchronize()
        assert driver_free() >= before - PAGE_TABLES

    def test_another_thread_either_works_or_is_told(self, pool):
        stop, stream = threading.Event(), cm.Stream()

        def work():
            while not stop.is_set():
                try:
                    buf = cm.DeviceBuffer.full(64, 7, "uint8", pool=pool, stream=stream)
                    assert (buf.to_host() == 7).all()
                except RuntimeError as error:
                    assert "asleep" in str(error)

        with ThreadPoolExecutor(1) as thread, pool.allocate(64):
            working = thread.submit(work)
            try:
                for _ in range(8):
                    pool.sleep()
                    pool.wake()
                    stop.wait(0.002)
            finally:
                stop.set()
            working.result()


class TestFailures:
    def test_live_slabs_cannot_sleep_and_stay_usable(self, pool):
        slab = pool.allocate(4, backing="slabs")
        slab.memset(1)
        with pytest.raises(cm.NotSupportedError, match="pages"):
            pool.sleep()
        assert slab.to_host().tolist() == [1] * 4
        del slab
        pool.sleep()
        assert pool.stats().reserved_current == 0

    def test_a_wake_without_room_raises_and_a_later_one_works(self, pool):
        cuda = rawcuda.driver()
        large = 64 * MIB if cm.testing.is_simulated() else 1024 * MIB
        pairs, ballast = populate(pool), pool.allocate(large)
        pool.sleep()
        with rawcuda.Scope(cuda) as own:
            own.memory(2 * MIB)
            with pytest.raises(cm.OutOfMemoryError):  # after which nobody has a cache to give up
                cm.get_pool().allocate(cm.Device().total_memory)
            cm.get_pool().trim_to(0)
            own.memory(driver_free() - large // 4)
            room = driver_free()
            with pytest.raises(cm.OutOfMemoryError):
                pool.wake()
            assert pool.asleep
            assert driver_free() >= room - large // 8
        pool.wake()
        assert intact(pairs)
        ballast[-1:].zero()

    @pytest.mark.sim
    def test_waking_takes_other_pools_caches(self, pool):
        cuda = rawcuda.driver()
        with pool.allocate(256 * MIB), rawcuda.Scope(cuda) as own:
            pool.sleep(keep=False)
            with cm.MemPool(initial_size=256 * MIB):
                own.memory(driver_free())
                pool.wake()
            assert pool.stats().reserved_current == 256 * MIB

    @pytest.mark.sim
    @pytest.mark.filterwarnings("ignore:.*failed with:RuntimeWarning")
    @pytest.mark.parametrize("step", ["sleep", "wake"])
    def test_a_failure_at_any_driver_call_loses_nothing(self, pool, step):
        cm.Device().synchronize()
        others = cm.testing.handles()["pages"]
        kept = [pool.allocate(2 * MIB) for _ in range(4)]
        del kept[::2]
        kept.append(pool.allocate(4 * MIB))
        ends = [end for buf in kept for end in (buf[:4], buf[-4:])]
        for nth in range(1, 400):
            for end in ends:
                end.memset(nth % 256)
            if step == "wake":
                pool.sleep()
            with cm.testing.fail("*", nth) as fault, contextlib.suppress(cm.CudaError):
                getattr(pool, step)()
            if step == "sleep":  # asking again must finish the job
                pool.sleep()
                assert cm.testing.handles()["pages"] <= others, nth
            pool.wake()
            assert all((end.to_host() == nth % 256).all() for end in ends), nth
            if not fault.count:
                break
        assert nth > 1


@pytest.mark.sim
def test_sleep_waits_for_copies_from_other_devices():
    script = """
        pool, far = cm.MemPool(0), cm.Stream(1)
        buf, source = pool.allocate(8), cm.DeviceBuffer.full(8, 7, "uint8", stream=far)
        buf.copy_from_async(source, stream=far)
        pool.sleep()
        pool.wake()
        print(buf.to_host()[0], cm.testing.races())
    """
    assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "7 []\n"


@pytest.mark.sim
@pytest.mark.parametrize("name", ["own", "alias", "address", "graph"])
def test_sleep_waits_for_a_call_under_any_name(pool, others, name):
    stream, buf, sleeping = cm.Stream(), cm.DeviceBuffer.full(SIZE, 1, "uint8", pool=pool), []
    alias = cm.asbuffer(Foreign.over(buf))
    settle()
    with cm.Graph.capture(stream) as graph:
        alias.memset(2, stream=stream)
    call = {
        "own": lambda: buf.memset(2, stream=stream),
        "alias": lambda: alias.memset(2, stream=stream),
        "address": lambda: cm.memset(buf.ptr, 2, SIZE, stream=stream),
        "graph": graph.launch,
    }[name]

    def begin_to_sleep():
        sleeping.append(others.submit(pool.sleep))
        assert wait(sleeping, MOMENT).not_done

    symbol, arity = ("cuGraphLaunch", 2) if name == "graph" else ("cuMemsetD8Async", 4)
    with during(symbol, arity, begin_to_sleep):
        call()
    sleeping[0].result()
    with pytest.raises(RuntimeError, match="asleep"):
        call()
    pool.wake()
    assert values(buf) == {2}
    pool.sleep()  # the refused call is not waited for


@pytest.mark.sim
def test_sleep_waits_for_a_new_buffers_first_contents(pool, others):
    ones, sleeping = np.ones(SIZE, "uint8"), []
    for _ in range(100):  # repeated uploads into new buffers take a faster path
        cm.DeviceBuffer.from_host(ones, pool=pool)

    def begin_to_sleep():
        sleeping.append(others.submit(pool.sleep))
        assert wait(sleeping, MOMENT).not_done

    with during("cuMemcpyHtoDAsync_v2", 4, begin_to_sleep):
        buf = cm.DeviceBuffer.from_host(ones, pool=pool)
    sleeping[0].result()
    pool.wake()
    assert values(buf) == {1}


@pytest.mark.sim
def test_sleep_does_not_wait_for_a_call_on_other_borrowed_memory(pool, others):
    _resident, alias = pool.allocate(SIZE), cm.asbuffer(Foreign.over(cm.DeviceBuffer(SIZE)))
    with during("cuMemsetD8Async", 4, lambda: others.submit(pool.sleep).result(10)):
        alias.memset(2)
    assert pool.asleep
