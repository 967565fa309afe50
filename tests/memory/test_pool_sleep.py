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


def pinned_bytes():
    return cm.pinned_pool().stats().used_current


either_memory = pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])


class TestRoundTrip:
    @either_memory
    def test_contents_and_addresses_come_back(self, pool, pinned):
        pairs = populate(pool)
        addresses, before = [buf.ptr for buf, _ in pairs], pool.stats()
        pool.sleep(pinned=pinned)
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

    @either_memory
    def test_twice_each_with_a_buffer_dropped_between(self, pool, pinned):
        for dropped in range(5):
            pairs = populate(pool)
            pool.sleep(pinned=pinned)
            pool.sleep(keep=False)
            del pairs[dropped]
            pool.wake()
            pool.wake()
            assert intact(pairs)
            del pairs

    @either_memory
    def test_trimming_and_limits_while_asleep_lose_nothing(self, pool, pinned):
        pairs = populate(pool)
        pool.sleep(pinned=pinned)
        del pairs[0]
        pool.trim_to(0)
        pool.release_threshold = 0
        pool.wake()
        assert intact(pairs)

    @either_memory
    def test_queued_work_on_any_stream_is_kept(self, pool, pinned):
        cuda = rawcuda.driver()
        ours, theirs = pool.allocate(4, cm.Stream()), pool.allocate(4)
        with rawcuda.Scope(cuda) as own:
            ours.memset(1)
            cuda.memset(theirs.ptr, 2, 4, own.stream())
            pool.sleep(pinned=pinned)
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

    @either_memory
    def test_an_empty_pool(self, pool, pinned):
        pool.sleep(pinned=pinned)
        pool.wake()
        assert pool.allocate(1).nbytes == 1

    @either_memory
    @pytest.mark.parametrize("end", ["wake", "close", "discard"])
    def test_no_host_memory_stays(self, pool, end, pinned):
        with pool.allocate(16 * MIB):
            before = pinned_bytes()
            tracemalloc.start()
            try:
                pool.sleep(keep=end != "discard", pinned=pinned)
                if end != "discard":
                    getattr(pool, end)()
                assert tracemalloc.get_traced_memory()[0] < MIB
            finally:
                tracemalloc.stop()
            assert pinned_bytes() == before


