"""What becomes of stream callbacks when the interpreter exits.

Those that have begun, or whose work has finished, are waited for as a thread would be: before the
program's exit handlers take away what they use. The handlers may add more, so the last step waits
again. Then it drops the rest, and stops the threads before the driver is unloaded.
"""

import atexit
import contextlib
import linecache
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from types import FrameType

from cudamem.runtime.callbacks import dispatch, futures

_POLL_SECONDS = 0.005
_SETTLE_SECONDS = 0.1  # for a stream to reach its next callback
_GRACE_SECONDS = 1.0  # for chains of callbacks, which may be endless
_PATIENCE_SECONDS = 10.0  # with callbacks that do nothing but wait

# How to drop each callback that has not begun; that returns False if it had been cancelled.
# Whoever takes a token out of here decides the callback's fate.
not_begun: dict[int, Callable[[], bool]] = {}

_process = os.getpid()
_first_late_token = 0
_end_of_grace = 0.0
_dropped = 0
_interrupted = False


def drop(token: int) -> None:
    """Fail a callback's future, and see that it never runs, unless it has begun."""
    global _dropped
    if (fail := not_begun.pop(token, None)) is not None and fail():
        _dropped += 1


def too_late() -> bool:
    """Return whether the caller is a link in a chain of callbacks that has to end now."""
    return (
        dispatch.closing
        and dispatch.running.get(threading.get_ident(), 0) > _first_late_token
        and time.monotonic() > _end_of_grace
    )


def _is_waiting(frame: FrameType) -> bool:
    """Events, queues, semaphores and futures all wait in this one function."""
    return frame.f_code is threading.Condition.wait.__code__


def _has_no_timeout(frame: FrameType) -> bool:
    """Judge by the source line: without a GIL, reading another thread's variables can crash."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return line.strip() == "waiter.acquire()"


def _frames(threads: Iterable[int]) -> list[FrameType]:
    frames = sys._current_frames()
    return [frames[ident] for ident in threads if ident in frames]


def _all_wait(threads: set[int]) -> bool:
    return all(map(_is_waiting, _frames(threads)))


def _all_stuck(threads: set[int]) -> bool:
    """Return whether they all wait with no timeout, and no thread is working to wake them."""
    if not all(_is_waiting(frame) and _has_no_timeout(frame) for frame in _frames(threads)):
        return False
    if threads <= futures.waiting:
        return True
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("cudamem-")}
    ours.add(threading.get_ident())
    return _all_wait(sys._current_frames().keys() - ours)


def _wait(before: float, stalled: Callable[[set[int]], bool], timeout: float) -> None:
    """Wait for the due callbacks with tokens `before` this, unless `stalled` holds for too long."""
    active = moving = time.monotonic()
    looks = dispatch.looks
    while any(token < before for token in [*not_begun, *dispatch.due]):
        dispatch.look_now()
        time.sleep(_POLL_SECONDS)
        now = time.monotonic()
        if any(token < before for token in dispatch.due.copy()):
            active, looks = now, dispatch.looks
            if not stalled(set(dispatch.running)):
                moving = now
            elif now - moving > timeout:
                return
        elif now - active > _SETTLE_SECONDS and dispatch.looks > looks + 1:
            return


def _before_exit_handlers() -> None:
    global _interrupted
    if os.getpid() == _process:
        _interrupted = True
        with contextlib.suppress(KeyboardInterrupt):
            # A callback that only waits may be waiting for one of the handlers.
            _wait(next(dispatch.tokens), _all_wait, _SETTLE_SECONDS)
            _interrupted = False


def _drop_the_rest() -> None:
    for token in not_begun.copy():
        drop(token)


def _wait_for_all() -> None:
    _wait(float("inf"), _all_stuck, _PATIENCE_SECONDS)
    while True:
        _drop_the_rest()  # which wakes the callbacks that wait for these
        if dispatch.running:
            _wait(float("inf"), _all_stuck, _GRACE_SECONDS)
        if not not_begun:
            return


def _report(unfinished: int) -> None:
    losses = [f"{_dropped} never ran"] if _dropped else []
    losses += [f"{unfinished} did not finish"] if unfinished else []
    if losses:
        message = (
            f"stream callbacks were dropped at exit: {' and '.join(losses)}. "
            "Wait for their futures before the program ends, or cancel them"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@atexit.register
def _close() -> None:
    global _first_late_token, _end_of_grace
    if os.getpid() != _process:
        return
    _first_late_token, _end_of_grace = next(dispatch.tokens), time.monotonic() + _GRACE_SECONDS
    dispatch.exiting = dispatch.closing = True
    try:
        if not _interrupted:
            with contextlib.suppress(KeyboardInterrupt):
                _wait_for_all()
    finally:
        _drop_the_rest()
        dispatch.stop()
        try:
            _report(len(dispatch.running))
        finally:
            futures.report_unretrieved()


def _main_thread_ended() -> None:
    if os.getpid() != _process:
        return
    dispatch.exiting = True
    atexit.register(_before_exit_handlers)  # the last to be registered runs first
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        _wait(next(dispatch.tokens), _all_stuck, _PATIENCE_SECONDS)  # it may run no exit handlers


with contextlib.suppress(RuntimeError):  # it has ended already
    threading._register_atexit(_main_thread_ended)  # type: ignore[attr-defined]
