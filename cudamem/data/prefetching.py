"""prefetch: host batches from any iterable, uploaded ahead of the loop that uses them."""

import atexit
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from cudamem.buffers.device import DeviceBuffer
from cudamem.data.formats.arrays import host_view, native_dtype, on_gpu
from cudamem.data.nesting import map_leaves
from cudamem.data.outputs import Output, OutputName, Upload
from cudamem.data.sampling import parse_count
from cudamem.driver.loader import device_count
from cudamem.memory.pool import MemPool
from cudamem.runtime.stream import Stream
from cudamem.runtime.threads import relax_thread

if TYPE_CHECKING:
    from typing_extensions import Self

    from cudamem.runtime.device import _DeviceLike
    from cudamem.runtime.stream import _StreamLike

_CLOSED = "this prefetcher is closed"
_PATIENCE = 1.0  # seconds that leaving a loop waits for the iterable to finish a batch


class _End(NamedTuple):
    error: BaseException | None = None
    batches: Iterator[Any] = iter(())
    """What follows an error."""
    again: tuple[Any, ...] = ()
    """The batch that could not be uploaded, if it has another try."""


class _Producer(threading.Thread):
    """Pulls batches and uploads them, while there are fewer than `depth` waiting."""

    def __init__(
        self,
        batches: Iterator[Any],
        again: tuple[Any, ...],
        depth: int,
        output: Output,
        stream: Stream,
        pool: Any,
    ) -> None:
        super().__init__(name="cudamem-prefetch", daemon=True)
        self._batches = batches
        self._output, self._stream, self._pool = output, stream, pool
        self._stopping = self._exiting = self._yielding = False
        self._again = list(again)
        self._pulling = threading.RLock()
        self._wanted: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use from a finaliser
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(depth):
            self._room.put(None)

    def _upload(self, leaf: Any) -> Any:
        if isinstance(leaf, bytes | bytearray | np.generic):
            return leaf
        array = None if on_gpu(leaf) else host_view(leaf)
        if array is None or array.dtype.hasobject or array.dtype.kind in "SU":
            return leaf
        self._output.check(native_dtype(array.dtype))
        # The blocking form, since the iterable is free to use its memory again.
        return Upload(DeviceBuffer.from_host, array, self._stream, self._pool)

    def _pull(self, batch: list[Any]) -> None:
        while not self._stopping:
            with self._pulling:
                if not self._yielding:
                    with suppress(StopIteration):
                        batch.append(next(self._batches))
                    return
            self._wanted.get()

    def _produce(self, fresh: list[Any]) -> None:
        while True:
            self._room.get()
            if not self._again:
                self._pull(fresh)
            batch = self._again or fresh
            if self._stopping or not batch:
                return
            self._ready.put(map_leaves(self._upload, batch[0], lists=True))
            batch.clear()

    def run(self) -> None:
        relax_thread()
        end = [_End()]  # emptied, or the traceback would keep itself alive through this frame
        fresh: list[Any] = []
        try:
            self._produce(fresh)
        except BaseException as error:
            end[0] = _End(error, self._batches, tuple(fresh))
        self._batches, self._again = iter(()), []
        del self._stream
        if self._stopping:
            self._discard()
            end[0] = _End()
        self._ready.put(end.pop())

    def get(self) -> Any:
        """Return the next batch, or an _End."""
        device_count()  # in a forked child, which lacks the thread, this says so
        if self.ident is None and not self._stopping:
            self.start()
        if self._yielding:
            self._yielding = False
            self._wanted.put(None)
        batch = self._ready.get()
        if self._exiting:
            raise SystemExit  # which ends a daemon thread's loop in silence
        if self._stopping:
            self._ready.put(_End())  # for any other thread that waits
            raise ValueError(_CLOSED)
        self._room.put(None)
        return batch

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the thread out of the iterable, unless that keeps it for too long."""
        taken = self.is_alive() and self._pulling.acquire(timeout=_PATIENCE)
        try:
            yield
        finally:
            if taken:
                self._pulling.release()

    def yield_to(self, batches: Iterator[Any]) -> None:
        """If this is its iterator too, read no further ahead until its own loop goes on."""
        self._yielding = self._yielding or batches is self._batches

    def stop(self) -> None:
        """End the thread, unless the iterable keeps it for longer: then it ends when it can."""
        if not self._stopping:
            self._stopping = True
            self._room.put(None)
            self._wanted.put(None)
            self.await_stop(_PATIENCE)
        self._discard()
        self._ready.put(_End())

    def await_stop(self, timeout: float | None = None) -> None:
        """Wait for the thread's end, if it has been told to stop."""
        if self._stopping and self.is_alive() and self is not threading.current_thread():
            self.join(timeout)

    def _discard(self) -> None:
        try:
            while True:
                self._ready.get_nowait()
        except queue.Empty:
            pass


