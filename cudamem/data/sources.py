"""Rows and Tokens: what a loader reads."""

import math
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cudamem.buffers.interop.tensors import is_tensor
from cudamem.data.columns import Column, Shard, Source
from cudamem.data.parts import BLANK, Part, open_parts
from cudamem.io.arrays import checked_shape, host_view, native_dtype
from cudamem.runtime.options import parse_integer

VERSION = 1


class _Parts(Source):
    """A source made of files and arrays."""

    def _open(self, given: object, dtype: DTypeLike | None) -> list[Part]:
        if dtype is not None:
            native_dtype(dtype)  # which also teaches NumPy the name "bfloat16"
        self._stated = None if dtype is None else np.dtype(dtype)
        parts = self._parts = open_parts(given, self._stated, isinstance(self, Tokens))
        self._origins = [part.origin for part in parts]
        return [part for part in parts if part.shape != BLANK] or parts

    def _reopened(self) -> Source:
        try:
            fresh = _open_like(type(self), self._origins, self._stated, self.shape)
        except ValueError as error:
            raise ValueError(f"a source has changed since it was made. {error}") from None
        if (len(fresh), fresh.dtype) != (len(self), self.dtype):
            changed = next((part for part in self._parts if part.is_stale()), self._parts[0])
            raise changed.error(
                f"it has been replaced since it was opened, and {len(self)} rows of {self.dtype} "
                f"have become {len(fresh)} of {fresh.dtype}; make a new source and loader"
            )
        return fresh

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of a batch, in the machine's byte order."""
        return self._columns[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row. `len(source)` counts the rows."""
        return self._columns[0].shape

    def __repr__(self) -> str:
        if "_columns" not in vars(self):
            return f"<{type(self).__name__}, not initialised>"
        first, *rest = self._origins
        where = repr(first) if isinstance(first, str) else "an array"
        more = f" and {len(rest)} more" if rest else ""
        rows = f"{len(self)} x {self.shape} {self.dtype}"
        return f"<{type(self).__name__}: {rows}, from {where}{more}>"

    def __reduce__(self) -> tuple[Any, ...]:
        extent = self.shape, len(self)
        origins = [host_view(each) if is_tensor(each) else each for each in self._origins]
        return restore, (VERSION, type(self), origins, self._stated, *extent)


class Rows(_Parts):
    """The rows of arrays, .npy files or raw files, one after another, read in place.

    `paths_or_array` is a path, a glob, a host array, or a list of those. Raw files need a
    `dtype`; elsewhere it must agree with what is there. `shape` is that of one row: it cuts flat
    data into rows, or reshapes rows that have as many items.
    """

    def __init__(
        self,
        paths_or_array: object,
        *,
        dtype: DTypeLike | None = None,
        shape: SupportsIndex | tuple[int, ...] | list[int] | None = None,
    ) -> None:
        parts = self._open(paths_or_array, dtype)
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
        shards = [_rows_of(part, row) for part in parts]
        self._columns = (Column(native, row, tuple(shard for shard in shards if shard.rows)),)


class Tokens(_Parts):
    """Windows of `length` tokens as int64 (inputs, targets), the targets shifted by one.

    `paths` is a path, a glob, an integer array, or a list of those. It reads .npy files, llm.c
    shards, a .bin with its Megatron or fairseq .idx, and flat files, which need a `dtype`. Windows
    step by `length` and stay within a shard, so one of n tokens gives (n - 1) // length of them.
    """

    def __init__(
        self, paths: object, length: SupportsIndex, *, dtype: DTypeLike | None = None
    ) -> None:
        length = parse_integer(length, "length")
        if length < 1:
            raise ValueError(f"length must be at least 1, not {length}")
        wide = np.dtype(np.int64)
        row = checked_shape(length, wide)
        parts = self._open(paths, dtype)
        for part in parts:
            if part.dtype.kind not in "iu":
                raise part.error(f"tokens must be integers, not {part.dtype}")
            if len(part.shape) != 1:
                raise part.error(
                    f"tokens must be one flat run, not of shape {part.shape}; "
                    "Rows reads sequences that are already cut"
                )
        usable = [part for part in parts if part.shape[0] > length]
        self._columns = tuple(
            Column(wide, row, tuple(_windows_of(part, length, shift) for part in usable))
            for shift in (0, 1)
        )


def _shard(part: Part, rows: int, items: int, array: NDArray[Any] | None, skip: int = 0) -> Shard:
    if array is not None:
        movable = part.placement is not None
        return Shard(rows, part.dtype, array, part.path, identity=part.identity, movable=movable)
    size = part.dtype.itemsize
    offset = part.offset + skip * size
    return Shard(rows, part.dtype, None, part.path, offset, items * size, part.identity)


def _rows_of(part: Part, row: tuple[int, ...]) -> Shard:
    rows, items = part.shape[0], math.prod(row)
    if len(part.shape) == 1 and items:
        if rows % items:
            raise part.error(
                f"its {rows} items are not a whole number of rows of shape {row}; "
                "it is cut short, or its rows have another shape"
            )
        rows //= items
    elif math.prod(part.shape[1:]) != items:
        raise part.error(f"its rows have shape {part.shape[1:]}, which cannot become {row}")
    array = part.array
    if array is not None and array.shape[1:] != row:
        # NumPy would copy whatever it cannot view.
        if rows and array.ndim > 1 and not array[0].flags.c_contiguous:
            raise part.error(f"its rows are not in C order, so they cannot become {row} in place")
        array = array.reshape(rows, *row)
    return _shard(part, rows, items, array)


def _windows_of(part: Part, length: int, shift: int) -> Shard:
    rows = (part.shape[0] - 1) // length
    array = part.array
    if array is not None:
        array = array[shift : shift + rows * length].reshape(rows, length)
    return _shard(part, rows, length, array, shift)


def _open_like(
    kind: type[_Parts], origins: list[Any], dtype: DTypeLike | None, shape: tuple[int, ...]
) -> _Parts:
    source = kind.__new__(kind)
    if isinstance(source, Tokens):
        Tokens.__init__(source, origins, shape[0], dtype=dtype)
    elif isinstance(source, Rows):
        Rows.__init__(source, origins, dtype=dtype, shape=shape)
    return source


def restore(version: int, *fields: Any) -> Source:
    """Open a pickled source again. Pickles name this function by its path, so both must stay."""
    if version != VERSION:
        raise ValueError(f"this source was pickled in format {version}; it needs a newer cudamem")
    kind, origins, dtype, shape, rows = fields
    source = _open_like(kind, origins, dtype, shape)
    if len(source) != rows:
        raise ValueError(f"{source!r} had {rows} rows when it was pickled; its files have changed")
    return source
