"""One file, array or table of a source: what it holds, and whether it still does."""

import os
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.data.columns import Shard
from cudamem.io.formats.files import File, Identity

BLANK = (0,)  # the shape of np.array([]), whose dtype means nothing
MAX_ROWS = 2**62 - 1


class Use(Enum):
    """What a source wants of its parts."""

    ROWS = auto()
    TOKENS = auto()
    DOCUMENTS = auto()


@dataclass(frozen=True, eq=False)
class Part:
    """An array of `shape`, whose items lie in `shards` in C order."""

    name: str
    """What messages call it."""
    origin: Any
    """What opens it again: a path, a NumPy array, a tensor or a table."""
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    shards: tuple[Shard, ...]
    kind: str = "an array"
    identity: Identity | None = None
    head: bytes = b""
    """The start of its file's header."""
    array: NDArray[Any] | None = None
    """The user's, which they may close or write to."""
    tensor: Any = None
    """The one that owns `array`. Unlike an array, it can be given other memory."""
    placement: tuple[Any, ...] | None = None
    offsets: NDArray[np.int64] | None = None
    """If it has documents: the item at which each starts, and then the number of items."""
    selection: NDArray[np.int64] | None = None
    """The rows or documents that count, in their order, unless all do."""
    index: "Part | None" = None
    """The file that `offsets` are from, if that is another."""

    def __post_init__(self) -> None:
        if self.shape and self.shape[0] > MAX_ROWS:  # rows of no bytes fit in any file
            raise self.error(f"it has {self.shape[0]} rows; the limit is {MAX_ROWS}")

    def error(self, cause: str) -> ValueError:
        """Return the exception for a part that cannot be served."""
        return ValueError(f"{self.name}: {cause}")

    def has_moved(self) -> bool:
        """Return whether this is a tensor whose memory is no longer where `array` is."""
        return self.placement is not None and self.placement != placement_of(self.tensor)

    def is_stale(self) -> bool:
        """Return whether it must be opened again. A file that is gone may still be held open."""
        if self.identity is None:
            return self.has_moved()
        try:
            if not self.identity.describes(os.stat(self.name)):
                return True
            if self.index is not None and self.index.is_stale():
                return True
            if self.identity.settled:
                return False
            with File(self.name) as file:  # inodes get reused, and times are coarse
                return not file.head.startswith(self.head)
        except FileNotFoundError:
            return False


def placement_of(tensor: Any) -> tuple[Any, ...]:
    """Return what changes when a tensor is given other memory."""
    storage = tensor.untyped_storage()
    return tensor.data_ptr(), storage.nbytes(), tensor.shape, tensor.stride(), tensor.dtype


def joint_selection(parts: list[Part], counts: list[int]) -> NDArray[np.int64] | None:
    """Return which of all their rows count, or None if all do. `counts` has each part's rows."""
    if all(part.selection is None for part in parts):
        return None
    selections, start = [], 0
    for part, count in zip(parts, counts, strict=True):
        own = np.arange(count, dtype=np.int64) if part.selection is None else part.selection
        selections.append(own + start)
        start += count
    return np.concatenate(selections)
