"""The saves that go on after their call: a bounded number, one at a time and in call order."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from concurrent.futures import CancelledError, Future, wait
from contextlib import nullcontext
from functools import partial

from cudamem.driver.runtime_lock import fork_safe
from cudamem.io.atomic import Write, write_atomically
from cudamem.io.contents import Contents
from cudamem.io.snapshots import Snapshot
from cudamem.io.writing import write_arrays
from cudamem.runtime.callbacks.futures import Completion, report_unretrieved

MAX_IN_FLIGHT = 2

_starting = threading.RLock()
_pending: dict[Future[None], str] = fork_safe({})  # oldest first, with each one's real path
_joined = fork_safe(weakref.WeakSet[Future[None]]())  # exit waits for their threads
_exiting = threading.Event()  # that wait is over


def await_saves(path: str) -> None:
    """Wait for the saves to a file, or into a folder or that of an index, that have started."""
    if _pending:
        place = os.path.dirname(path) if path.endswith(".json") else path
        inside = os.path.join(os.path.realpath(place), "")
        wait([save for save, target in _pending.copy().items() if f"{target}/".startswith(inside)])


def start_save(path: str, contents: Contents) -> Future[None]:
    """Take a snapshot of `contents`, and have a thread write it."""
    future = Completion[None](lambda: None, f"saving {path}")
    future.set_running_or_notify_cancel()
    with _starting:
        wait(list(_pending)[: 1 - MAX_IN_FLIGHT])
        earlier = [save for save in list(_pending) if not save.done()]
        # At exit nothing would wait for a new thread.
        snapshot = _snapshot(contents, earlier) if threading.main_thread().is_alive() else None
        if snapshot is None:
            wait(earlier)
            _settle(future, path, partial(write_arrays, contents.arrays))
            return future
        job = partial(_write, path, snapshot, earlier, future, threading.Lock())
        try:
            future.add_done_callback(lambda done: _pending.pop(done, None))
            _pending[future] = os.path.realpath(path)
            # It is no daemon, so that exit waits for it.
            threading.Thread(target=job, name="cudamem-save", daemon=False).start()
            if threading.main_thread().is_alive():  # else that wait may have missed it
                _joined.add(future)
        except BaseException as error:
            job()
            if not isinstance(error, RuntimeError):  # which says that no thread can be started
                raise
    return future


def _snapshot(contents: Contents, earlier: list[Future[None]]) -> Snapshot | None:
    """Only the save that is being written keeps GPU memory, so that a shortage waits for one."""
    try:
        return Snapshot(contents.arrays, contents.libraries, may_stay=not earlier)
    except MemoryError:
        return None


def _write(
    path: str,
    snapshot: Snapshot,
    earlier: list[Future[None]],
    future: Completion[None],
    claim: threading.Lock,
) -> None:
    def poll() -> None:
        if _exiting.is_set() and future in _joined:  # so Ctrl-C has cut the wait short
            raise CancelledError("the wait at exit was interrupted; the earlier file is unchanged")

    def write(descriptor: int, in_order: bool) -> None:
        with snapshot:  # which need not wait for the sync
            write_arrays(snapshot.arrays, descriptor, in_order, poll, snapshot.scratch)

    if claim.acquire(blocking=False):  # after Ctrl-C, the thread may have started or not
        wait(earlier)
        earlier.clear()
        _settle(future, path, write, snapshot)


def _settle(
    future: Completion[None], path: str, write: Write, snapshot: Snapshot | None = None
) -> None:
    try:
        with snapshot or nullcontext():
            write_atomically(path, write)
    except Exception as error:
        future.fail(error)
    except BaseException as error:  # the caller gets this itself
        future.set_exception(error)
        raise
    else:
        future.set_result(None)


@atexit.register
def _at_exit() -> None:
    """Saves that Ctrl-C has left, or a daemon began late, must end before the driver unloads."""
    _exiting.set()
    wait(list(_pending))
    report_unretrieved()


def _forget_parents_saves() -> None:
    global _starting
    _starting = threading.RLock()
    _pending.clear()


os.register_at_fork(after_in_child=_forget_parents_saves)
