"""A pool among streams and threads: freed memory serves anyone, but only in the right order."""

import contextlib
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, rawcuda
from support.rawcuda import PER_THREAD_STREAM

import cudamem as cm

MARK = 256


@pytest.fixture(params=["pages", "slabs"])
def pool(request):
    with cm.MemPool(backing=request.param) as made:
        made._audit(always=True)
        yield made
        made._audit()


class Theirs:
    """Another library's stream object."""

    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


def kernel(buf, value, stream):
    """Writes both ends of a buffer behind cudamem's back."""
    for address in (buf.ptr, buf.ptr + buf.nbytes - MARK):
        rawcuda.driver().memset(address, value, MARK, getattr(stream, "handle", stream))
    return buf


def marks(buf):
    cm.Device().synchronize()
    return {*buf[:MARK].to_host(stream=0).tolist(), *buf[-MARK:].to_host(stream=0).tolist()}


class TestReuse:
    def test_a_busy_stream_reuses_its_own_memory_at_once(self, pool):
        stream = cm.Stream()
        with cm.testing.hold(stream):
            for value in range(20):
                buf = None
                buf = kernel(pool.allocate(8 * MIB, stream), value, stream)
        assert marks(buf) == {19}
        assert pool.stats().reserved_high == 8 * MIB

    def test_memory_that_one_stream_has_finished_with_serves_another(self, pool):
        for stream in (cm.Stream(), cm.Stream(), cm.Device().default_stream, cm.Stream()):
            kernel(pool.allocate(32 * MIB, stream), 1, stream)
            stream.synchronize()
        assert pool.stats().reserved_high == 32 * MIB

    @pytest.mark.parametrize("limit", [None, 48 * MIB])
    @pytest.mark.parametrize("kind", ["ours", "default", "object", "bare"])
    def test_busy_memory_is_taken_in_order_and_the_host_does_not_wait(self, pool, own, kind, limit):
        pool.max_size = limit
        handle, other = own.stream(), cm.Stream()
        busy = {"ours": cm.Stream(), "default": 0, "object": Theirs(handle), "bare": handle}[kind]
        with cm.testing.hold(busy):
            kernel(pool.allocate(48 * MIB, busy), 1, busy)
            buf = kernel(pool.allocate(48 * MIB, other), 2, other)
        assert marks(buf) == {2}

    def test_a_third_stream_also_follows_the_blocks_former_user(self, pool):
        pool.max_size = 16 * MIB
        busy, second, third = cm.Stream(), cm.Stream(), cm.Stream()
        with cm.testing.hold(busy):
            kernel(pool.allocate(16 * MIB, busy), 1, busy)
            buf = pool.allocate(16 * MIB, second)
            buf[:MARK].memset(2, third)
            buf[-MARK:].memset(2, third)
        assert marks(buf) == {2}

    @pytest.mark.parametrize("limit", [None, 16 * MIB])
    @pytest.mark.parametrize("how", ["record_stream", "close"])
    def test_a_stream_that_the_buffer_was_told_of_is_waited_for(self, pool, how, limit):
        pool.max_size = limit
        home, busy = cm.Stream(), cm.Stream()
        with cm.testing.hold(busy):
            buf = kernel(pool.allocate(16 * MIB, home), 1, busy)
            getattr(buf, how)(busy)
            del buf
            buf = kernel(pool.allocate(16 * MIB, home), 2, home)
        assert marks(buf) == {2}

    def test_many_busy_streams_share_rather_than_each_keeping_its_own(self, pool):
        streams = [cm.Stream() for _ in range(24)]
        with cm.testing.hold(streams[0]):
            for stream in streams[1:]:
                stream.wait(streams[0])
            for value, stream in enumerate(streams):
                buf = None
                buf = kernel(pool.allocate(128 * MIB, stream), value, stream)
        assert marks(buf) == {23}
        assert pool.stats().reserved_high <= 1024 * MIB + 2 * 128 * MIB

    @pytest.mark.parametrize("how", ["trim", "threshold", "close"])
    def test_busy_memory_is_not_returned_to_the_driver(self, cuda, own, pool, how):
        stream, result = cm.Stream(), own.memory(MARK)
        pool.release_threshold = 0 if how == "threshold" else None
        with cm.testing.hold(stream):
            with kernel(pool.allocate(8 * MIB, stream), 3, stream) as buf:
                cuda.copy(result, buf.ptr, MARK, stream.handle)
            {"trim": pool.trim_to, "threshold": stream.query, "close": pool.close}[how]()
        assert cuda.download(result, MARK, stream.handle) == b"\3" * MARK

    @pytest.mark.parametrize("backing", ["pages", "slabs"])
    def test_dropping_a_whole_pool_does_not_wait_for_anybodys_stream(self, own, backing):
        pool, theirs = cm.MemPool(backing=backing, initial_size=8 * MIB), own.stream()
        with cm.testing.hold(theirs):
            del pool
            assert not cm.Stream.borrow(theirs).query()


