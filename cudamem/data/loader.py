"""Loader: batches of rows, from their storage to the consumer's stream."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.files import require_whole_map
from cudamem.data.columns import Column, Source
from cudamem.data.formats.arrays import await_downloads
from cudamem.data.nesting import map_leaves
from cudamem.data.outputs import Output, OutputName
from cudamem.data.pipeline import Pipeline
from cudamem.data.sampling import Schedule, find_rank, parse_count
from cudamem.data.sources import Rows
from cudamem.memory.pool import MemPool

if TYPE_CHECKING:
    from typing_extensions import Self

    from cudamem.runtime.device import _DeviceLike
    from cudamem.runtime.stream import _StreamLike

STATE_VERSION = 1
# Spread evenly, but in step with no row's length.
_SAMPLED_AT = np.arange(1024) * (5**0.5 - 1) / 2 % 1

_loaders: "weakref.WeakSet[Loader]" = weakref.WeakSet()


def _unlock_all() -> None:
    # The thread that held a lock at the fork does not exist in the child.
    for loader in _loaders:
        loader._lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_all)


def _flatten(source: Any) -> tuple[list[Column], Any]:
    """Return the columns, and the form of a batch with a column's number at each leaf."""
    columns: list[Column] = []
    lengths: list[int] = []

    def add(leaf: Any) -> int | tuple[int, ...]:
        if isinstance(leaf, Source):
            leaf._confirm()
        found = leaf if isinstance(leaf, Source) else Rows(leaf)
        numbers = tuple(range(len(columns), len(columns) + len(found._columns)))
        columns.extend(found._columns)
        lengths.append(len(found))
        return numbers if len(numbers) > 1 else numbers[0]

    form = map_leaves(add, source, lists=False)
    if not columns:
        raise ValueError("a loader needs at least one source")
    if len(set(lengths)) > 1:
        raise ValueError(f"the sources must be equally long, but have {lengths} rows")
    return columns, form


def _sample(arrays: list[NDArray[Any]]) -> list[int]:
    """Return checksums that change when an array is refilled, in a time that no size affects."""
    parts = (
        each if each.size <= len(_SAMPLED_AT) else each.flat[(_SAMPLED_AT * each.size).astype(int)]
        for each in arrays
    )
    return [hash(part.tobytes()) for part in parts]


