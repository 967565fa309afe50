"""Rows and Tokens, and what they share with any source that reads files and arrays itself."""

import math
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cudamem.buffers.interop.tensors import is_tensor
from cudamem.data.base import Source, require_rows
from cudamem.data.columns import Column, Shard
from cudamem.data.forms import INT64, FixedRows
from cudamem.data.opening import open_parts
from cudamem.data.orders import Listed
from cudamem.data.parts import BLANK, Part, Use, joint_selection
from cudamem.data.readers import Ordered, Reader, Regular
from cudamem.data.storage import OpenColumn, Storage
from cudamem.data.tables import is_table
from cudamem.io.arrays import checked_shape, host_view, native_dtype
from cudamem.runtime.options import parse_integer

VERSION = 1


class Stored(Source):
    """Files, arrays or tables. The arguments start with those, a dtype and a column's name."""

    _columns: tuple[Column, ...]
    _selection: NDArray[np.int64] | None = None

    def _cut(self, stored: Column, storage: Storage, scattered: bool) -> Reader:
        """Return the reader of all the rows of one of its columns."""
        width = math.prod(size or 0 for size in self._forms[0].shape)
        return Regular(OpenColumn(storage, stored, scattered), width)

    def _open_parts(self, use: Use) -> list[Part]:
        given, dtype, column, *rest = self._arguments
        if dtype is not None:
            native_dtype(dtype)  # which also teaches NumPy the name "bfloat16"
            dtype = np.dtype(dtype)
        if not isinstance(column, str | None):
            raise TypeError(f"column must be a name, not {type(column).__name__}")
        parts = self._parts = open_parts(given, use, dtype, column)
        # From now on a glob stands for what it has matched.
        self._arguments = [part.origin for part in parts], dtype, column, *rest
        return [part for part in parts if part.shape != BLANK or part.offsets is not None] or parts

    def _readers(self, storage: Storage, scattered: bool) -> list[Reader]:
        if (selection := self._selection) is None:
            return [self._cut(column, storage, scattered) for column in self._columns]
        order = Listed(len(selection), selection)
        return [Ordered(self._cut(column, storage, True), order) for column in self._columns]

    def _choices(self) -> tuple[Any, ...]:
        return () if self._selection is None else (self._selection,)

    def _pickled_arguments(self) -> tuple[Any, ...]:
        origins, *rest = self._arguments
        return [host_view(each) if is_tensor(each) else each for each in origins], *rest


class _Fixed(Stored):
    def __reduce__(self) -> tuple[Any, ...]:
        extent = self.shape, self._rows
        origins, dtype, column, *_ = self._pickled_arguments()
        if column is not None or any(map(is_table, origins)):
            return super().__reduce__()
        return restore, (VERSION, type(self), origins, dtype, *extent)


class Rows(_Fixed):
    """The rows of arrays, files or tables, one after another, read in place.

    `source` is a path, a glob, a host array, an Arrow table, a Hugging Face Dataset, or a list of
    those. `column` picks one array of a table, or of an Arrow, .npz or safetensors file. Raw files
    need a `dtype`; elsewhere it must agree with what is there. `shape` is that of one row: it cuts
    flat data into rows, or reshapes rows that have as many items.
    """

    def __init__(
        self,
        source: object,
        *,
        column: str | None = None,
        dtype: DTypeLike | None = None,
        shape: SupportsIndex | tuple[int, ...] | list[int] | None = None,
    ) -> None:
        self._set_up((), source, dtype, column, shape)

    def _open(self, *arguments: Any) -> int:
        parts, shape = self._open_parts(Use.ROWS), arguments[3]
        first = parts[0]
        native = native_dtype(first.dtype)
        row = first.shape[1:] if shape is None else checked_shape(shape, native)
        for part in parts:
            if not part.shape:
                raise part.error("it is a single value (0-d), which has no rows")
            if native_dtype(part.dtype) != native:
                raise part.error(f"it holds {part.dtype}, but {first.name} holds {first.dtype}")
            if shape is None and part.shape[1:] != row:
                raise part.error(
                    f"its rows have shape {part.shape[1:]}, but those of {first.name} have {row}"
                )
        counts = [_count_rows(part, row) for part in parts]
        self._arguments = *self._arguments[:3], row
        self._columns = (Column(native, tuple(shard for part in parts for shard in part.shards)),)
        self._forms, self._row_bytes = (FixedRows(native, row),), math.prod(row) * native.itemsize
        self._selection = joint_selection(parts, counts)
        return sum(counts) if self._selection is None else len(self._selection)