class TestDeadStreams:
    @pytest.mark.parametrize("kind", ["ours", "bare"])
    def test_a_thousand_streams_leave_nothing_stranded(self, cuda, pool, kind):
        for _ in range(1000):
            stream = cm.Stream() if kind == "ours" else cuda.create_stream()
            pool.allocate(4 * MIB, stream)[:MARK].zero()
            if kind == "bare":
                cuda.destroy_stream(stream)
        assert pool.stats().reserved_high <= 128 * MIB
        cm.Device().synchronize()
        pool.trim_to(0)
        assert pool.stats().reserved_current == 0

    @pytest.mark.sim
    def test_their_events_do_not_pile_up(self, pool):
        before = cm.testing.handles()["events"]
        for _ in range(500):
            pool.allocate(MARK, cm.Stream()).zero()
        cm.Device().synchronize()
        assert cm.testing.handles()["events"] <= before + 16

    @pytest.mark.sim
    def test_nor_do_those_of_streams_that_used_two_pools(self, pool):
        before = cm.testing.handles()["events"]
        for _ in range(100):
            pool.allocate(MARK, cm.Stream()).copy_to_async(cm.PinnedHostBuffer(MARK))
            cm.Device().synchronize()
        assert cm.testing.handles()["events"] <= before + 16

    def test_a_closed_streams_work_still_guards_its_memory(self, pool):
        pool.max_size = 8 * MIB
        dying, other = cm.Stream(), cm.Stream()
        with cm.testing.hold(dying):
            kernel(pool.allocate(8 * MIB, dying), 1, dying)
            dying.close()
            buf = kernel(pool.allocate(8 * MIB, other), 2, other)
        assert marks(buf) == {2}

    def test_a_bare_handle_may_die_before_its_buffer_and_be_handed_out_again(self, cuda, own, pool):
        pool.max_size = 8 * MIB
        handle = cuda.create_stream()
        buf = kernel(pool.allocate(8 * MIB, handle), 1, handle)
        cuda.destroy_stream(handle)
        del buf
        successor = own.stream()
        assert marks(kernel(pool.allocate(8 * MIB, successor), 2, successor)) == {2}

    @pytest.mark.parametrize("make", [cm.Stream, lambda: PER_THREAD_STREAM], ids=["ours", "thread"])
    def test_a_buffer_outlives_its_stream_and_its_thread(self, pool, make):
        def work():
            stream = make()
            buf = kernel(pool.allocate(8 * MIB, stream), 1, stream)
            if isinstance(stream, cm.Stream):
                stream.close()
            return [buf]

        pool.max_size = 8 * MIB
        with ThreadPoolExecutor(1) as thread:
            left = thread.submit(work).result()
        left.clear()
        stream = cm.Stream()
        assert marks(kernel(pool.allocate(8 * MIB, stream), 2, stream)) == {2}


