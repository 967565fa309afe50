"""`on_done`, and `await` on streams and events."""

import asyncio
import concurrent.futures
import gc
import threading
import time
import weakref

import numpy as np
import pytest
from support.rawcuda import Status

import cudamem as cm

TIMEOUT = 20  # seconds; only a failing test waits this long


def device_error():
    return cm.testing.fail("cuEventQuery", error="illegal_address", count=None)


async def settle(stream):
    """Let other tasks begin, and the completion thread look at what they await."""
    for _ in range(3):
        await stream


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT))


@pytest.fixture
def streams():
    """Made in advance, since making one can wait for another that is held."""
    made = [cm.Stream() for _ in range(4)]
    del made[3]  # a spare
    return made


class TestOnDone:
    def test_runs_after_the_work_on_another_thread_and_may_call_cuda(self, streams):
        stream, pin = streams[0], cm.PinnedHostBuffer.zeros(4)
        buf, seen = cm.DeviceBuffer.full(4, 7, "uint8", stream=stream), pin.numpy()
        with cm.testing.hold(stream):
            buf.copy_to_async(pin)
            future = stream.on_done(
                lambda: (seen.tolist(), buf.to_host().tolist(), threading.current_thread().name)
            )
            for _ in range(3):  # the completion thread has had its chances
                streams[1].on_done(int).result(TIMEOUT)
            assert not future.done()
        assert isinstance(future, concurrent.futures.Future)
        assert future.result(TIMEOUT) == ([7] * 4, [7] * 4, "cudamem-completion")

    def test_does_not_wait_for_later_work_nor_for_a_held_stream(self, streams):
        held, free, _ = streams
        before = held.on_done(lambda: "before")
        with cm.testing.hold(held):
            after = held.on_done(lambda: "after")
            assert before.result(TIMEOUT) == "before"
            assert free.on_done(lambda: "free").result(TIMEOUT) == "free"
            assert not after.done()
        assert after.result(TIMEOUT) == "after"

    def test_those_of_one_stream_run_in_order_one_at_a_time(self):
        stream, log = cm.Stream(), []

        def note(number):
            log.append(number)
            time.sleep(0)
            log.append(number)

        futures = [stream.on_done(lambda n=n: note(n)) for n in range(300)]
        futures[-1].result(TIMEOUT)
        assert log == sorted([*range(300)] * 2)

    def test_one_that_blocks_delays_neither_its_stream_nor_other_streams(self):
        streams, gate = [cm.Stream() for _ in range(10)], threading.Event()
        blocked = [stream.on_done(lambda: gate.wait(TIMEOUT)) for stream in streams]
        streams.pop().synchronize()  # and the next stream may be given its handle
        cm.Stream().on_done(gate.set)
        assert all(future.result(TIMEOUT) for future in blocked)

    @pytest.mark.parametrize(
        "wait", [lambda f: f.result(TIMEOUT), lambda f: concurrent.futures.wait([f], TIMEOUT)]
    )
    def test_may_wait_for_a_later_one_of_its_own_stream(self, wait):
        stream = cm.Stream()

        def nest(depth):
            stream.synchronize()
            if depth == 0:
                return 0
            inner = stream.on_done(lambda: nest(depth - 1))
            wait(inner)
            return inner.result(0) + 1

        assert stream.on_done(lambda: nest(8)).result(TIMEOUT) == 8

    @pytest.mark.parametrize("handle", [0, 2, "theirs"])
    def test_on_streams_that_are_not_ours(self, cuda, own, handle):
        handle = own.stream() if handle == "theirs" else handle
        future = cm.Stream.borrow(handle).on_done(lambda: cuda.get("cuCtxGetCurrent"))
        assert future.result(TIMEOUT) == cuda.context

    def test_outlives_its_stream(self):
        stream = cm.Stream()
        with cm.testing.hold(stream):
            future = stream.on_done(lambda: 1)
            stream.close()
        assert future.result(TIMEOUT) == 1

    def test_a_cancelled_one_never_runs(self):
        stream, ran = cm.Stream(), []
        with cm.testing.hold(stream):
            assert stream.on_done(lambda: ran.append(1)).cancel()
        stream.on_done(int).result(TIMEOUT)
        assert ran == []

    def test_the_function_is_released_although_its_future_is_kept(self):
        def function():
            return 1

        alive, stream = weakref.ref(function), cm.Stream()
        future = stream.on_done(function)
        del function
        stream.on_done(int).result(TIMEOUT)
        assert (alive(), future.result()) == (None, 1)

    @pytest.mark.sim
    def test_nothing_is_polled_or_left_once_all_have_finished(self):
        stream = cm.Stream()
        events = cm.testing.handles()["events"]
        concurrent.futures.wait([stream.on_done(int) for _ in range(50)], TIMEOUT)
        queries = cm.testing.calls()["cuEventQuery"]
        time.sleep(0.02)
        assert cm.testing.calls()["cuEventQuery"] == queries
        assert cm.testing.handles()["events"] <= events


