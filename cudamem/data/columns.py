"""What a source tells the loader: where each row of each of its outputs is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.data.parts import Part
from cudamem.io.formats.files import Identity


@dataclass(frozen=True, eq=False)
class Shard:
    """Consecutive rows that are stored together: in `array` if there is one, else in a file."""

    rows: int
    dtype: np.dtype[Any]
    """As stored, in any byte order."""
    array: NDArray[Any] | None = None
    """Its first axis is the rows, and it may have any strides."""
    path: str | None = None
    """Absolute. Beside an `array`, it is the file that the array maps."""
    offset: int = 0
    """Bytes in the file before the first row."""
    stride: int = 0
    """Bytes in the file from one row to the next. A row itself is contiguous."""
    identity: Identity | None = None
    """The file's, when its header was read."""
    movable: bool = False
    """Whether the owner of `array` can free it, as a tensor can."""


@dataclass(frozen=True, eq=False)
class Column:
    """One array of each batch.

    A shard's dtype is `dtype` but for the byte order; or any integer type, if `dtype` is int64.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Of one row."""
    shards: tuple[Shard, ...]


class Source:
    """Rows that a loader can read in any order. Several columns reach the user as a tuple."""

    _parts: Sequence[Part] = ()

    # A subclass's __init__ assigns over this.
    @cached_property
    def _columns(self) -> tuple[Column, ...]:
        raise ValueError(f"this {type(self).__name__} was never initialised")

    def _reopened(self) -> "Source":
        """Return a source of the same form over its parts as they are now, or raise."""
        raise NotImplementedError

    def __len__(self) -> int:
        return sum(shard.rows for shard in self._columns[0].shards)