class TestUnknownStreams:
    @pytest.mark.parametrize("limit", [None, 8 * MIB])
    def test_exported_memory_is_reused_only_after_everybodys_work(self, own, pool, limit):
        pool.max_size = limit
        theirs, ours = own.stream(), cm.Stream()
        buf = pool.allocate(8 * MIB, ours)
        assert buf.__cuda_array_interface__["data"][0] == buf.ptr
        with cm.testing.hold(theirs):
            kernel(buf, 1, theirs)
            del buf
            buf = kernel(pool.allocate(8 * MIB, ours), 2, ours)
        assert marks(buf) == {2}

    def test_exported_memory_comes_back_before_the_pool_grows_much(self, pool):
        for _ in range(300):
            buf = pool.allocate(8 * MIB)
            kernel(buf, 1, buf.__cuda_array_interface__["stream"]).close()
        assert pool.stats().reserved_high <= 128 * MIB


class TestThreads:
    @pytest.mark.parametrize("limit", [None, 8 * MIB])
    @pytest.mark.parametrize("wrap", [int, cm.Stream.borrow], ids=["handle", "shared-wrapper"])
    def test_the_per_thread_stream_is_another_in_each_thread(self, pool, wrap, limit):
        stream = wrap(PER_THREAD_STREAM)
        pool.max_size = limit

        def write(value):
            return [kernel(pool.allocate(8 * MIB, stream), value, PER_THREAD_STREAM)]

        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            second.submit(lambda: write(0).clear()).result()  # a GPU makes the stream now
            with contextlib.ExitStack() as holding:
                first.submit(holding.enter_context, cm.testing.hold(stream)).result()
                first.submit(lambda: write(1).clear()).result()
                (buf,) = second.submit(write, 2).result()
            assert marks(buf) == {2}

    def test_a_fresh_thread_can_free(self, pool):
        pool.release_threshold = 0
        buffers = [cm.DeviceBuffer.zeros(MIB, pool=pool, stream=s) for s in (None, cm.Stream())]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(buffers.clear).result()
        cm.Device().synchronize()
        assert (pool.stats().allocations, pool.stats().reserved_current) == (0, 0)

    def test_others_can_allocate_and_free_while_one_waits_for_the_gpu(self, pool):
        busy = cm.Stream()
        kept = [pool.allocate(MARK, backing="pages") for _ in range(2)]
        pool.max_size = 24 * MIB
        with ThreadPoolExecutor(1) as thread:
            with cm.testing.hold(busy):
                kernel(pool.allocate(16 * MIB, busy, backing="pages"), 1, busy)
                waiting = thread.submit(pool.allocate, 16 * MIB, backing="slabs")
                for _ in range(3000):
                    kept[0] = pool.allocate(MARK, backing="pages")
                    assert pool.stats().allocations == len(kept)
            assert waiting.result().nbytes == 16 * MIB

    def test_eight_threads_and_an_eager_collector(self, pool):
        streams = [None, PER_THREAD_STREAM, *(cm.Stream() for _ in range(6))]
        start = threading.Barrier(len(streams))

        def work(number):
            rng, live = random.Random(number), []
            start.wait()
            for step in range(60):
                buf = pool.allocate(rng.choice([MARK, 5000, MIB, 5 * MIB]), streams[number])
                buf[:4].memset(number)
                buf[-4:].memset(number)
                live.append([buf])
                live[-1].append(live[-1])
                if len(live) > 4:
                    old = live.pop(rng.randrange(len(live)))[0]
                    assert {*old[:4].to_host(), *old[-4:].to_host()} == {number}
                if step % 20 == number:
                    pool.trim_to(0)

        thresholds = gc.get_threshold()
        gc.set_threshold(1)
        try:
            with ThreadPoolExecutor(len(streams)) as threads:
                list(threads.map(work, range(len(streams))))
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
        assert (pool.stats().allocations, pool.stats().used_current) == (0, 0)

    def test_threads_that_together_fit_the_limit_are_never_refused(self):
        streams = [cm.Stream() for _ in range(4)]

        def work(stream):
            for step in range(150):
                pool.allocate((8 - step % 4 * 2) * MIB, stream)[:4].zero()

        with cm.MemPool(max_size=32 * MIB) as pool, ThreadPoolExecutor(4) as threads:
            list(threads.map(work, streams))
            assert pool.stats().total_allocations == 600
