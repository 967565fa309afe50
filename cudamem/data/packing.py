"""Packed and Padded: the two ways to make batches of documents."""

from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from cudamem.data.base import Source
from cudamem.data.best_fit import best_fit
from cudamem.data.forms import PackedRows, PaddedRows, RaggedRows
from cudamem.data.orders import Order, Shuffled
from cudamem.data.readers import Fitted, Joined, Ordered, Reader
from cudamem.data.sampling import parse_count
from cudamem.data.storage import Storage

_MAX_LENGTH = 2**31  # of cu_seqlens


def _checked(docs: object, maker: str) -> Source:
    if not isinstance(docs, Source) or docs._forms != (RaggedRows(),):
        raise TypeError(
            f"{maker} takes Documents, or a subset or Mix of them, not {type(docs).__name__}; "
            "cm.data.Documents(...) reads them"
        )
    return docs


def _parse_pad(pad: SupportsIndex) -> int:
    return parse_count(pad, "pad", -(2**63), 2**63)


class Packed(Source):
    """Documents, packed into rows of `length` tokens. No token is left out.

    A batch is a dict of int64 `input_ids`, `labels` and `position_ids`, int32 `cu_seqlens` over
    the flattened batch, and the integer `max_seqlen`.

    With `split`, the documents are joined and cut at each row's end. Without, each one that fits
    in a row stays whole, and rows are filled by best fit and then with `pad`. A `seed` of 0 takes
    the documents in their order, and any other shuffles them first.
    """

    def __init__(
        self,
        docs: Source,
        length: SupportsIndex,
        *,
        split: bool = True,
        pad: SupportsIndex = 0,
        seed: SupportsIndex = 0,
    ) -> None:
        options = bool(split), _parse_pad(pad), parse_count(seed, "seed", 0, 2**64)
        length = parse_count(length, "length", 1, _MAX_LENGTH)
        self._set_up([_checked(docs, "Packed")], length, *options)

    def _open(self, *arguments: Any) -> int:
        self._length, self._split, pad, self._seed = arguments
        (docs,), length = self._inner, self._length
        lengths = self._documents(Storage(0), False).lengths(docs._rows)
        if self._split:
            self._ends = np.cumsum(lengths)
            rows = -(-int(self._ends[-1]) // length) if docs._rows else 0
            self._most_pieces = _most_in_a_row(self._ends[lengths > 0], length)
        else:
            _, firsts, row_starts = self._plan = best_fit(lengths, length)
            rows, self._most_pieces = int(row_starts[-1]), int(np.diff(firsts).max(initial=1))
        self._forms = (PackedRows(length, pad),)
        self._row_bytes = min(docs._row_bytes * docs._rows // max(rows, 1), 8 * length)
        return rows

    def _documents(self, storage: Storage, scattered: bool) -> Reader:
        (docs,) = self._inner
        (reader,) = docs._readers(storage, scattered)
        order = Shuffled(docs._rows, self._seed, 0) if self._seed else Order(docs._rows)
        return Ordered(reader, order)

    def _readers(self, storage: Storage, scattered: bool) -> list[Reader]:
        documents = self._documents(storage, scattered or bool(self._seed))
        if self._split:
            return [Joined(documents, self._ends, self._length, self._most_pieces)]
        return [Fitted(documents, self._plan, self._length, self._most_pieces)]

    def _choices(self) -> tuple[Any, ...]:
        return self._length, self._seed, *((self._ends,) if self._split else self._plan)


def _most_in_a_row(ends: NDArray[np.int64], length: int) -> int:
    """Return the most documents that have tokens in one row, given where each ends."""
    last_rows = (ends - 1) // length
    finals = np.flatnonzero(np.diff(last_rows, append=-1))  # the last to end in each row
    goes_on = (ends[finals] % length != 0) & (finals < len(ends) - 1)
    return int((np.diff(finals, prepend=-1) + goes_on).max(initial=1))


class Padded(Source):
    """One document to a row, followed by `pad` up to the longest of its batch.

    A batch is a dict of int64 `input_ids` and `attention_mask`, whose width is rounded up to a
    `multiple`. Documents are cut only if `max_length` is given.
    """

    def __init__(
        self,
        docs: Source,
        max_length: SupportsIndex | None = None,
        *,
        pad: SupportsIndex = 0,
        multiple: SupportsIndex = 1,
    ) -> None:
        if max_length is not None:
            max_length = parse_count(max_length, "max_length", 1)
        options = _parse_pad(pad), parse_count(multiple, "multiple", 1, _MAX_LENGTH)
        self._set_up([_checked(docs, "Padded")], max_length, *options)

    def _open(self, *arguments: Any) -> int:
        (docs,) = self._inner
        self._forms, self._row_bytes = (PaddedRows(*arguments),), docs._row_bytes
        return docs._rows

    def _readers(self, storage: Storage, scattered: bool) -> list[Reader]:
        return self._inner[0]._readers(storage, scattered)
