"""Documents: runs of tokens of any length, for Packed and Padded."""

import os
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cudamem.data.boundaries import checked_offsets, contents, offsets_after
from cudamem.data.columns import Column
from cudamem.data.forms import INT64, RaggedRows
from cudamem.data.opening import open_parts
from cudamem.data.parts import BLANK, Part, Use, joint_selection
from cudamem.data.readers import Ragged, Reader
from cudamem.data.sampling import parse_count
from cudamem.data.sources import Stored, require_flat_tokens
from cudamem.data.storage import OpenColumn, Storage
from cudamem.data.tables import is_table
from cudamem.io.arrays import on_gpu

_JOINED_AT_ONCE = 4096  # documents


class Documents(Stored):
    """Documents of integer tokens, which Packed or Padded makes into batches.

    `source` is a Megatron pair, a list `column` of an Arrow file, table or Hugging Face Dataset,
    or a glob or list of those; all are read in place. Or it is a list of documents, each an array
    or a list of integers, which are copied. Or it is flat tokens in any form that Tokens reads,
    with the n + 1 `offsets` of n documents (an array or a .npy file), or an `eos` token that ends
    each. Raw files need a `dtype`.
    """

    def __init__(
        self,
        source: object,
        *,
        column: str | None = None,
        offsets: object = None,
        eos: SupportsIndex | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if eos is not None:
            if offsets is not None:
                raise ValueError("give offsets or eos, not both")
            eos = parse_count(eos, "eos", -(2**63), 2**63)
        elif offsets is None and _lists_documents(source):
            source, offsets = _joined(source, dtype)
        self._set_up((), source, dtype, column, offsets, eos)

    def _open(self, *arguments: Any) -> int:
        given, eos = arguments[3:]
        parts = self._open_parts(Use.DOCUMENTS)
        for part in parts:
            if part.offsets is not None and (given is not None or eos is not None):
                raise part.error("it marks its own documents, so it takes no offsets or eos")
        if given is None and eos is None:
            parts = [_with_own_documents(part) for part in parts]
        for part in parts:
            if part.shape != BLANK:
                require_flat_tokens(part, "offsets and eos cut flat tokens into documents")
        if eos is not None:
            self._offsets = offsets_after(eos, parts)
        elif given is not None:
            self._offsets = self._given_offsets(given, parts)
        else:
            self._offsets = self._own_offsets(parts)
        column = Column(INT64, tuple(shard for part in parts for shard in part.shards))
        stored = len(self._offsets) - 1
        self._columns, self._forms = (column,), (RaggedRows(),)
        self._row_bytes = -(-column.stored_bytes // max(stored, 1))
        return stored if self._selection is None else len(self._selection)

    def _is_stale(self) -> bool:
        eos = self._arguments[4]
        if (stale := super()._is_stale()) or eos is None:
            return stale
        # Nothing tells that an array has been refilled, so it is searched again.
        refillable = any(
            part.array is not None and (part.array.flags.writeable or not part.shards[0].path)
            for part in self._parts
        )
        return refillable and not np.array_equal(offsets_after(eos, self._parts), self._offsets)

    def _given_offsets(self, given: Any, parts: list[Part]) -> NDArray[np.int64]:
        name, kept = "the offsets", None
        if isinstance(given, (str, os.PathLike)):
            file, *more = open_parts(given, Use.ROWS)
            if more:
                raise ValueError(f"{given}: the offsets of all the shards must be in one file")
            self._parts, name, kept = [*self._parts, file], file.name, file.origin
            given = np.concatenate([contents(shard) for shard in file.shards]).reshape(file.shape)
        where = parts[0].name + f" and {len(parts) - 1} more" * (len(parts) > 1)
        tokens = sum(part.shape[0] for part in parts)
        offsets = checked_offsets(np.asarray(given), name, tokens, where)
        self._arguments = *self._arguments[:3], offsets if kept is None else kept, None
        return offsets

    def _own_offsets(self, parts: list[Part]) -> NDArray[np.int64]:
        ends, tokens = [np.zeros(1, np.int64)], 0
        for part in parts:
            assert part.offsets is not None
            ends.append(part.offsets[1:] + tokens)
            tokens += part.shape[0]
        self._selection = joint_selection(parts, [len(each) for each in ends[1:]])
        self._parts = [replace(part, offsets=None, selection=None) for part in self._parts]
        return np.concatenate(ends)

    def _cut(self, stored: Column, storage: Storage, scattered: bool) -> Reader:
        return Ragged(OpenColumn(storage, stored, scattered), self._offsets)


def _with_own_documents(part: Part) -> Part:
    if part.offsets is not None:
        return part
    if part.shape == BLANK:
        return replace(part, offsets=np.zeros(1, np.int64))
    if len(part.shape) != 2:
        raise part.error(
            f"it has tokens of shape {part.shape}, and nothing says where its documents end; "
            "pass offsets= or eos=, or a list with an array for each document"
        )
    rows, length = part.shape
    if rows and not length:  # a few bytes can claim any number of those
        raise part.error(f"it has shape {part.shape}, so its rows hold no tokens")
    return replace(part, shape=(rows * length,), offsets=np.arange(rows + 1) * length)


def _lists_documents(source: object) -> bool:
    if not isinstance(source, (list, tuple)):
        objects = isinstance(source, np.ndarray) and source.dtype == object and source.ndim == 1
        return objects or (hasattr(source, "iloc") and getattr(source, "ndim", 0) == 1)
    return bool(source) and not (isinstance(source[0], (str, os.PathLike)) or is_table(source[0]))


def _tokens_of(document: Any, number: int) -> NDArray[Any]:
    if type(document) is not np.ndarray:
        if on_gpu(document):
            raise TypeError(f"document {number} is on a GPU already; a source reads host memory")
        if np.ma.is_masked(document):
            raise ValueError(f"document {number} has masked tokens")
        try:
            document = np.asarray(memoryview(document) if isinstance(document, bytes) else document)
        except ValueError as error:
            raise ValueError(f"document {number} is not a flat run of tokens: {error}") from None
    array: NDArray[Any] = document
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise ValueError(
            f"document {number} must be a flat run of integers, not {array.shape} {array.dtype}"
        )
    return array


def _joined(documents: Any, dtype: DTypeLike | None) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return one array of all the tokens, and the offsets. Millions of arrays would cost more."""
    documents, lengths, pieces = list(documents), [0], []
    for start in range(0, len(documents), _JOINED_AT_ONCE):
        some = enumerate(documents[start : start + _JOINED_AT_ONCE], start)
        arrays = [_tokens_of(document, number) for number, document in some]
        lengths += map(len, arrays)
        if filled := [array for array in arrays if array.size]:
            pieces.append(_concatenated(filled))
    tokens = _concatenated(pieces) if pieces else np.zeros(0, dtype or INT64)
    return tokens, np.cumsum(lengths, dtype=np.int64)


def _concatenated(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    common = np.result_type(*{array.dtype for array in arrays})  # a float, for int64 and uint64
    return np.concatenate(arrays, dtype=INT64 if common.kind == "f" else common, casting="unsafe")
