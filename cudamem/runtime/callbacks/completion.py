"""`Stream.on_done`, `Stream.launch_host_function`, and `await` on streams and events."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from cudamem.driver.errors import CudaError
from cudamem.runtime.callbacks import dispatch, futures, host_functions, poller, shutdown
from cudamem.runtime.event import Event
from cudamem.runtime.stream import Stream
from cudamem.runtime.sync.release_queue import outlast_captures

T = TypeVar("T")

_host_calls: dict[int, "_HostCall[Any]"] = {}  # those that have not begun
_host_thread: set[threading.Thread] = set()


def _attempt(function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return function(), None
    except BaseException as error:
        return None, error


class _Call(Generic[T]):
    """A function that runs on a worker once its mark is reached.

    An exception's traceback keeps every frame above it. So these methods leave the future in none
    of theirs, and a failure is reported as soon as its owner drops it.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        if not callable(function):
            raise TypeError(f"fn must be callable, not {type(function).__name__}")
        self.function = function
        self.future = futures.Completion[T](dispatch.before_waiting)
        self.mark = poller.Mark()
        self.token = next(dispatch.tokens)

    def queue(self, stream: Stream, **options: bool) -> Future[T]:
        future = self.future
        shutdown.not_begun[self.token] = future.drop
        if shutdown.too_late():
            shutdown.drop(self.token)
            return future
        dispatch.handlers[self.token] = self.report
        try:
            self.mark.watch(stream, self.token, **options)
        except BaseException:
            shutdown.not_begun.pop(self.token, None)
            dispatch.handlers.pop(self.token, None)
            raise
        return future

    def report(self, error: CudaError | None) -> None:
        if error is None:
            self.mark.reached()
        dispatch.submit(self.mark.queue_key, self.token, partial(self.finish, error))

    def begin(self) -> bool:
        """Return whether the function may run: it has been neither dropped nor cancelled."""
        if shutdown.not_begun.pop(self.token, None) is None:
            return False
        return self.future.set_running_or_notify_cancel()

    def finish(self, error: CudaError | None) -> None:
        if not self.begin():
            return
        if error is None:
            self.settle(*_attempt(partial(self.mark.call_in_context, self.function)))
        else:
            self.settle(None, error)

    def settle(self, result: T | None, error: BaseException | None) -> None:
        future = self.future
        outlast_captures(self.function)
        del self.function, self.future, self.mark
        if error is None:
            future.set_result(result)  # type: ignore[arg-type]
        else:
            future.fail(error)


class _HostCall(_Call[T]):
    """A function that runs while its stream waits.

    All else, such as releasing it and the future's own callbacks, is left to a worker.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__(function)
        self.running = threading.Lock()
        self.outcome: list[tuple[Any, BaseException | None]] = []

    def run(self) -> None:
        dispatch.due.add(self.token)  # until `finish` has run
        dispatch.running[threading.get_ident()] = self.token
        self.mark.reached()
        with contextlib.suppress(RuntimeError):  # its owner has set a result
            if self.begin():
                self.outcome.append(_attempt(self.function))
        del dispatch.running[threading.get_ident()]

    def abandon(self) -> None:
        """See that the function does not begin from now on, and has ended if it began."""
        with self.running:
            _host_calls.pop(self.token, None)
        host_functions.dismiss(self.token)

    def finish(self, error: CudaError | None) -> None:
        self.abandon()
        if self.outcome:
            _explain(self.outcome[0][1])
            self.settle(*self.outcome.pop())
        elif error is not None:  # the driver skips it after a device error
            super().finish(error)


def _explain(error: BaseException | None) -> None:
    if isinstance(error, CudaError) and error.code == 800 and "host function" not in str(error):
        error.args = (f"{error}. A host function may not call CUDA; use on_done instead",)


def _run_host_call(token: int) -> None:
    if (call := _host_calls.get(token)) is not None:
        with call.running:
            if _host_calls.pop(token, None) is not None:
                call.run()
    poller.poke()


def on_done(stream: Stream, function: Callable[[], T]) -> Future[T]:
    """See `Stream.on_done`."""
    call = _Call(function)
    dispatch.prepare()
    return call.queue(stream)


def launch_host_function(stream: Stream, function: Callable[[], T], spin: bool) -> Future[T]:
    """See `Stream.launch_host_function`."""
    call = _HostCall(function)
    dispatch.prepare()
    dispatch.start_thread(
        "cudamem-host", partial(host_functions.serve, _run_host_call), _host_thread
    )
    _host_calls[call.token] = call
    try:
        return call.queue(stream, host_call=True, spin=spin)
    except BaseException:
        call.abandon()
        dispatch.due.discard(call.token)
        raise


class Waiter:
    """One `await`. Cancelling it, or closing its loop, leaves nothing that can fail later."""

    def __init__(self) -> None:
        import asyncio  # whoever awaits has paid for this import, and nobody else should

        self.woken: asyncio.Future[CudaError | None] = asyncio.get_running_loop().create_future()
        self.token = 0  # while an event is being watched
        dispatch.prepare()

    def watch_stream(self, stream: Stream) -> None:
        """Wake after the work queued so far on `stream`."""
        mark, token = poller.Mark(), next(dispatch.tokens)
        dispatch.handlers[token] = partial(self._report, mark)
        try:
            mark.watch(stream, token)
        except BaseException:
            dispatch.handlers.pop(token, None)
            raise

    def watch_event(self, event: Event) -> None:
        """Wake when `event` has finished. `unwatch_event` must follow, even if this raises."""
        self.token = next(dispatch.tokens)
        dispatch.handlers[self.token] = partial(self._report, None)
        poller.watch_event(event, self.token)

    def unwatch_event(self) -> None:
        """Leave the event alone from now on."""
        dispatch.handlers.pop(self.token, None)
        poller.unwatch_event(self.token)

    def _report(self, mark: poller.Mark | None, error: CudaError | None) -> None:
        if mark is not None and error is None:
            mark.reached()
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self.woken.get_loop().call_soon_threadsafe(self._wake, error)

    def _wake(self, error: CudaError | None) -> None:
        if not self.woken.done():
            self.woken.set_result(error)

    async def wait(self) -> None:
        """Return when woken, or raise the device's error."""
        if (error := await self.woken) is not None:
            raise error
        poller.release_finished()


async def await_stream(stream: Stream) -> None:
    """See `Stream.__await__`."""
    waiter = Waiter()
    waiter.watch_stream(stream)
    await waiter.wait()


async def await_event(event: Event, waiters: set[Waiter]) -> None:
    """See `Event.__await__`. The event keeps `waiters`, to pass to `move_waiters`."""
    waiter = Waiter()
    event._acquire()
    try:
        waiters.add(waiter)
        waiter.watch_event(event)
        await waiter.wait()
    finally:
        waiters.discard(waiter)
        waiter.unwatch_event()
        event._release()


def move_waiters(event: Event, waiters: set[Waiter]) -> None:
    """Before `event` is recorded again, give its waiters a stream that ends where it does now."""
    with Stream(event.device) as stand_in:
        stand_in.wait(event)
        for waiter in waiters.copy():
            waiter.watch_stream(stand_in)
            waiter.unwatch_event()
            waiters.discard(waiter)
