"""Sources side by side, in a tuple, dict or other container, which each batch takes the form of."""

import os
from collections.abc import Iterator
from typing import Any

from cudamem.data.base import Source
from cudamem.data.nesting import take_apart
from cudamem.data.readers import Reader
from cudamem.data.sources import Rows
from cudamem.data.storage import Storage
from cudamem.data.tables import is_table


class Fields(Source):
    """Equally long sources, and the function that puts their batches into a container."""

    def _open(self, *arguments: Any) -> int:
        (self._put_together,) = arguments
        lengths = [source._rows for source in self._inner]
        if not lengths:
            raise ValueError("a loader needs at least one source")
        if len(set(lengths)) > 1:
            raise ValueError(f"the sources must be equally long, but have {lengths} rows")
        self._forms = tuple(form for source in self._inner for form in source._forms)
        self._row_bytes = sum(source._row_bytes for source in self._inner)
        return lengths[0]

    def _readers(self, storage: Storage, scattered: bool) -> list[Reader]:
        return [reader for each in self._inner for reader in each._readers(storage, scattered)]

    def _batch(self, fields: Iterator[Any]) -> Any:
        return self._put_together(source._batch(fields) for source in self._inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_source, (self._put_together(iter(self._inner)),)


def as_source(given: Any) -> Source:
    """Return the source for what a Loader or a Mix is given. Pickles name this function."""
    whole = (list, Source, os.PathLike, *[type(given)] * is_table(given))
    leaves, put_together = take_apart(given, whole)
    sources = [leaf if isinstance(leaf, Source) else Rows(leaf) for leaf in leaves]
    if leaves and leaves[0] is given:
        len(sources[0])
        return sources[0]
    return Fields()._set_up(sources, put_together)
