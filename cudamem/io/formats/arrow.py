"""Arrow columns. pyarrow parses them, and this finds their values and checks their offsets."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudamem.io.descriptors import map_whole
from cudamem.io.formats.containers import to_arrow
from cudamem.io.formats.files import File

_FLOATS = {"halffloat": "f2", "float": "f4", "double": "f8"}


class MappedFile:
    """An Arrow file or stream, whose record batches are views of its map."""

    def __init__(self, file: File) -> None:
        try:
            import pyarrow
        except ImportError:
            raise ImportError(
                f"{file.path}: reading Arrow needs pyarrow; pip install 'cudamem[arrow]'"
            ) from None
        self._file, self._errors = file, (pyarrow.ArrowException, OSError, UnicodeError)
        self._whole = pyarrow.py_buffer(map_whole(file.path, file.descriptor))
        self._is_stream = not file.head.startswith(b"ARROW1")
        self._input = pyarrow.BufferReader(self._whole)
        opener = pyarrow.ipc.open_stream if self._is_stream else pyarrow.ipc.open_file
        try:
            self._reader = opener(self._input)
            self.names: list[str] = self._reader.schema.names
        except self._errors as error:
            raise self._damaged(error) from None
        self.schema = self._reader.schema

    def _damaged(self, cause: object) -> ValueError:
        return self._file.error(f"this Arrow file is damaged or cut short: {cause}")

    def offset_of(self, address: int) -> int | None:
        """Return the place in the file of an address, or None if it is outside the map."""
        offset: int = address - self._whole.address
        return offset if 0 <= offset < self._whole.size else None

    def _batches(self) -> Iterator[Any]:
        if not self._is_stream:
            yield from map(self._reader.get_batch, range(self._reader.num_record_batches))
            return
        end = self._input.tell()
        for batch in self._reader:
            end = self._input.tell()
            yield batch
        if end == self._file.size:  # so it may have been cut between two batches
            raise self._damaged("it has no end marker, as when its writer was never closed")
        if extra := self._file.size - self._input.tell():
            raise self._file.error(
                f"it has {extra} bytes after the end of its Arrow stream; keep one stream to a file"
            )

    def chunks(self, name: str) -> Iterator[Any]:
        """Yield a column's array in each record batch."""
        try:
            for batch in self._batches():
                chunk = batch.column(name)
                buffers = (each for each in chunk.buffers() if each is not None and each.size)
                if any(self.offset_of(each.address) is None for each in buffers):
                    read = f"open_{'stream' if self._is_stream else 'file'}({{}}).read_all()"
                    advice = to_arrow(self._file.path, "ipc", read)
                    raise self._file.error(f"this Arrow or Feather table is compressed; {advice}")
                if batch.num_rows < 0:
                    raise self._damaged(f"a record batch has {batch.num_rows} rows")
                yield chunk
        except self._errors as error:
            raise self._damaged(error) from None


class Flattened(NamedTuple):
    """A column's values, in one flat array for each chunk that has any."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Of the whole column; or just the number of values, if it has `offsets`."""
    values: list[NDArray[Any]]
    offsets: NDArray[np.int64] | None


def flatten(
    where: str,
    kind: Any,
    chunks: Iterable[Any],
    ragged: bool,
    selection: NDArray[np.int64] | None = None,
) -> Flattened:
    """Return a column whose type is `kind`. Its lists must be equally long, unless `ragged`.

    Nulls may be only in rows that `selection` leaves out. Messages start with `where`.
    """
    column = _Column(where, kind, ragged, selection)
    for chunk in chunks:
        if len(chunk):
            column.add(chunk)
    return column.result()


