"""Loader: batches of rows, from their storage to the consumer's stream."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

from numpy.typing import ArrayLike

from cudamem.data.fields import as_source
from cudamem.data.ordering import Ordering, Shuffle
from cudamem.data.pipeline import Pipeline
from cudamem.data.reading import Reading
from cudamem.data.sampling import Schedule, find_place, parse_count, parse_place
from cudamem.driver.runtime_lock import fork_safe
from cudamem.io.outputs import Output, OutputName
from cudamem.memory.pool import MemPool

if TYPE_CHECKING:
    from typing_extensions import Self

    from cudamem.runtime.device import _DeviceLike
    from cudamem.runtime.stream import _StreamLike

STATE_VERSIONS = 1, 2  # the second adds `order`, and is written only where that is needed

_loaders: "weakref.WeakSet[Loader]" = fork_safe(weakref.WeakSet())


def _unlock_all() -> None:
    # The thread that held a lock at the fork does not exist in the child.
    for loader in _loaders:
        loader._lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_all)


@dataclass(frozen=True)
class _Sampler:
    set_epoch: Callable[[SupportsIndex], None]


class Loader:
    """Batches on the GPU, read ahead by native threads. Each `for` loop is one epoch.

    `source` is any source, a path or an array, or a tuple or dict of equally long ones; a batch
    has the same form. It is yours for as long as you keep it, and is ready on `stream`: by default
    the current stream of the `output` library, else the default stream.

    `shuffle="blocks"` is for data that does not fit in RAM: it reads long runs, and mixes many at
    a time. `weights`, one for each row, draws each epoch's rows at random, with replacement.

    `batch_size` is for one rank. With `even`, all ranks take the same steps, and fewer than
    `world_size` rows may be repeated to fill the last; without, each row comes exactly once.
    `prefetch` is the number of batches to read ahead.
    """

    # One that was never initialised counts as closed.
    _pipeline: Pipeline | None = None
    _lock = threading.RLock()
    _epoch = 0
    _settled: Schedule | None = None  # at the first loop, since a process group may come later

    def __init__(
        self,
        source: Any,
        batch_size: SupportsIndex,
        *,
        shuffle: Shuffle = False,
        weights: ArrayLike | None = None,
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
        self._place = parse_place(rank, world_size)
        source = as_source(source)
        ordering = Ordering(source, shuffle, weights)
        self._shuffle, self._order = ordering.shuffle, ordering.digest
        reading = Reading(source, ordering, batch_size)
        output_to = Output(output, stream, device, pool)
        for form in source._forms:
            output_to.check(form.dtype)
        self._alone = Schedule(source._rows, batch_size, 0, 1, bool(even), bool(drop_last))
        self._epoch = self._position = 0
        self._under_way = False  # a loop has delivered from this epoch
        self._loop = 0  # the number of the only one that may go on
        self._lock = threading.RLock()  # a signal handler may call in, in the middle of a step
        self._taking = False
        self._pipeline = Pipeline(reading, depth, output_to)
        _loaders.add(self)

    # __init__ assigns over this.
    @cached_property
    def _alone(self) -> Schedule:
        raise ValueError("this Loader was never initialised")

    @property
    def _schedule(self) -> Schedule:
        if self._settled is not None:
            return self._settled
        alone = self._alone
        rank, world_size = find_place(*self._place)
        return replace(alone, rank=rank, world_size=world_size)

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
            self._settled = self._schedule
            if not self._taking:
                pipeline.drain()  # the sources may have changed since an earlier loop read ahead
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
            try:
                self._taking = True
                pipeline, schedule = self._pipeline_of(loop), self._schedule
                step = schedule.step(self._epoch, self._position)
                batches = [pipeline.take(schedule, step, self._seed)] if step else []
                self._pipeline_of(loop)  # a signal handler may have closed or moved the loader
                if step:
                    self._position, self._under_way = step.following, True
                else:
                    self._go_to(self._epoch + 1, 0)
                return batches
            finally:
                self._taking = False

    def _pipeline_of(self, loop: int) -> Pipeline:
        if (pipeline := self._pipeline) is not None and loop == self._loop:
            return pipeline
        self._open_pipeline()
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
            if self._under_way or (self._taking and epoch != self._epoch):
                self._go_to(epoch, 0)
            elif epoch != self._epoch:  # Lightning makes its first loop, and only then calls this
                self._epoch, self._position = epoch, 0

    @property
    def sampler(self) -> "_Sampler":
        """What has `set_epoch`, for trainers that look for it where a PyTorch DataLoader has it."""
        return _Sampler(self.set_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches delivered so far, as a few values for JSON.

        It counts the rows of all ranks, so that one rank's state serves any world size.
        """
        with self._lock:
            rows = self._alone.rows
            return {
                "version": STATE_VERSIONS[bool(self._order)],
                "rows": rows,
                "shuffle": self._shuffle,
                "seed": self._seed,
                "epoch": self._epoch,
                "position": self._position,
                **({"order": self._order} if self._order else {}),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved position, with the seed that was saved."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a loader's state is a dict, not {type(state).__name__}")
        if "version" in state and state["version"] not in STATE_VERSIONS:
            raise ValueError(f"this state has format {state['version']!r}; try a newer cudamem")
        own = self.state_dict()
        if missing := [key for key in own if key not in state and key != "order"]:
            raise ValueError(f"this is not a loader's state: it lacks {', '.join(missing)}")
        for key in ("rows", "shuffle"):
            if state[key] != own[key]:
                raise ValueError(
                    f"the state was saved with {key}={state[key]!r}, but this loader has "
                    f"{own[key]!r}"
                )
        if state.get("order", "") != self._order:
            raise ValueError(
                "the state was saved with another subset, mix, packing or weights, so its position "
                "would mean other rows here; if you chose those at random, use the same seed"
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
        try:
            plan = self._schedule
        except ValueError:
            return f"<Loader of {self._alone.rows} rows, rank not yet known>"
        return (
            f"<Loader of {plan.rows} rows in {len(self)} batches, rank {plan.rank} of "
            f"{plan.world_size}, at row {self._position} of epoch {self._epoch}>"
        )
