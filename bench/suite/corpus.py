"""Documents whose lengths have a long tail, stored as a Megatron pair."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from suite.model import WrongBytesError

PERIOD = 50_021  # the tokens count from 1 up to this, again and again


def lengths(count: int) -> np.ndarray:
    """Return log-normal lengths: half are under 400 tokens, and one in twelve is over 2,048."""
    return np.random.default_rng(0).lognormal(6, 1.2, count).astype("<i4") + 1


def write(prefix: Path, count: int, sparse: bool = False) -> str:
    """Write `count` documents, unless an earlier case has. If `sparse`, the tokens are zeros."""
    index = prefix.with_suffix(".idx")
    if not index.exists():
        sizes = lengths(count)
        ends = np.cumsum(sizes, dtype="<i8")
        with prefix.with_suffix(".bin").open("wb") as file:
            if sparse:
                file.truncate(2 * int(ends[-1]))
            else:
                np.resize(np.arange(1, PERIOD + 1, dtype="<u2"), ends[-1]).tofile(file)
        with index.open("wb") as file:
            file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
            for table in (sizes, 2 * (ends - sizes), np.arange(count + 1, dtype="<i8")):
                table.tofile(file)
    return str(prefix)


class Mapped:
    """The documents as a map-style data set over a memory map, the quickest kind for a peer."""

    def __init__(self, prefix: str, most: int | None = None, as_lists: bool = False) -> None:
        self._prefix, self._most, self._as_lists = prefix, most, as_lists
        count = int(np.fromfile(prefix + ".idx", "<u8", 1, offset=18)[0])
        sizes = np.fromfile(prefix + ".idx", "<i4", count, offset=34)
        self._offsets = [0, *np.cumsum(sizes).tolist()]
        self._tokens = np.asarray(np.memmap(prefix + ".bin", "<u2", "r"))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens = self._tokens[self._offsets[index] : self._offsets[index + 1]][: self._most]
        return {"input_ids": tokens.tolist() if self._as_lists else tokens}

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self._prefix, self._most, self._as_lists)


def check(ids: np.ndarray, continues: np.ndarray) -> None:
    """Raise WrongBytesError unless each token that `continues` a document follows its neighbour."""
    follows = (ids[:, 1:] == ids[:, :-1] % PERIOD + 1) | (ids[:, 1:] == 0)
    if not follows[continues[:, 1:]].all() or not 0 < ids.max() <= PERIOD:
        raise WrongBytesError("a batch holds tokens that are not a document's")
