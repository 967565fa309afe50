"""Where a source's items are stored: one flat run of them, over any number of files and arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.io.formats.files import Identity


@dataclass(frozen=True, eq=False)
class Shard:
    """Consecutive items that are stored together: in `array` if there is one, else in a file."""

    items: int
    dtype: np.dtype[Any]
    """As stored, in any byte order."""
    array: NDArray[Any] | None = None
    """It may have any shape and strides, and is read in C order."""
    path: str | None = None
    """Absolute. Beside an `array`, it is the file that the array maps."""
    offset: int = 0
    """Bytes in the file before the first item."""
    identity: Identity | None = None
    """The file's, when its header was read."""
    movable: bool = False
    """Whether the owner of `array` can free it, as a tensor can."""
    mapped: bool = False
    """Whether `array` maps a file whose path is not known."""

    def cut(self, start: int, items: int) -> "Shard":
        """Return some of a shard that is one-dimensional."""
        array = None if self.array is None else self.array[start : start + items]
        offset = self.offset + start * self.dtype.itemsize
        return replace(self, items=items, array=array, offset=offset)


@dataclass(frozen=True, eq=False)
class Column:
    """Shards, one after another, and the dtype that they are delivered in.

    A shard's dtype is `dtype` but for the byte order; or any integer type, if `dtype` is int64.
    """

    dtype: np.dtype[Any]
    shards: tuple[Shard, ...]

    @property
    def stored_bytes(self) -> int:
        """The bytes that its shards take."""
        return sum(shard.items * shard.dtype.itemsize for shard in self.shards)
