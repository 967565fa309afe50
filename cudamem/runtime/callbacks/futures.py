"""The future of a callback, which neither loses an exception nor waits for what cannot come."""

import contextlib
import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from cudamem.driver.loader import driver_version
from cudamem.driver.runtime_lock import fork_safe

T = TypeVar("T")

waiting: set[int] = fork_safe(set())  # the threads that are blocked on a `Completion`
_failed = fork_safe(weakref.WeakValueDictionary[int, "Completion[Any]"]())


def report(error: BaseException, what: str = "a stream callback") -> None:
    """Warn of an exception that has nowhere else to go."""
    text = "".join(traceback.format_exception(error)).rstrip()
    message = f"{what} failed, and nobody asked for its result:\n{text}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def report_unretrieved() -> None:
    """Report the failures that are still unseen, while the interpreter can still print them."""
    for future in list(_failed.values()):
        future.__del__()


class _Waiters(list[Any]):
    """`concurrent.futures.wait` and `as_completed` show themselves only by adding to this."""

    def __init__(self, before_waiting: Callable[[], None]) -> None:
        self._before_waiting = before_waiting

    def append(self, waiter: Any) -> None:
        self._before_waiting()
        super().append(waiter)


class Completion(Future[T]):
    """A Future that calls `before_waiting`, which may refuse, on a thread about to block on it."""

    _unseen: BaseException | None = None  # also where Ctrl-C cuts `__init__` short

    def __init__(self, before_waiting: Callable[[], None], what: str = "a stream callback") -> None:
        super().__init__()
        self._what = what
        self._dropped = False
        self._process = os.getpid()
        self._before_waiting = before_waiting
        self._waiters = _Waiters(before_waiting)

    def fail(self, error: BaseException) -> None:
        """Set the exception, which is reported unless somebody retrieves it."""
        if not isinstance(error, SystemExit):  # which ends any other thread silently too
            self._unseen = error
            _failed[id(self)] = self
        self.set_exception(error)

    def drop(self) -> bool:
        """Fail the future of a callback that will never run. False if its owner was there first."""
        if self.cancelled():
            return self.set_running_or_notify_cancel()  # which wakes `concurrent.futures.wait`
        with contextlib.suppress(InvalidStateError):
            self._dropped = True
            self.set_exception(RuntimeError("the callback was dropped: the interpreter is exiting"))
            return True
        return False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the callback, and return what it raised, or None."""
        if not self.done():
            if self._process != os.getpid():
                driver_version()  # which raises the usual error, if CUDA was in use
                raise RuntimeError("a forked process has no thread to finish its parent's future")
            self._before_waiting()
        try:
            waiting.add(threading.get_ident())
            error = super().exception(timeout)
        finally:
            waiting.discard(threading.get_ident())
        if self._dropped:
            self._before_waiting()  # ends a daemon thread in silence
        self._unseen = None
        return error

    def result(self, timeout: float | None = None) -> T:
        """Wait for the callback, and return or raise what it did."""
        self.exception(timeout)
        try:
            return super().result()
        finally:
            del self  # or the traceback would close a cycle

    def __del__(self) -> None:
        error, self._unseen = self._unseen, None
        if error is not None and self._process == os.getpid():
            report(error, self._what)


def refuse_at_exit() -> None:
    """Raise, for a caller that comes after the completion threads have been stopped."""
    if threading.current_thread() is not threading.main_thread():
        raise SystemExit  # it is a daemon about to be killed, and this ends it silently
    raise RuntimeError("stream callbacks cannot run once the interpreter is exiting")
