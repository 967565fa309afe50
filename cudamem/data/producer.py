"""The thread behind one loop of `prefetch`, and the hand-over of what it has uploaded.

Python raises KeyboardInterrupt only as a function begins, after a call into C, and at the end of
a loop. So the consumer takes no lock, and each of its steps is either repeatable or undone. Python
3.10 also raises it after any other call, so a batch is passed on by `for`, and never by `next`.
"""

import os
import queue
import threading
import time
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.interop.tensors import is_dense, is_tensor, resolved
from cudamem.data.nesting import take_apart
from cudamem.driver.loader import device_count
from cudamem.io.arrays import host_view, native_dtype, on_gpu
from cudamem.io.outputs import Output, Upload
from cudamem.memory.pool_scope import PoolScope, current_scope
from cudamem.runtime.stream import Stream
from cudamem.runtime.sync.release_queue import outlast_captures
from cudamem.runtime.threads import relax_thread

CLOSED = "this prefetcher is closed"
_PATIENCE = 1.0  # seconds that leaving a loop waits for the iterable to finish a batch


def _host_array(leaf: Any) -> Any:
    """Return the NumPy array to upload for `leaf`, or None if it is to pass through."""
    if isinstance(leaf, bytes | bytearray | np.generic):
        return None
    if on_gpu(leaf) or (is_tensor(leaf) and not (leaf.is_cpu and is_dense(leaf))):
        return None
    try:
        array = host_view(resolved(leaf))
    except (TypeError, BufferError):  # a mask, or a dtype that only its library has
        return None
    return None if array is None or array.dtype.hasobject or array.dtype.kind in "SU" else array


def _upload(leaf: Any, output: Output, stream: Stream, scope: PoolScope | None) -> Any:
    array = _host_array(leaf)
    if array is None or not output.has_dtype(native_dtype(array.dtype)):
        return leaf
    # The blocking form, since the iterable is free to use its memory again.
    return output.upload(DeviceBuffer.from_host, [array], stream, scope)[0]


class _Bell:
    """Wakes a thread that then checks what it waits for. Safe to ring from a finaliser."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.wait = self._rings.get

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)


class _Pulled(NamedTuple):
    batch: Any
    state: Any
    """The iterable's, just after it gave the batch."""


class _Entry:
    """An uploaded batch, or the error that came in its place."""

    def __init__(self, error: BaseException | None = None) -> None:
        self.error, self.failed = error, False

    def fill(
        self, pulled: _Pulled, output: Output, stream: Stream, scope: PoolScope | None
    ) -> None:
        self.state = pulled.state
        leaves, self._build = take_apart(pulled.batch)
        self._leaves = [_upload(leaf, output, stream, scope) for leaf in leaves]

    def deliver(self, output: Output) -> Any:
        if any(isinstance(leaf, Upload) and leaf.lost for leaf in self._leaves):
            self.failed = True
            raise RuntimeError(
                "this batch was read ahead, then lost by its pool's sleep(keep=False)"
            )
        leaves = [output.deliver(x) if isinstance(x, Upload) else x for x in self._leaves]
        return self._build(iter(leaves))

    def note_failure(self, error: BaseException) -> bool:
        """Return whether to give up: at its own error or a second failure, never an interrupt."""
        ended = error is self.error or (self.failed and isinstance(error, Exception))
        self.failed |= isinstance(error, Exception)
        return ended