class Tokens(_Fixed):
    """Windows of `length` tokens as int64 (inputs, targets), the targets shifted by one.

    `paths` is a path, a glob, an integer array, or a list of those. It reads what Rows reads, and
    flat files need a `dtype`. Windows step by `length` and stay within a shard, so one of n tokens
    gives (n - 1) // length of them. For many short shards or documents, use Packed.
    """

    def __init__(
        self,
        paths: object,
        length: SupportsIndex,
        *,
        column: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        length = parse_integer(length, "length")
        if length < 1:
            raise ValueError(f"length must be at least 1, not {length}")
        self._set_up((), paths, dtype, column, checked_shape(length, INT64))
        # Not in `_open`, since what was once pickled must still load.
        sizes = [part.shape[0] for part in self._parts]
        lost = sum((size - 1) % length if size > length else size for size in sizes)
        if lost > length and 10 * lost > sum(sizes):  # one shard cannot help losing up to a window
            shortest = self._parts[sizes.index(min(sizes))]
            raise ValueError(
                f"windows of {length} would leave out {lost} of the {sum(sizes)} tokens, since "
                f"none crosses the end of a shard, and {shortest.name} has only {min(sizes)}; "
                f"Packed(Documents(...), {length}) loses none"
            )

    def _open(self, *arguments: Any) -> int:
        parts, (length,) = self._open_parts(Use.TOKENS), arguments[3]
        for part in parts:
            if part.offsets is not None:
                raise part.error(f"it holds documents; use Packed(Documents(...), {length})")
            require_flat_tokens(part, "Rows reads sequences that are already cut")
        rows = [max(part.shape[0] - 1, 0) // length for part in parts]
        self._columns = tuple(
            Column(
                INT64,
                tuple(
                    shard
                    for part, count in zip(parts, rows, strict=True)
                    for shard in _stretch(part, shift, count * length)
                ),
            )
            for shift in (0, 1)
        )
        self._forms = (FixedRows(INT64, (length,)),) * 2
        self._row_bytes = self._columns[0].stored_bytes // max(sum(rows), 1)
        return sum(rows)

    def _batch(self, fields: Iterator[Any]) -> Any:
        return next(fields), next(fields)


def require_flat_tokens(part: Part, advice: str) -> None:
    """Raise unless a part is one run of integers. `advice` is for one that has more axes."""
    if part.dtype.kind not in "iu":
        raise part.error(f"tokens must be integers, not {part.dtype}")
    if len(part.shape) != 1:
        raise part.error(f"tokens must be one flat run, not of shape {part.shape}; {advice}")
    if part.selection is not None and part.offsets is None:
        raise part.error("it picks single tokens out of a column; call flatten_indices() on it")


def _count_rows(part: Part, row: tuple[int, ...]) -> int:
    rows, items = part.shape[0], math.prod(row)
    if len(part.shape) == 1 and items and (items == 1 or part.selection is None):
        if rows % items:
            raise part.error(
                f"its {rows} items are not a whole number of rows of shape {row}; "
                "it is cut short, or its rows have another shape"
            )
        return rows // items
    if math.prod(part.shape[1:]) != items:
        raise part.error(f"its rows have shape {part.shape[1:]}, which cannot become {row}")
    return rows


def _stretch(part: Part, start: int, items: int) -> Iterator[Shard]:
    """Yield the shards of `items` items from `start`."""
    for shard in part.shards:
        if (count := min(items, shard.items - start)) > 0:
            yield shard.cut(start, count)
            items -= count
        start = max(start - shard.items, 0)


def restore(version: int, *fields: Any) -> Source:
    """Open a pickled source again. Pickles name this function by its path, so both must stay."""
    if version != VERSION:
        raise ValueError(f"this source was pickled in format {version}; it needs a newer cudamem")
    kind, origins, dtype, shape, rows = fields
    source: Source = kind.__new__(kind)._set_up((), origins, dtype, None, shape)
    return require_rows(source, rows)
