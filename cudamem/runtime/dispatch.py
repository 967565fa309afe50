"""The threads that act on finished work.

Workers take turns to lead. The leader waits in `watcher.wait`, hands the lead to another worker
when it has something to run, and runs it itself. Jobs of one lane run in order, one at a time,
except that a job that waits for another steps out of its lane. A worker never starts a job
without leaving another free, so a job that blocks delays only its own lane.
"""

import atexit
import contextlib
import itertools
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from cudamem.driver.errors import CudaError
from cudamem.driver.loader import driver_version
from cudamem.runtime import futures, hostcalls, watcher
from cudamem.runtime.threads import relax_thread

_MOST_IDLE = 4
_GRACE_SECONDS = 2.0  # at exit, for the callbacks whose work has finished

tokens = itertools.count(1)
# What the leader does when a token is reported, with the error if any. It must not block.
handlers: dict[int, Callable[[CudaError | None], None]] = {}


@dataclass
class _Lane:
    key: int
    jobs: deque[Callable[[], None]] = field(default_factory=deque)


class _Turn(threading.local):
    lane: _Lane | None = None


_lead = threading.Lock()
# Guards the rest. Reentrant, because a finaliser may ask for a callback at any moment.
_state = threading.RLock()
_lanes: dict[int, _Lane] = {}  # those that are runnable or being run
_runnable: deque[_Lane] = deque()
_threads: set[threading.Thread] = set()
_idle: set[threading.Thread] = set()
_turn = _Turn()
_process = os.getpid()
_closing = False
_closed = False  # the last look for finished work has been taken


def start_thread(name: str, target: Callable[[], None], group: set[threading.Thread]) -> None:
    """Start a thread, as a member of `group`, unless that has one already."""
    if group:
        return
    with _state:
        if group:
            return
        thread = threading.Thread(target=target, name=name, daemon=True)
        group.add(thread)
        _threads.add(thread)
        try:
            thread.start()
        except Exception:
            group.discard(thread)
            _threads.discard(thread)
            raise


def _ensure_idle_worker() -> None:
    start_thread("cudamem-completion", _work, _idle)


def _refuse_if_unable() -> None:
    if hostcalls.inside():
        raise CudaError(
            "a host function cannot wait for the GPU or for a callback; use on_done instead",
            800,
            "CUDA_ERROR_NOT_PERMITTED",
        )
    if _closing:
        futures.refuse_at_exit()


def prepare() -> None:
    """Make sure that somebody will see a token that is about to be watched."""
    driver_version()  # raises in a forked child
    _refuse_if_unable()
    _ensure_idle_worker()


def before_waiting() -> None:
    """Refuse a wait for a callback that would never end, or let later jobs overtake the caller."""
    _refuse_if_unable()
    if _turn.lane is not None:
        _ensure_idle_worker()
        _runnable.append(_turn.lane)
        _turn.lane = None
        watcher.poke(interrupt=True)


def submit(key: int, job: Callable[[], None]) -> None:
    """Run `job` after those submitted before with the same key. For handlers."""
    with _state:
        if key not in _lanes:
            _lanes[key] = _Lane(key)
            _runnable.append(_lanes[key])
        _lanes[key].jobs.append(job)


def _look() -> None:
    global _closed
    last = _closing
    if last:
        watcher.poke(interrupt=True)
    found = watcher.wait()
    for token, error in found:
        if (handler := handlers.pop(token, None)) is not None:
            handler(error)
    _closed = last and not found


def _run_next_job() -> None:
    lane = _turn.lane
    assert lane is not None
    with _state:
        if not lane.jobs:
            del _lanes[lane.key]
            _turn.lane = None
            return
    try:
        lane.jobs.popleft()()
    except BaseException as error:  # as from a future's own callbacks
        try:
            futures.report(error)
        except Warning:  # warnings are errors, and this thread has nobody to raise them to
            traceback.print_exception(error)


def _work() -> None:
    me = threading.current_thread()
    relax_thread()
    while True:
        with _lead:
            while not (_runnable or _closed):
                _look()
            if not _runnable:
                break
            _turn.lane = _runnable.popleft()
            _idle.discard(me)
        with contextlib.suppress(RuntimeError):  # other lanes then wait for this one
            _ensure_idle_worker()
        while _turn.lane is not None:
            _run_next_job()
        with _state:
            if len(_idle) >= _MOST_IDLE:
                break
            _idle.add(me)
    _idle.discard(me)
    _threads.discard(me)


@atexit.register
def _close() -> None:
    # The driver is about to be unloaded, so nobody may go on polling it, or keep it waiting.
    global _closing
    if os.getpid() != _process:
        return
    _closing = True
    hostcalls.close()
    watcher.poke(interrupt=True)
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline and (alive := [t for t in _threads.copy() if t.is_alive()]):
        alive[0].join(deadline - time.monotonic())
    futures.report_unretrieved()
