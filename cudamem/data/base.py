"""Source, the interface between the loader and whatever it reads; and subsets of any source."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudamem.data.forms import Form
from cudamem.data.orders import Listed, Order, Sliced
from cudamem.data.parts import MAX_ROWS, Part
from cudamem.data.readers import Ordered, Reader
from cudamem.data.storage import Storage

VERSION = 2  # the first is that of `sources.restore`

_S = TypeVar("_S", bound="Source")


class Source:
    """Numbered rows, which a loader can read in any order. `source[indices]` is a subset.

    A source never changes. It is made by `_open` from `_inner` sources and other `_arguments`,
    and that is also how it is made again when its files change, and when it is unpickled.
    """

    _inner: "tuple[Source, ...]" = ()
    _arguments: tuple[Any, ...] = ()
    _parts: Sequence[Part] = ()
    """The files and arrays that it reads itself."""
    _forms: tuple[Form, ...] = ()
    """One for each of its readers."""
    _row_bytes: int
    """What a row takes in storage, on average."""

    # `_open` assigns over this, last of all.
    @cached_property
    def _rows(self) -> int:
        raise ValueError(f"this {type(self).__name__} was never initialised")

    def _open(self, *arguments: Any) -> int:
        """Set the attributes above, given `_inner`, and return the number of rows."""
        raise NotImplementedError

    def _readers(self, storage: Storage, scattered: bool) -> list[Reader]:
        """Open its rows for native threads, which will read them `scattered` or in order."""
        raise NotImplementedError

    def _batch(self, fields: Iterator[Any]) -> Any:
        """Return a batch as the user sees it, taking a field for each of its forms."""
        return next(fields)

    def _choices(self) -> tuple[Any, ...]:
        """Return what decides which stored rows it has where, as numbers and integer arrays."""
        return ()

    def _set_up(self: _S, inner: "Sequence[Source]", *arguments: Any) -> _S:
        if "_rows" in vars(self):  # others may rely on its length
            raise TypeError(f"this {type(self).__name__} is already initialised")
        for each in inner:
            len(each)
        self._inner, self._arguments = tuple(inner), arguments
        rows = self._open(*arguments)
        if rows > MAX_ROWS:
            raise ValueError(f"a source cannot have {rows} rows; the limit is {MAX_ROWS}")
        self._rows = rows
        return self

    def _all_parts(self) -> list[Part]:
        found = [*self._parts, *(part for each in self._inner for part in each._all_parts())]
        return list(dict.fromkeys(found))

    def _is_stale(self) -> bool:
        return any(part.is_stale() for part in self._parts)

    def _current(self) -> "Source":
        """Return it, or one like it over its files and tensors as they are now; or raise."""
        inner = tuple(each._current() for each in self._inner)
        if inner == self._inner and not self._is_stale():
            return self
        try:
            fresh = type(self).__new__(type(self))._set_up(inner, *self._arguments)
        except ValueError as error:
            raise ValueError(f"a source has changed since it was made. {error}") from None
        if (fresh._rows, fresh._forms) != (self._rows, self._forms):
            parts = self._all_parts()
            raise next((part for part in parts if part.is_stale()), parts[0]).error(
                f"it has been replaced since it was opened, and {self._summary()} "
                f"have become {fresh._summary()}; make a new source and loader"
            )
        return fresh

    @cached_property
    def _digest(self) -> str:
        """Tells apart sources that arrange the same files differently. Empty for the plain one."""
        choices, inner = self._choices(), [each._digest for each in self._inner]
        return digest(*choices, *inner) if choices or any(inner) else ""

    def _form(self) -> Form:
        len(self)
        if len(set(self._forms)) > 1:
            raise ValueError(f"its fields differ in dtype or shape: {self._summary()}")
        return self._forms[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of a batch, in the machine's byte order."""
        return self._form().dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of one row, with None for a length that varies. `len` counts the rows."""
        return self._form().shape

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, rows: slice | ArrayLike) -> "Subset":
        """Return the rows that a slice, an array of indices or a mask picks. None is copied."""
        return Subset(self, rows)

    def _summary(self) -> str:
        return f"{self._rows} x {', '.join(map(repr, dict.fromkeys(self._forms)))}"

    def __repr__(self) -> str:
        if "_rows" not in vars(self):
            return f"<{type(self).__name__}, not initialised>"
        first, *rest = self._all_parts()
        where = repr(first.origin) if isinstance(first.origin, str) else first.kind
        more = f" and {len(rest)} more" if rest else ""
        return f"<{type(self).__name__}: {self._summary()}, from {where}{more}>"

    def _pickled_arguments(self) -> tuple[Any, ...]:
        return self._arguments

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self._rows
        return restore, (VERSION, type(self), self._inner, self._pickled_arguments(), rows)


class Subset(Source):
    """Some rows of another source, in any order. `source[rows]` makes one."""

    def __init__(self, source: Source, rows: slice | ArrayLike) -> None:
        self._set_up([source], _picked(rows, len(source)))

    def _open(self, *arguments: Any) -> int:
        (source,), (self._picked,) = self._inner, arguments
        self._forms, self._row_bytes = source._forms, source._row_bytes
        return len(self._picked)

    def _readers(self, storage: Storage, scattered: bool) -> list[Reader]:
        picked = self._picked
        order: Order
        if isinstance(picked, range):
            order = Sliced(len(picked), picked.start, picked.step)
            scattered = scattered or picked.step != 1
        else:
            order, scattered = Listed(len(picked), picked), True
        return [Ordered(each, order) for each in self._inner[0]._readers(storage, scattered)]

    def _batch(self, fields: Iterator[Any]) -> Any:
        return self._inner[0]._batch(fields)

    def _choices(self) -> tuple[Any, ...]:
        picked = self._picked
        return (picked.start, picked.step) if isinstance(picked, range) else (picked,)


def _picked(given: Any, rows: int) -> range | NDArray[np.int64]:
    if isinstance(given, slice):
        picked = range(rows)[given]
        return picked if len(picked) > 1 else range(picked.start, picked.start + len(picked))
    indices = np.asarray(None if isinstance(given, tuple) else given)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iub"):
        found = f"{indices.ndim}-d {indices.dtype}" if indices.ndim else type(given).__name__
        raise TypeError(
            f"a source takes a slice, or a flat array of indices or of booleans, not {found}; "
            "source[[i]] has just row i, and a Loader reads it"
        )
    if indices.dtype.kind == "b":
        if len(indices) != rows:
            raise IndexError(f"a mask of {len(indices)} does not fit a source of {rows} rows")
        return np.flatnonzero(indices).astype(np.int64)
    if indices.size and not -rows <= int(indices.min()) <= int(indices.max()) < rows:
        place = int(indices.argmax() if int(indices.max()) >= rows else indices.argmin())
        raise IndexError(
            f"index {indices[place]}, at position {place}, is out of range for {rows} rows"
        )
    picked_rows = indices.astype(np.int64)  # a copy, which the user cannot change
    picked_rows[picked_rows < 0] += rows
    return picked_rows


def digest(*values: Any) -> str:
    """Return a short name for some numbers, texts and contiguous arrays."""
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(value.data if isinstance(value, np.ndarray) else f"{value},".encode())
    return hashed.hexdigest()[:16]


def require_rows(source: _S, rows: int) -> _S:
    """Return a source that has been unpickled, unless its length has changed."""
    if source._rows != rows:
        raise ValueError(f"{source!r} had {rows} rows when it was pickled; its files have changed")
    return source


def restore(version: int, *fields: Any) -> Source:
    """Open a pickled source again. Pickles name this function by its path, so both must stay."""
    if version != VERSION:
        raise ValueError(f"this source was pickled in format {version}; it needs a newer cudamem")
    kind, inner, arguments, rows = fields
    source: Source = kind.__new__(kind)._set_up(inner, *arguments)
    return require_rows(source, rows)
