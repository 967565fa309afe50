"""Where the documents lie in flat tokens: at given offsets, or after each end token."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.data.columns import Shard
from cudamem.data.owners import hold_memory
from cudamem.data.parts import Part
from cudamem.io.arrays import await_downloads
from cudamem.io.formats.files import File
from cudamem.runtime.host import copy_threads

_SCANNED_AT_ONCE = 2**21  # tokens


def contents(shard: Shard) -> NDArray[Any]:
    """Return a shard's items as an array."""
    if shard.array is not None:
        return shard.array
    with File(str(shard.path)) as file:
        data = file.read(shard.offset, shard.items * shard.dtype.itemsize, "its items")
    return np.frombuffer(data, shard.dtype)


def checked_offsets(offsets: NDArray[Any], name: str, tokens: int, where: str) -> NDArray[np.int64]:
    """Return a copy of `offsets`, if they divide up exactly the `tokens` that are in `where`."""
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not offsets.size:
        raise ValueError(
            f"{name}: offsets must be a flat run of integers, not {offsets.shape} {offsets.dtype}"
        )
    if (falls := offsets[1:] < offsets[:-1]).any():
        at = int(falls.argmax()) + 1
        raise ValueError(
            f"{name}: the offsets fall from {offsets[at - 1]} to {offsets[at]} at position {at}; "
            "if these are lengths, pass np.cumsum([0, *lengths])"
        )
    if int(offsets[-1]) > tokens:
        at = int((offsets > tokens).argmax())
        raise ValueError(
            f"{name}: offset {offsets[at]}, at position {at}, is past the end of the {tokens} "
            f"tokens in {where}"
        )
    if (int(offsets[0]), int(offsets[-1])) != (0, tokens):
        raise ValueError(
            f"{name}: the offsets run from {offsets[0]} to {offsets[-1]}, but must run from 0 to "
            f"{tokens}, the number of tokens in {where}; n documents have n + 1 offsets"
        )
    return offsets.astype(np.int64)


def offsets_after(eos: int, parts: Sequence[Part]) -> NDArray[np.int64]:
    """Return the offsets of documents that end with `eos`, or with their part."""
    pieces: list[tuple[int, Shard]] = []
    part_ends, tokens, held = [], 0, []
    for part in parts:
        if part.array is not None:
            held.append(hold_memory(part.array, part.name))
            await_downloads(part.array)
        for shard in part.shards:
            for start in range(0, shard.items, _SCANNED_AT_ONCE):
                piece = shard.cut(start, min(_SCANNED_AT_ONCE, shard.items - start))
                pieces.append((tokens + start, piece))
            tokens += shard.items
        part_ends.append(tokens)

    def scan(piece: tuple[int, Shard]) -> NDArray[np.int64]:
        start, shard = piece
        return np.flatnonzero(contents(shard) == eos) + (start + 1)

    with ThreadPoolExecutor(copy_threads()) as threads:
        found: Iterator[NDArray[np.int64]] = map(scan, pieces)
        if tokens > _SCANNED_AT_ONCE:
            with suppress(RuntimeError):  # no thread can start, as at exit
                found = threads.map(scan, pieces)
        ends = np.concatenate([np.zeros(1, np.int64), *found])
    if tokens and len(ends) == 1:
        raise parts[0].error(
            f"none of the tokens is {eos}; eos finds the ends that are there, and adds none"
        )
    limits = np.unique(part_ends)
    places = np.searchsorted(ends, limits)
    missing = ends[np.minimum(places, len(ends) - 1)] != limits
    return np.insert(ends, places[missing], limits[missing])
