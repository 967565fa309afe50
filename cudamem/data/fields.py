"""A loader's sources, side by side, kept up to date with their files and arrays."""

import os
from typing import Any

from cudamem.data.columns import Column, Source
from cudamem.data.nesting import take_apart
from cudamem.data.owners import hold_memory
from cudamem.data.sources import Rows
from cudamem.data.storage import Storage
from cudamem.io.arrays import await_downloads


class Fields:
    """One source, or a tuple or dict of equally long ones. Read between `hold` and `release`."""

    def __init__(self, given: Any, shuffled: bool) -> None:
        leaves, self._put_together = take_apart(given, (list, Source, os.PathLike))
        self._sources = [leaf if isinstance(leaf, Source) else Rows(leaf) for leaf in leaves]
        lengths = [len(source) for source in self._sources]
        if not lengths:
            raise ValueError("a loader needs at least one source")
        if len(set(lengths)) > 1:
            raise ValueError(f"the sources must be equally long, but have {lengths} rows")
        self.rows = lengths[0]
        self._widths = [len(source._columns) for source in self._sources]
        self._shuffled = shuffled
        self._held: list[object] = []
        self._open()
        self.release()

    def _open(self) -> None:
        sources = [
            source._reopened() if any(part.is_stale() for part in source._parts) else source
            for source in self._sources
        ]
        parts = [part for source in sources for part in source._parts]
        held = [hold_memory(part.array, part.name) for part in parts if part.array is not None]
        if sources != self._sources or "storage" not in vars(self):
            self.columns: list[Column] = [column for each in sources for column in each._columns]
            self.storage = Storage(self.columns, self._shuffled)
            self._tensors = [part for part in parts if part.placement is not None]
            self._sources = sources
        self._held = held

    def hold(self) -> None:
        """Take the sources as they are now, and keep their memory from being closed."""
        self._open()
        for source in self._sources:
            for part in source._parts:
                if part.array is not None:
                    await_downloads(part.array)

    def release(self) -> None:
        """Let their owners close them. Nothing may be reading."""
        self._held = []

    def close(self) -> None:
        """Let go of the files and arrays."""
        self._sources, self._tensors, self.columns = [], [], []
        del self.storage

    def have_moved(self) -> bool:
        """Return whether a tensor has been given other memory since `hold`."""
        return bool(self._tensors) and any(part.has_moved() for part in self._tensors)

    def batch_of(self, arrays: list[Any]) -> Any:
        """Return one array for each column in the form that the sources were given in."""
        rest = iter(arrays)
        return self._put_together(
            next(rest) if width == 1 else tuple([next(rest) for _ in range(width)])
            for width in self._widths
        )