class _Column:
    def __init__(
        self, where: str, kind: Any, ragged: bool, selection: NDArray[np.int64] | None
    ) -> None:
        from pyarrow import types

        self._where, self._selection = where, selection
        self._tensor_shape = kind.shape if _is_tensor(kind) else None
        if _is_tensor(kind) and (kind.permutation or []) != sorted(kind.permutation or []):
            raise ValueError(f"{where} holds tensors with permuted axes; store them in C order")
        self._offset_types: list[np.dtype[Any] | None] = []  # of each level of lists
        self._sizes: list[int | None] = []
        leaf = getattr(kind, "storage_type", kind)
        while types.is_list(leaf) or types.is_large_list(leaf) or types.is_fixed_size_list(leaf):
            size = getattr(leaf, "list_size", None)
            width = np.dtype(np.int32 if types.is_list(leaf) else np.int64)
            self._offset_types.append(width if size is None else None)
            self._sizes.append(size)
            leaf = getattr(leaf.value_type, "storage_type", leaf.value_type)
        if types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf):
            self._dtype = np.dtype(_FLOATS.get(str(leaf), str(leaf)))
        elif types.is_timestamp(leaf) or types.is_duration(leaf):
            self._dtype = np.dtype(f"{'m' if types.is_duration(leaf) else 'M'}8[{leaf.unit}]")
        else:
            raise ValueError(
                f"{where} holds {kind}, not numbers or lists of numbers; tokenize or decode it "
                "first, as with Dataset.map"
            )
        self._ragged = ragged and len(self._sizes) == 1 and self._tensor_shape is None
        if self._ragged and self._sizes == [0]:  # a few bytes can claim any number of those
            raise ValueError(f"{where} is {kind}, so its rows hold no tokens")
        self._rows = self._items = 0
        self._values: list[NDArray[Any]] = []
        self._ends = [np.zeros(1, np.int64)]
        self._nulls: list[NDArray[np.int64]] = []

    def _error(self, row: int, cause: str) -> ValueError:
        return ValueError(f"{self._where}, row {row}: {cause}")

    def add(self, chunk: Any) -> None:
        node, starts = getattr(chunk, "storage", chunk), _Starts(self._rows)
        for level, offset_type in enumerate(self._offset_types):
            self._note_nulls(node, starts)
            values = self._values_of(node)
            if offset_type is None:
                size = node.type.list_size
                first, count = node.offset * size, len(node) * size
                starts.scale(size)
            else:
                offsets = self._offsets(node, offset_type, len(values), starts)
                first, count = int(offsets[0]), int(offsets[-1] - offsets[0])
                if self._ragged:
                    starts.listed = offsets - first
                else:
                    starts.scale(self._common_size(level, np.diff(offsets), starts))
            if not first <= first + count <= len(values):
                raise self._error(self._rows, "its record batch has too few values")
            node = getattr(values, "storage", values).slice(first, count)
        self._note_nulls(node, starts)
        if len(node):
            self._values.append(self._view(node))
        if self._ragged:
            self._ends.append(starts.ends(len(chunk)) + self._items)
        self._rows += len(chunk)
        self._items += len(node)

    def _values_of(self, node: Any) -> Any:
        try:
            node.values.validate()
        except ValueError as error:
            raise self._error(self._rows, f"its record batch is damaged: {error}") from None
        return node.values

    def _buffer(self, node: Any, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        return self._checked(node.buffers()[1], dtype, node.offset + count)[node.offset :]

    def _checked(self, buffer: Any, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        if buffer is None or count < 0 or buffer.size < count * dtype.itemsize:
            raise self._error(self._rows, "its record batch has a buffer that is too short")
        return np.frombuffer(buffer, dtype, count)

    def _bits(self, node: Any, number: int) -> NDArray[np.bool_]:
        end = node.offset + len(node)
        packed = self._checked(node.buffers()[number], np.dtype(np.uint8), -(-end // 8))
        bits = np.unpackbits(packed[node.offset // 8 :], bitorder="little")
        return bits[node.offset % 8 :][: len(node)].view(np.bool_)

    def _view(self, node: Any) -> NDArray[Any]:
        if self._dtype == np.bool_:
            return self._bits(node, 1)
        return self._buffer(node, self._dtype, len(node))

    def _offsets(
        self, node: Any, dtype: np.dtype[Any], limit: int, starts: "_Starts"
    ) -> NDArray[np.int64]:
        if not len(node):
            return np.zeros(1, np.int64)
        offsets = self._buffer(node, dtype, len(node) + 1).astype(np.int64)
        bad = (offsets[1:] < offsets[:-1]) | (offsets[:-1] < 0) | (offsets[1:] > limit)
        if bad.any():
            at = int(bad.argmax())
            raise self._error(
                int(starts.rows_of(at)),
                f"its offsets are damaged: they run from {offsets[at]} to {offsets[at + 1]}, "
                f"in {limit} values",
            )
        return offsets

    def _common_size(self, level: int, sizes: NDArray[np.int64], starts: "_Starts") -> int:
        if not sizes.size:
            return 0
        if (size := self._sizes[level]) is None:
            size = self._sizes[level] = int(sizes[0])
        if (sizes != size).any():
            self._refuse_nulls()
            at = int((sizes != size).argmax())
            unselected = "; if that row is filtered out, call flatten_indices()"
            raise self._error(
                int(starts.rows_of(at)),
                f"it has a list of {sizes[at]} where the first has {size}. Rows must be equally "
                "long, and Documents reads lists of tokens that are not"
                + unselected
                * (self._selection is not None),
            )
        return size

    def _note_nulls(self, node: Any, starts: "_Starts") -> None:
        if node.buffers()[0] is not None and node.buffers()[0].size:
            nulls = np.flatnonzero(~self._bits(node, 0))
            self._nulls.append(np.unique(starts.rows_of(nulls)))

    def _refuse_nulls(self) -> None:
        rows = np.concatenate([np.zeros(0, np.int64), *self._nulls])
        if rows.size and self._selection is not None:
            rows = np.flatnonzero(np.isin(self._selection, rows))
        if rows.size:
            raise self._error(
                int(rows.min()), "it is null or holds a null; filter it out or fill it"
            )

    def result(self) -> Flattened:
        self._refuse_nulls()
        if self._ragged:
            return Flattened(self._dtype, (self._items,), self._values, np.concatenate(self._ends))
        row = self._tensor_shape or [size or 0 for size in self._sizes]
        return Flattened(self._dtype, (self._rows, *row), self._values, None)


class _Starts:
    """Where each row of a chunk begins among the entries at some level of its lists."""

    def __init__(self, first_row: int) -> None:
        self._first_row, self._each = first_row, 1
        self.listed: NDArray[np.int64] | None = None
        """Set where rows differ in their number of entries."""

    def scale(self, size: int) -> None:
        self._each *= size

    def rows_of(self, entries: Any) -> Any:
        if self.listed is None:
            return self._first_row + entries // max(self._each, 1)
        return self._first_row + np.searchsorted(self.listed, entries, "right") - 1

    def ends(self, rows: int) -> NDArray[np.int64]:
        if self.listed is None:
            return np.arange(1, rows + 1, dtype=np.int64) * self._each
        return self.listed[1:]


def _is_tensor(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor"
