"""Which order a loader reads its source in, and reading ahead of the order of blocks."""

from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudamem.data.base import Source, digest
from cudamem.data.collating import Requesting
from cudamem.data.gathering import Gathering
from cudamem.data.orders import Blocks, Drawn, Order, Shuffled
from cudamem.data.readers import Ordered, Reader
from cudamem.data.storage import Storage

Shuffle: TypeAlias = bool | Literal["blocks"]

# Saved states depend on both.
BLOCK_BYTES = 1 << 20
LANES = 512
_REQUESTING_HELPERS = 4  # they mostly wait for the storage's queue, and gathering needs the rest


def parse_weights(given: ArrayLike, count: int, what: str) -> NDArray[np.float64]:
    """Return one weight for each of `count` things."""
    weights = np.asarray(given)
    if weights.dtype.kind not in "biuf":
        raise TypeError(f"weights must be numbers, not {weights.dtype}")
    if weights.shape != (count,):
        raise ValueError(f"{count} {what} need {count} weights, not an array of {weights.shape}")
    weights = weights.astype(np.float64)
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        at = int(bad.argmax())
        raise ValueError(f"weight {at} is {weights[at]}; weights must be finite and not negative")
    if count and not weights.any():
        raise ValueError("the weights are all zero")
    return weights


class Ordering:
    """A loader's `shuffle` and `weights`, for one source."""

    def __init__(self, source: Source, shuffle: Any, weights: ArrayLike | None) -> None:
        if isinstance(shuffle, str) and shuffle != "blocks":
            raise ValueError(f"shuffle must be True, False or 'blocks', not {shuffle!r}")
        self.shuffle: Shuffle = "blocks" if isinstance(shuffle, str) else bool(shuffle)
        self._rows, self._arrangement = source._rows, source._digest
        self._lanes = max(min(LANES, self._rows), 1)
        self._block = max(BLOCK_BYTES // max(source._row_bytes, 1), 1)
        self._totals = None
        if weights is not None:
            if self.shuffle == "blocks":
                raise ValueError(
                    "weights draw single rows, so they cannot go with shuffle='blocks'"
                )
            checked = parse_weights(weights, self._rows, "rows")
            self._totals = np.cumsum(checked / checked.max(initial=0.0))
            self._totals /= self._totals[-1:].copy()
            self.shuffle = True

    @cached_property
    def digest(self) -> str:
        """What a saved position depends on, besides `shuffle` and the number of rows. Or empty."""
        if self._totals is not None:
            return digest(self._arrangement, self._totals)
        if self.shuffle == "blocks":
            return digest(self._arrangement, self._lanes, self._block)
        return self._arrangement

    def order(self, seed: int, epoch: int) -> Order:
        """Return the order of an epoch."""
        if self._totals is not None:
            return Drawn(self._rows, seed, epoch, self._totals)
        if self.shuffle == "blocks":
            return Blocks(self._rows, seed, epoch, self._lanes, self._block, True)
        return Shuffled(self._rows, seed, epoch) if self.shuffle else Order(self._rows)

    def read_ahead(
        self, storage: Storage, readers: list[Reader], seed: int, epoch: int
    ) -> "ReadAhead | None":
        """Return what must read ahead of an epoch, if anything must."""
        if self.shuffle != "blocks" or not storage.on_disk:
            return None
        order = Blocks(self._rows, seed, epoch, self._lanes, self._block, False)
        requests = tuple(Requesting(Ordered(reader, order), self._block) for reader in readers)
        return ReadAhead(storage, requests, self._rows, self._lanes * self._block)


class ReadAhead:
    """Keeps the window that is being gathered, and the next, on their way into the page cache.

    That cache is the shuffle's buffer. So the ranks of one machine share it, and it gives way
    when memory is short.
    """

    def __init__(
        self, storage: Storage, requests: tuple[Requesting, ...], rows: int, window: int
    ) -> None:
        self._storage, self._requests, self._rows, self._window = storage, requests, rows, window
        self._started: dict[int, Gathering] = {}
        self._covered = 0

    def _start(self, number: int) -> Gathering:
        if number not in self._started:
            first = number * self._window
            count = max(min(self._window, self._rows - first), 0)
            gathering = Gathering(self._storage, self._requests, [(first, count)])
            gathering.start(None, most_helpers=_REQUESTING_HELPERS)
            self._started[number] = gathering
        return self._started[number]

    def cover(self, first: int, count: int) -> None:
        """Wait until these positions have been requested. Gathering would ask a row at a time."""
        if first + count <= self._covered:
            return
        low, high = first // self._window, (first + count - 1) // self._window
        self._started = {number: each for number, each in self._started.items() if number >= low}
        for number in range(low, high + 1):
            self._start(number).wait()
        self._start(high + 1)
        self._covered = (high + 1) * self._window

    def cancel(self) -> None:
        """Ask for no more."""
        for gathering in self._started.values():
            gathering.cancel()
