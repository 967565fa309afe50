"""prefetch: host batches from any iterable, uploaded ahead of the loop that uses them."""

import atexit
import weakref
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias, overload

from cudamem.data.producer import CLOSED, Producer
from cudamem.data.sampling import parse_count
from cudamem.driver.runtime_lock import fork_safe
from cudamem.io.outputs import Output, OutputName
from cudamem.memory.pool import MemPool
from cudamem.runtime.stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Self

    from cudamem.runtime.device import _DeviceLike
    from cudamem.runtime.stream import _StreamLike

_Producers: TypeAlias = "set[weakref.ref[Producer]]"
_producers: _Producers = fork_safe(set())
_STATE_METHODS = "state_dict", "load_state_dict"


class _Stateful(Protocol):
    def __iter__(self) -> Iterator[Any]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _each(producers: _Producers) -> list[Producer]:
    # Unlike a WeakSet, a plain set can be copied while other threads add to it.
    return [producer for ref in producers.copy() if (producer := ref()) is not None]


@atexit.register
def _stop_all() -> None:
    # A thread that the interpreter's end finds inside a library can take the process down.
    for producer in _each(_producers):
        producer.exiting = True
        producer.stop()


class _Loop(Iterator[Any]):
    """Not a generator, which any exception would end for good, Ctrl-C included."""

    def __init__(self, producer: Producer) -> None:
        self.producer = producer

    def __del__(self) -> None:
        if hasattr(self, "producer"):
            self.producer.stop()

    def __next__(self) -> Any:
        for batch in self.producer:  # an interrupt could follow a call
            return batch
        raise StopIteration


class Prefetcher:
    """What `prefetch` returns. Each loop over it is one over its iterable; `next` works too."""

    # One that was never initialised counts as closed.
    _iterable: Any = None
    _own: _Loop | None = None  # for `next`
    _running: _Producers = set()  # noqa: RUF012

    def __init__(self, iterable: Iterable[Any], depth: int, output: Output) -> None:
        self._iterable = iterable
        self._depth, self._output = depth, output
        self._stream = Stream(output.device)  # for all loops: making one can wait for the device
        self._running = set()

    def __len__(self) -> int:
        return len(self._source())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        source = self._source()
        if not isinstance(source, Iterator):
            return self._begin(source)
        if self._own is not None and self._own.producer.exhausted:  # some iterators start again
            self._own = None
        return self  # what was read ahead cannot be read again, so the next loop must get it

    def __next__(self) -> Any:
        source = self._source()
        loop = self._own = self._own or self._begin(source)
        for batch in loop.producer:  # as in `_Loop`
            return batch
        raise StopIteration

    def _source(self) -> Any:
        if self._iterable is None:
            raise ValueError(CLOSED)
        return self._iterable

    def _begin(self, source: Iterable[Any]) -> _Loop:
        # An iterable may have one iterator for all loops, as a DataLoader's persistent workers do.
        # A thread that is still inside it would take a batch of the new loop.
        formers = [(former, former.yielding) for former in _each(self._running)]
        for former, _ in formers:
            former.pause()
        batches = iter(source)
        for former, was_yielding in formers:
            if not was_yielding and former.batches is not batches:
                former.resume()
        producer = Producer(
            batches, self._depth, self._output, self._stream, self._snapshot(source)
        )
        for producers in (self._running, _producers):
            producers.add(weakref.ref(producer, producers.discard))
        self._source()  # it may have been closed meanwhile
        return _Loop(producer)

    def _snapshot(self, source: Any) -> Callable[[], Any]:
        return tuple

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


def _state_of(source: Any) -> tuple[Any, Exception | None]:
    """A failure waits until somebody asks for the state, which the loop itself does not need."""
    try:
        return deepcopy(source.state_dict()), None
    except Exception as error:
        return None, error


class StatefulPrefetcher(Prefetcher):
    """What `prefetch` returns for an iterable that has `state_dict` and `load_state_dict`.

    It is a class apart because trainers save whatever has those methods.
    """

    _latest: Producer | None = None

    def _snapshot(self, source: Any) -> Callable[[], Any]:
        return partial(_state_of, source)

    def _begin(self, source: Iterable[Any]) -> _Loop:
        loop = super()._begin(source)
        self._latest = loop.producer
        return loop

    def state_dict(self) -> Any:
        """Return the iterable's state as of the last batch delivered, not the last one read."""
        latest = self._latest
        if latest is None or (latest.exhausted and self._iterable is not None):
            state, error = _state_of(self._source())
        else:
            state, error = latest.state
        if error is not None:
            raise error
        return deepcopy(state)

    def load_state_dict(self, state: Any) -> None:
        """End any loop, drop what was read ahead, and give the iterable a saved state."""
        source = self._source()
        for producer in _each(self._running):
            producer.why_stopped = "this loop cannot go on: load_state_dict has been called"
            producer.stop()
            producer.pause()
        self._own = None
        source.load_state_dict(state)
        self._latest = None


@overload
def prefetch(
    iterable: _Stateful,
    *,
    depth: SupportsIndex = 2,
    output: OutputName = "cudamem",
    stream: "_StreamLike | None" = None,
    device: "_DeviceLike" = None,
    pool: MemPool | None = None,
) -> StatefulPrefetcher: ...
@overload
def prefetch(
    iterable: Iterable[Any],
    *,
    depth: SupportsIndex = 2,
    output: OutputName = "cudamem",
    stream: "_StreamLike | None" = None,
    device: "_DeviceLike" = None,
    pool: MemPool | None = None,
) -> Prefetcher: ...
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

    Arrays and CPU tensors are uploaded wherever they are in nested containers, which keep their
    types. What cannot be uploaded passes through. `output` and `stream` are as for a Loader.
    If the iterable has `state_dict` and `load_state_dict`, so does the result.
    """
    if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
        raise TypeError(f"prefetch needs an iterable of batches, not {type(iterable).__name__}")
    depth = parse_count(depth, "depth", 1, 1025)
    stateful = all(callable(getattr(iterable, name, None)) for name in _STATE_METHODS)
    return (StatefulPrefetcher if stateful else Prefetcher)(
        iterable, depth, Output(output, stream, device, pool)
    )