_Producers: TypeAlias = "set[weakref.ref[_Producer]]"
_producers: _Producers = set()


def _each(producers: _Producers) -> list[_Producer]:
    # Unlike a WeakSet, a plain set can be copied while other threads add to it.
    return [producer for ref in producers.copy() if (producer := ref()) is not None]


@atexit.register
def _stop_all() -> None:
    # A thread that the interpreter's end finds inside a library can take the process down.
    for producer in _each(_producers):
        producer._exiting = True
        producer.stop()


class Prefetcher:
    """What `prefetch` returns. Each loop over it is one over its iterable; `next` works too."""

    # One that was never initialised counts as closed.
    _iterable: Any = None
    _own: _Producer | None = None  # for `next`
    _ended = False
    _running: _Producers = set()  # noqa: RUF012

    def __init__(self, iterable: Iterable[Any], depth: int, output: Output, pool: Any) -> None:
        self._iterable = iterable
        self._depth, self._output, self._pool = depth, output, pool
        self._stream = Stream(output.device)  # for all loops: making one can wait for the device
        self._running = set()

    def __del__(self) -> None:
        if self._own is not None:
            self._own.stop()

    def __len__(self) -> int:
        return len(self._source())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        source = self._source()
        if not isinstance(source, Iterator):
            return _consume(self._begin(source), self._output)
        if self._ended:  # some iterators can start again
            self._own, self._ended = None, False
        return self  # what was read ahead cannot be read again, so the next loop must get it

    def __next__(self) -> Any:
        # Not through a generator, which any exception would end for good, Ctrl-C included.
        source = self._source()
        producer = self._own = self._own or self._begin(source)
        got = [producer.get()]
        if not isinstance(got[0], _End):
            return _deliver(got.pop(), self._output)
        producer.stop()
        self._own = self._new_producer(got[0].batches, got[0].again)
        self._ended = got[0].error is None
        raise got.pop().error or StopIteration

    def _source(self) -> Any:
        if self._iterable is None:
            raise ValueError(_CLOSED)
        return self._iterable

    def _begin(self, source: Iterable[Any]) -> _Producer:
        # An iterable may have one iterator for all loops, as a DataLoader's persistent workers do.
        # A thread that is still inside it would take a batch of the new loop.
        formers = _each(self._running)
        for former in formers:
            former.await_stop()
        with ExitStack() as paused:
            for former in formers:
                paused.enter_context(former.paused())
            batches = iter(source)
            for former in formers:
                former.yield_to(batches)
        return self._new_producer(batches, ())

    def _new_producer(self, batches: Iterator[Any], again: tuple[Any, ...]) -> _Producer:
        producer = _Producer(batches, again, self._depth, self._output, self._stream, self._pool)
        for producers in (self._running, _producers):
            producers.add(weakref.ref(producer, producers.discard))
        self._source()  # it may have been closed meanwhile
        return producer

    def close(self) -> None:
        """Stop every loop, and drop what was read ahead. Delivered batches stay valid."""
        self._iterable = None
        for producer in _each(self._running):
            producer.stop()
        self._own = None

    def __enter__(self) -> "Self":
        self._source()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a prefetcher cannot be pickled: it belongs to this process")

    def __repr__(self) -> str:
        source = "closed" if self._iterable is None else f"over {type(self._iterable).__name__}"
        return f"<Prefetcher {source}>"


def _deliver(batch: Any, output: Output) -> Any:
    def deliver(leaf: Any) -> Any:
        if not isinstance(leaf, Upload):
            return leaf
        if leaf.lost:
            raise RuntimeError(
                "this batch was read ahead, then lost by its pool's sleep(keep=False)"
            )
        return output.deliver(leaf.buf)

    return map_leaves(deliver, batch, lists=True)


def _consume(producer: _Producer, output: Output) -> Iterator[Any]:
    try:
        while not isinstance((got := [producer.get()])[0], _End):
            yield _deliver(got.pop(), output)
        if got[0].error is not None:
            raise got.pop().error
    finally:
        producer.stop()


def prefetch(
    iterable: Iterable[Any],
    *,
    depth: SupportsIndex = 2,
    output: OutputName = "cudamem",
    stream: "_StreamLike | None" = None,
    device: "_DeviceLike" = None,
    pool: MemPool | None = None,
) -> Prefetcher:
    """Iterate over host batches on a thread, `depth` ahead, and give them as GPU batches.

    Arrays and CPU tensors are uploaded wherever they are in nested tuples, lists and dicts; text,
    numbers and the rest pass through. `output` and `stream` are as for a Loader.
    """
    if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
        raise TypeError(f"prefetch needs an iterable of batches, not {type(iterable).__name__}")
    depth = parse_count(depth, "depth", 1, 1025)
    return Prefetcher(iterable, depth, Output(output, stream, device, pool), pool)