class Producer(Iterator[Any]):
    """Pulls batches and uploads them, while there are fewer than `depth` waiting.

    Its thread ends at an error, and another starts if the loop goes on. A batch that fails, in its
    upload or its delivery, gets one more try. `snapshot` gives the iterable's state.
    """

    def __init__(
        self,
        batches: Iterator[Any],
        depth: int,
        output: Output,
        stream: Stream,
        snapshot: Callable[[], Any],
    ) -> None:
        self.batches, self._snapshot = batches, snapshot
        self.state = snapshot()
        """The snapshot after the last batch that was delivered."""
        self.exhausted = False
        """Whether the consumer has been told of the end."""
        self.yielding = False
        """Whether it reads no further ahead until its own loop goes on."""
        self.exiting = False
        self.why_stopped = CLOSED
        self._depth, self._output, self._stream = depth, output, stream
        self._ordinal = output.device.ordinal
        self._scope: PoolScope | None = None  # the consumer's `use_pool`, at its latest batch
        self._stopping = self._ended = self._pulling = False
        self._again: list[_Pulled] = []
        self._ready: deque[_Entry] = deque()
        self._by_thread = threading.local()
        self._room, self._news = _Bell(), _Bell()
        self._claiming = threading.Lock()
        self._thread: threading.Thread | None = None
        self._working = False
        self._round = 0
        self._process = os.getpid()

    def _pull(self, fresh: list[_Pulled]) -> None:
        self._pulling = True  # first, since `pause` sets `yielding` and then looks here
        try:
            if not self.yielding and not self._stopping:
                fresh.append(_Pulled(next(self.batches), self._snapshot()))
        except StopIteration:
            self._ended = True
        finally:
            self._pulling = False

    def _produce(self, fresh: list[_Pulled]) -> None:
        while not self._stopping and not self._ended:
            if len(self._ready) < self._depth and not self._again:
                self._pull(fresh)
            if batch := self._again or fresh:
                entry = _Entry()
                entry.fill(batch[0], self._output, self._stream, self._scope)
                self._ready.append(entry)
                outlast_captures(batch.pop())
                del entry
                self._news.ring()
            elif not self._ended and not self._stopping:
                if self.yielding:
                    self._news.ring()  # its loop may be waiting already
                self._room.wait()

    def _run(self, turn: int) -> None:
        with self._claiming:  # a start that was interrupted may or may not have made a thread
            if self._working or turn != self._round:
                return
            self._working, self._thread = True, threading.current_thread()
        relax_thread()
        fresh: list[_Pulled] = []
        try:
            self._produce(fresh)
        except BaseException as error:
            self._again = fresh
            self._ready.append(_Entry(error))
        if self._stopping or self._ended:
            self.batches, self._again, self._snapshot = iter(()), [], tuple
        if self._stopping:
            self._ready.clear()
        with self._claiming:
            self._round += 1
            self._working = False
        self._news.ring()

    def _start(self, turn: int) -> None:
        """On a bare thread, since an interrupt inside `Thread.start` corrupts its locks."""
        try:
            threading.Thread(None, self._run, "cudamem-prefetch", (turn,), daemon=True).start()
        except RuntimeError as error:
            self._ready.append(_Entry(error))
            self._news.ring()

    def _await_entry(self) -> None:
        while True:
            turn, ended = self._round, self._ended  # before the look at what is ready
            if self.exiting:
                raise SystemExit  # which ends a daemon thread's loop in silence
            if self._stopping or (ended and not self._ready):
                self._news.ring()  # for any other thread that waits
                if self._stopping and not self.exhausted:
                    raise ValueError(self.why_stopped)
                self.exhausted = True
                raise StopIteration
            if self.yielding:
                self.resume()
            if self._ready:
                return
            self._room.ring()
            if not self._working:
                start_new_thread(self._start, (turn,))
            self._news.wait()

    def __next__(self) -> Any:
        """Return the next batch. Whatever interrupts this, the batch is still next."""
        device_count()  # in a forked child, which lacks the thread, this says so
        # The entry is kept beyond this call, since Python 3.10 can interrupt the handler below too.
        taken: list[_Entry] = vars(self._by_thread).setdefault("taken", [])
        self._scope = current_scope(self._ordinal)
        try:
            while not taken:
                self._await_entry()
                # Another thread may get there first. After a plain call of popleft, an interrupt
                # would find the entry nowhere.
                with suppress(IndexError):
                    taken.extend(map(deque.popleft, [self._ready]))
            self._room.ring()
            if self._ready:
                self._news.ring()  # for any other thread that waits
            if taken[0].error is not None:
                raise taken[0].error
            batch = taken[0].deliver(self._output)
            self.state = taken[0].state  # no call follows, so nothing can interrupt
            del taken[0]
            return batch
        except BaseException as error:
            if taken and taken[0].note_failure(error):
                taken.clear()
            elif taken:
                self._ready.extendleft(map(list.pop, [taken]))
            raise

    def pause(self) -> None:
        """Get the thread out of the iterable, unless its loop goes on and that takes too long."""
        self.yielding = True
        deadline = time.monotonic() + _PATIENCE
        while self._pulling and self._thread is not threading.current_thread():
            if not self._stopping and time.monotonic() > deadline:
                return
            time.sleep(0.001)

    def resume(self) -> None:
        """Undo `pause`."""
        self.yielding = False
        self._room.ring()

    def stop(self) -> None:
        """End the thread, unless the iterable keeps it for longer: then it ends when it can."""
        if self._process != os.getpid():  # a forked child lacks the thread, and may lack its locks
            return
        stopped, self._stopping = self._stopping, True
        self._room.ring()
        self._news.ring()
        thread = self._thread
        if not stopped and thread is not None and thread is not threading.current_thread():
            thread.join(_PATIENCE)
        self._ready.clear()