class Loader:
    """Batches on the GPU, read ahead by native threads. Each `for` loop is one epoch.

    `source` is Rows, Tokens, a path or an array, or a tuple or dict of equally long ones; a batch
    has the same form. It is yours for as long as you keep it, and is ready on `stream`: by default
    the current stream of the `output` library, else the default stream.

    `batch_size` is for one rank. With `even`, all ranks take the same steps, and fewer than
    `world_size` rows may be repeated to fill the last; without, each row comes exactly once.
    `prefetch` is the number of batches to read ahead.
    """

    # One that was never initialised counts as closed.
    _pipeline: Pipeline | None = None
    _lock = threading.RLock()
    _epoch = 0

    def __init__(
        self,
        source: Any,
        batch_size: SupportsIndex,
        *,
        shuffle: bool = False,
        seed: SupportsIndex = 0,
        drop_last: bool = False,
        rank: SupportsIndex | None = None,
        world_size: SupportsIndex | None = None,
        even: bool = True,
        prefetch: SupportsIndex | None = None,
        output: OutputName = "cudamem",
        stream: "_StreamLike | None" = None,
        device: "_DeviceLike" = None,
        pool: MemPool | None = None,
    ) -> None:
        if "_pipeline" in vars(self):
            raise TypeError("this Loader is already initialised")
        batch_size = parse_count(batch_size, "batch_size", 1)
        depth = None if prefetch is None else parse_count(prefetch, "prefetch", 0, 1025)
        self._seed = parse_count(seed, "seed", 0, 2**64)
        self._shuffle = bool(shuffle)
        columns, self._form = _flatten(source)
        rows = sum(shard.rows for shard in columns[0].shards)
        place = find_rank(rank, world_size)
        self._schedule = Schedule(rows, batch_size, *place, bool(even), bool(drop_last))
        self._output = Output(output, stream, device, pool)
        for column in columns:
            self._output.check(column.dtype)
            for shard in column.shards:
                if shard.path is not None and shard.array is not None:
                    require_whole_map(shard.path, shard.array)
        shards = [shard for column in columns for shard in column.shards]
        self._arrays = [shard.array for shard in shards if shard.array is not None]
        self._refillable = [
            shard.array
            for shard in shards
            if shard.array is not None and shard.path is None and shard.array.flags.writeable
        ]
        self._sampled: list[int] = []
        self._epoch = self._position = 0
        self._under_way = False  # a loop has delivered from this epoch
        self._loop = 0  # the number of the only one that may go on
        self._lock = threading.RLock()  # a signal handler may call in, in the middle of a step
        self._taking = False
        self._pipeline = Pipeline(
            columns, self._schedule, self._shuffle, depth, self._output.device, pool
        )
        _loaders.add(self)

    # __init__ assigns over this.
    @cached_property
    def _schedule(self) -> Schedule:
        raise ValueError("this Loader was never initialised")

    @property
    def epoch(self) -> int:
        """The epoch that is under way or was left early, else the one that comes next."""
        return self._epoch

    @property
    def rank(self) -> int:
        """This process's place among those that share the rows."""
        return self._schedule.rank

    @property
    def world_size(self) -> int:
        """The number of processes that share the rows."""
        return self._schedule.world_size

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in a whole epoch."""
        return self._schedule.steps()

    def __iter__(self) -> Iterator[Any]:
        """Start an epoch, or resume one after `load_state_dict`. An earlier loop cannot go on."""
        with self._lock:
            pipeline = self._open_pipeline()
            for array in self._arrays:
                await_downloads(array)
            before, self._sampled = self._sampled, _sample(self._refillable)
            if before != self._sampled and not self._taking:
                pipeline.drain()  # the last loop read on into this one's epoch
            if self._under_way:
                self._go_to(self._epoch + 1, 0)
            self._loop += 1
            return self._run(self._loop)

    def _run(self, loop: int) -> Iterator[Any]:
        try:
            while batches := self._advance(loop):
                yield batches.pop()  # so that the user's reference is the only one
        except GeneratorExit:
            # The collector can end a loop at any moment, so this must not wait for the lock.
            if self._lock.acquire(blocking=False):
                try:
                    if loop == self._loop and self._pipeline is not None:
                        self._pipeline.drain()
                finally:
                    self._lock.release()
            raise

    def _advance(self, loop: int) -> list[Any]:
        with self._lock:
            self._require_current(loop)
            step = self._schedule.step(self._epoch, self._position)
            if step is None:
                self._go_to(self._epoch + 1, 0)
                return []
            try:
                self._taking = True
                buffers = self._open_pipeline().take(step, self._seed if self._shuffle else None)
            finally:
                self._taking = False
            arrays = [self._output.deliver(buf) for buf in buffers]
            batch = map_leaves(arrays.__getitem__, self._form, lists=False)
            self._require_current(loop)
            self._position, self._under_way = step.following, True
            return [batch]

    def _require_current(self, loop: int) -> None:
        self._open_pipeline()
        if loop != self._loop:
            raise RuntimeError(
                "this loop cannot go on: the loader has begun another, or been moved by "
                "set_epoch or load_state_dict"
            )

    def _open_pipeline(self) -> Pipeline:
        if self._pipeline is None:
            raise ValueError("this Loader is closed")
        return self._pipeline

    def _go_to(self, epoch: int, position: int) -> None:
        self._epoch, self._position, self._under_way = epoch, position, False
        self._loop += 1

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Make the next loop this epoch. A position in it from `load_state_dict` is kept."""
        epoch = parse_count(epoch, "epoch", 0)
        with self._lock:
            self._open_pipeline()
            if epoch != self._epoch or self._under_way:
                self._go_to(epoch, 0)

    def state_dict(self) -> dict[str, int]:
        """Return the position after the batches delivered so far, as a few values for JSON.

        It counts the rows of all ranks, so that one rank's state serves any world size.
        """
        with self._lock:
            return {
                "version": STATE_VERSION,
                "rows": self._schedule.rows,
                "shuffle": self._shuffle,
                "seed": self._seed,
                "epoch": self._epoch,
                "position": self._position,
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved position, with the seed that was saved."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a loader's state is a dict, not {type(state).__name__}")
        if "version" in state and state["version"] != STATE_VERSION:
            raise ValueError(f"this state has format {state['version']!r}; try a newer cudamem")
        own = self.state_dict()
        if missing := [key for key in own if key not in state]:
            raise ValueError(f"this is not a loader's state: it lacks {', '.join(missing)}")
        for key in ("rows", "shuffle"):
            if state[key] != own[key]:
                raise ValueError(
                    f"the state was saved with {key}={state[key]!r}, but this loader has {own[key]}"
                )
        seed = parse_count(state["seed"], "the state's seed", 0, 2**64)
        epoch = parse_count(state["epoch"], "the state's epoch", 0)
        position = parse_count(state["position"], "the state's position", 0, own["rows"] + 1)
        with self._lock:
            self._open_pipeline()
            self._seed = seed
            self._go_to(epoch, position)

    def close(self) -> None:
        """Stop reading, and let go of the files and the memory. Delivered batches stay valid."""
        pipeline, self._pipeline = self._pipeline, None  # first, so that a busy loop gives way
        if pipeline is not None:
            with self._lock:
                self._arrays = self._refillable = []
                if not self._taking:  # else we interrupted a step, which drops it at its end
                    pipeline.close()

    def __enter__(self) -> "Self":
        self._open_pipeline()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Loader cannot be pickled; save its state_dict() instead")

    def __repr__(self) -> str:
        if self._pipeline is None:
            return "<Loader closed>"
        plan = self._schedule
        return (
            f"<Loader of {plan.rows} rows in {len(self)} batches, rank {plan.rank} of "
            f"{plan.world_size}, at row {self._position} of epoch {self._epoch}>"
        )