class TestPinned:
    @pytest.mark.parametrize("dropped", [(), (0,), (1,), (1, 2), (0, 2, 4), (0, 1, 2, 3)])
    def test_several_chunks_with_frees_while_asleep(self, pool, dropped):
        """The chunks are of 64 MiB, so each of these buffers ends inside one."""
        buffers = {n: pool.allocate(size * MIB + 512) for n, size in enumerate([9, 70, 3, 50, 20])}

        def marks():
            for n, buf in buffers.items():
                for offset in (*range(0, buf.nbytes, 2 * MIB), buf.nbytes - 8):
                    yield buf[offset : offset + 8], random_bytes(8, n + offset)

        for place, data in marks():
            place.copy_from(data)
        del place
        pool.sleep(pinned=True)
        for n in dropped:
            del buffers[n]
        pool.wake()
        assert intact(marks())
        assert pool.stats().cached < 4 * MIB * len(buffers)

    def test_the_second_sleep_pins_nothing(self, pool):
        with pool.allocate(70 * MIB):
            before, reserved = pinned_bytes(), []
            for _ in range(3):
                pool.sleep(pinned=True)
                assert pinned_bytes() == before + 70 * MIB
                reserved.append(cm.pinned_pool().stats().reserved_current)
                pool.wake()
                assert pinned_bytes() == before
            assert len(set(reserved)) == 1

    def test_dropping_a_sleeping_pool_returns_the_memory(self):
        before, pool = pinned_bytes(), cm.MemPool()
        buf = pool.allocate(MIB)
        pool.sleep(pinned=True)
        del buf, pool
        settle()
        assert pinned_bytes() == before

    @pytest.mark.parametrize("room", [0, 64 * MIB])
    def test_without_enough_it_raises_and_stays_awake(self, pool, room):
        pairs, _ballast, pins = populate(pool), pool.allocate(64 * MIB), cm.pinned_pool()
        settle()
        pins.trim_to(0)
        before, limit = pinned_bytes(), pins.max_size
        pins.max_size = pins.stats().reserved_current + room
        try:
            with pytest.raises(cm.OutOfMemoryError, match="pinned"):
                pool.sleep(pinned=True)
            assert (pool.asleep, pinned_bytes(), intact(pairs)) == (False, before, True)
            pool.sleep()
            pool.wake()
        finally:
            pins.max_size = limit
        assert intact(pairs)

    def test_a_debug_pools_guards_come_back(self):
        with cm.MemPool(debug=True) as pool:
            pairs = populate(pool)
            pool.sleep(pinned=True)
            pool.wake()
            pool.check()
            assert intact(pairs)

    @pytest.mark.sim
    def test_the_contents_survive_a_reset_of_the_device_that_pinned_them(self):
        script = """
            cm.PinnedHostBuffer(2**22).close()
            pool = cm.MemPool(1)
            buf = cm.DeviceBuffer.full(8, 7, "uint8", pool=pool)
            pool.sleep(pinned=True)
            cm.Device(0).reset()
            cm.pinned_pool().trim_to(0)
            pool.wake()
            print(buf.to_host()[0], cm.testing.races())
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "7 []\n"


@pytest.mark.sim
class TestMidway:
    """Something happens between two of the driver calls that sleeping or waking makes."""

    DOWNLOAD, UPLOAD = "cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2"

    @pytest.mark.parametrize("symbol", [DOWNLOAD, UPLOAD])
    def test_a_free_and_a_trim_unmap_nothing_that_is_copied(self, pool, symbol):
        pairs = populate(pool)
        with during(symbol, 4, lambda: (pairs.pop(0)[0].close(), pool.trim_to(0)), after=True):
            pool.sleep(pinned=True)
            pool.wake()
        assert intact(pairs)

    @pytest.mark.parametrize("symbol", [DOWNLOAD, UPLOAD])
    def test_a_signal_handler_may_not_sleep_or_wake(self, pool, symbol):
        pairs = populate(pool)

        def interrupt():
            for call in (pool.sleep, pool.wake):
                with pytest.raises(RuntimeError, match="in the middle"):
                    call()

        with during(symbol, 4, interrupt):
            pool.sleep(pinned=True)
            pool.wake()
        assert intact(pairs)

    def test_closing_leaves_the_buffers_awake(self, pool):
        pairs, before = populate(pool), pinned_bytes()
        with during(self.DOWNLOAD, 4, pool.close), pytest.raises(ValueError, match="closed"):
            pool.sleep(pinned=True)
        assert (intact(pairs), pinned_bytes()) == (True, before)

    def test_a_grant_reaches_the_pages_that_are_back_already(self):
        script = f"""
            from support.driver_table import during
            from support.two_devices import peer_can_write
            pool = cm.MemPool(0)
            buf = pool.allocate("66MiB")
            pool.sleep(pinned=True)
            with during({self.UPLOAD!r}, 4, lambda: pool.set_access(1, "read_write")):
                pool.wake()
            print(peer_can_write(buf[:8]), peer_can_write(buf[-8:]))
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "True True\n"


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

    @either_memory
    def test_another_thread_either_works_or_is_told(self, pool, pinned):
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
                    pool.sleep(pinned=pinned)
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

    @either_memory
    def test_a_wake_without_room_raises_and_a_later_one_works(self, pool, pinned):
        cuda = rawcuda.driver()
        large = 64 * MIB if cm.testing.is_simulated() else 1024 * MIB
        pairs, ballast = populate(pool), pool.allocate(large)
        pool.sleep(pinned=pinned)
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
    @either_memory
    def test_a_failure_at_any_driver_call_loses_nothing(self, pool, step, pinned):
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
                pool.sleep(pinned=pinned)
            with cm.testing.fail("*", nth) as fault, contextlib.suppress(cm.CudaError):
                pool.sleep(pinned=pinned) if step == "sleep" else pool.wake()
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
