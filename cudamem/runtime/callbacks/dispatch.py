"""The threads that act on finished work.

Workers take turns to lead. The leader waits in `poller.wait`, hands the lead to another worker
when it has something to run, and runs it itself. Jobs of one queue run in order, one at a time,
except that a job that waits for another steps out of its queue. A worker never starts a job
without leaving another free, so a job that blocks delays only its own queue.
"""

import contextlib
import itertools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from cudamem.driver.errors import CudaError
from cudamem.driver.loader import driver_version
from cudamem.runtime.callbacks import futures, host_functions, poller
from cudamem.runtime.sync.release_queue import outlast_captures
from cudamem.runtime.threads import relax_thread

_MOST_IDLE = 4
_STOP_SECONDS = 2.0  # for the idle threads to leave the driver

tokens = itertools.count(1)
# What the leader does when a token is reported, with the error if any. It must not block.
handlers: dict[int, Callable[[CudaError | None], None]] = {}
due: set[int] = set()  # the tokens of the callbacks that could begin or have, until they end
running: dict[int, int] = {}  # the token of the callback that a thread is in, by its ident
looks = 0  # how many looks for finished work have ended
exiting = False  # the main thread has ended
closing = False  # only callbacks may still ask for callbacks


@dataclass
class _JobQueue:
    key: int
    jobs: deque[tuple[int, Callable[[], None]]] = field(default_factory=deque)


class _Turn(threading.local):
    queue: _JobQueue | None = None


_lead = threading.Lock()
# Guards the rest. Reentrant, because a finaliser may ask for a callback at any moment.
_state = threading.RLock()
_queues: dict[int, _JobQueue] = {}  # those that are runnable or being run
_runnable: deque[_JobQueue] = deque()
_threads: set[threading.Thread] = set()
_idle: set[threading.Thread] = set()
_turn = _Turn()
_stopped = False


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
    try:
        start_thread("cudamem-completion", _work, _idle)
    except RuntimeError:
        # Python 3.12 starts no threads at exit. A callback then makes do with those there are.
        if not (exiting and threading.get_ident() in running):
            raise


def _refuse_if_unable() -> None:
    if host_functions.inside():
        raise CudaError(
            "a host function cannot wait for the GPU or for a callback; use on_done instead",
            800,
            "CUDA_ERROR_NOT_PERMITTED",
        )
    if _stopped or (closing and threading.get_ident() not in running):
        futures.refuse_at_exit()


def prepare() -> None:
    """Make sure that somebody will see a token that is about to be watched."""
    driver_version()  # raises in a forked child
    _refuse_if_unable()
    _ensure_idle_worker()


def before_waiting() -> None:
    """Refuse a wait for a callback that would never end, or let later jobs overtake the caller."""
    _refuse_if_unable()
    if _turn.queue is not None:
        _ensure_idle_worker()
        _runnable.append(_turn.queue)
        _turn.queue = None
        poller.poke(interrupt=True)


def submit(key: int, token: int, job: Callable[[], None]) -> None:
    """Run `job` after those submitted before with the same key. For handlers."""
    due.add(token)
    with _state:
        if key not in _queues:
            _queues[key] = _JobQueue(key)
            _runnable.append(_queues[key])
        _queues[key].jobs.append((token, job))


def _look() -> None:
    global looks
    for token, error in poller.wait():
        if (handler := handlers.pop(token, None)) is not None:
            handler(error)
    looks += 1


def look_now() -> None:
    """Have the leader end its look for finished work, or take one if every worker is busy."""
    leading = _lead.acquire(blocking=False)
    try:
        poller.poke(interrupt=True)
        if leading:
            _look()
    finally:
        if leading:
            _lead.release()


def _run_next_job() -> None:
    queue = _turn.queue
    assert queue is not None
    with _state:
        if not queue.jobs:
            del _queues[queue.key]
            _turn.queue = None
            return
    token, job = queue.jobs.popleft()
    running[threading.get_ident()] = token
    try:
        job()
    except BaseException as error:  # as from a future's own callbacks
        try:
            futures.report(error)
        except Warning:  # warnings are errors, and this thread has nobody to raise them to
            traceback.print_exception(error)
    finally:
        outlast_captures(job)  # a cancelled one still has its function
        del job, running[threading.get_ident()]
        due.discard(token)


def _work() -> None:
    me = threading.current_thread()
    relax_thread()
    while True:
        with _lead:
            while not (_runnable or _stopped):
                _look()
            if _stopped:
                break
            _turn.queue = _runnable.popleft()
            _idle.discard(me)
        with contextlib.suppress(RuntimeError):  # other queues then wait for this one
            _ensure_idle_worker()
        while _turn.queue is not None:
            _run_next_job()
        with _state:
            if len(_idle) >= _MOST_IDLE:
                break
            _idle.add(me)
    _idle.discard(me)
    _threads.discard(me)


def stop() -> None:
    """End the threads that are in no callback, and let every stream pass its host functions."""
    # The driver is about to be unloaded, so nobody may go on polling it, or keep it waiting.
    global _stopped
    _stopped = True
    host_functions.close()
    poller.poke(interrupt=True)
    deadline = time.monotonic() + _STOP_SECONDS
    for thread in _threads.copy():
        if thread.is_alive() and thread.ident not in running:
            thread.join(deadline - time.monotonic())