@pytest.mark.parametrize("queue", [cm.Stream.on_done, cm.Stream.launch_host_function])
class TestFailures:
    @pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt])
    def test_an_exception_is_delivered_and_then_not_reported(self, queue, kind, recwarn):
        def fail():
            raise kind("why")

        stream = cm.Stream()
        assert isinstance(queue(stream, fail).exception(TIMEOUT), kind)
        assert queue(stream, lambda: 1).result(TIMEOUT) == 1
        gc.collect()
        assert not recwarn

    def test_one_that_nobody_retrieves_is_reported_without_the_collector(self, queue):
        stream = cm.Stream()
        gc.disable()
        try:
            with pytest.warns(RuntimeWarning, match="(?s)nobody asked.*ZeroDivisionError"):
                queue(stream, lambda: 1 / 0)
                queue(stream, int).result(TIMEOUT)
        finally:
            gc.enable()

    def test_bad_arguments(self, queue):
        with cm.Stream() as stream, pytest.raises(TypeError, match="callable"):
            queue(stream, None)
        with pytest.raises(ValueError, match="closed"):
            queue(stream, int)

    def test_a_capturing_stream_is_refused_and_the_capture_survives(self, cuda, queue):
        stream = cm.Stream(blocking=True)
        with cuda.capture(stream.handle) as graph:
            with pytest.raises(cm.CudaError, match="capturing stream.*graph is launched"):
                queue(stream, int)
            with pytest.raises(cm.CudaError, match="CAPTURE_UNSUPPORTED"):
                queue(cm.Device().default_stream, int)
        graph.destroy()

    def test_somebodys_capture_survives_the_watching(self, cuda, own, queue):
        stream = cm.Stream()
        with cuda.capture(own.stream()) as graph:
            assert queue(stream, lambda: 1).result(TIMEOUT) == 1
        graph.destroy()

    @pytest.mark.sim
    def test_a_device_error_reaches_every_future(self, queue, streams):
        ran = []
        with cm.testing.hold(streams[0]), cm.testing.hold(streams[1]):
            futures = [queue(s, lambda: ran.append(1)) for s in streams[:2] for _ in range(3)]
            with device_error():
                codes = [future.exception(TIMEOUT).code for future in futures]
        cm.Device().synchronize()
        assert (codes, ran) == ([Status.ILLEGAL_ADDRESS] * 6, [])

    @pytest.mark.sim
    @pytest.mark.parametrize("call", ["cuStreamIsCapturing", "cuEventCreate", "cuEventRecord"])
    def test_a_refusal_releases_the_function(self, queue, call):
        def function():
            raise AssertionError("it was refused")

        alive, stream = weakref.ref(function), cm.Stream()
        events = cm.testing.handles()["events"]
        with cm.testing.fail(call, count=None), pytest.raises(cm.CudaError):
            queue(stream, function)
        del function
        assert alive() is None
        assert cm.testing.handles()["events"] <= events
        stream.synchronize()


class TestAwait:
    @pytest.mark.parametrize("mark", [lambda stream: stream, cm.Stream.record])
    def test_suspends_only_its_own_task_until_the_work_is_done(self, streams, mark):
        async def main():
            with cm.testing.hold(streams[0]):
                waits = [asyncio.ensure_future(mark(streams[0])) for _ in range(3)]
                await settle(streams[1])
                assert not any(wait.done() for wait in waits)
            assert await asyncio.gather(*waits) == [None] * 3
            assert streams[0].query()

        run(main())

    def test_releases_what_the_work_kept_alive(self):
        async def main():
            stream, data = cm.Stream(), np.arange(2**20)
            alive = weakref.ref(data)
            buf = cm.DeviceBuffer.from_host_async(data, stream=stream)
            del data
            await stream
            assert (alive(), buf[-1:].to_host().tolist()) == (None, [2**20 - 1])

        run(main())

    def test_loops_on_several_threads(self):
        async def main():
            await asyncio.gather(*(cm.Stream().record() for _ in range(3)), cm.Event(), cm.Stream())
            return True

        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            assert all(threads.map(lambda _: run(main()), range(6)))

    @pytest.mark.parametrize("mark", [lambda stream: stream, cm.Stream.record])
    def test_cancelling_and_closing_the_loop_do_no_harm(self, streams, mark, caplog):
        async def main():
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(mark(streams[0]), 0.001)

        with cm.testing.hold(streams[0]):
            run(main())
        assert streams[0].on_done(lambda: 1).result(TIMEOUT) == 1
        assert not caplog.records

    @pytest.mark.parametrize("change", ["close", "record"])
    def test_an_event_means_the_recording_that_it_had(self, streams, change):
        busy, idle, _ = streams

        async def main():
            with cm.testing.hold(busy):
                event = busy.record()
                wait = asyncio.ensure_future(event)
                await settle(idle)
                event.close() if change == "close" else await idle.record(event)
                await settle(idle)
                assert not wait.done()
            await wait

        run(main())

    def test_a_borrowed_event_is_left_alone_once_the_wait_is_cancelled(self, cuda, streams):
        async def main():
            handle = cuda.create_event()
            cuda.call("cuEventRecord", handle, streams[0].handle)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(cm.Event.borrow(handle), 0.001)
            cuda.destroy_event(handle)  # the simulator reports any later use
            await settle(streams[1])

        with cm.testing.hold(streams[0]):
            run(main())

    def test_what_is_closed_or_captured_is_refused(self, cuda):
        async def main():
            stream = cm.Stream()
            with cuda.capture(stream.handle) as graph:
                event = stream.record()
                for thing in (stream, event):
                    with pytest.raises(cm.CudaError, match="graph is launched"):
                        await thing
            graph.destroy()
            await stream.record(event)
            for thing in (stream, event):
                thing.close()
                with pytest.raises(ValueError, match="closed"):
                    await thing

        run(main())

    @pytest.mark.sim
    def test_a_device_error_reaches_every_waiter(self, streams):
        async def main():
            things = [streams[0], streams[0].record(), streams[1]]
            with device_error():
                return await asyncio.gather(*things, return_exceptions=True)

        with cm.testing.hold(streams[0]):
            assert [error.code for error in run(main())] == [Status.ILLEGAL_ADDRESS] * 3
