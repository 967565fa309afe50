"""A loader's source while it is read: open, in an epoch's order, and up to date with its files."""

from typing import Any

from cudamem.data.base import Source
from cudamem.data.gathering import Gathering
from cudamem.data.ordering import Ordering, ReadAhead
from cudamem.data.owners import hold_memory
from cudamem.data.readers import Ordered
from cudamem.data.storage import Storage
from cudamem.io.arrays import await_downloads


class Reading:
    """Gives batches of up to `batch_size` rows, between `begin` and `end`."""

    def __init__(self, source: Source, ordering: Ordering, batch_size: int) -> None:
        self._source, self._ordering = source, ordering
        self._most_rows = min(batch_size, source._rows)
        self._held: list[object] = []
        self._read_ahead: ReadAhead | None = None
        self._open()
        self._arrange(0, 0)
        self.end()

    def _open(self) -> None:
        source = self._source._current()
        parts = source._all_parts()
        held = [hold_memory(part.array, part.name) for part in parts if part.array is not None]
        if source is not self._source or "storage" not in vars(self):
            files = {part.name: part.identity.size for part in parts if part.identity is not None}
            storage = Storage(sum(files.values()))
            self._readers = source._readers(storage, bool(self._ordering.shuffle))
            self._arrays = [part.array for part in parts if part.array is not None]
            self._tensors = [part for part in parts if part.placement is not None]
            self._source, self.storage = source, storage
        self._held = held

    def begin(self, seed: int, epoch: int) -> None:
        """Take the source as it is now, and keep its memory from being closed."""
        self._open()
        for array in self._arrays:
            await_downloads(array)
        self._arrange(seed, epoch)
        self._read_ahead = self._ordering.read_ahead(self.storage, self._readers, seed, epoch)

    def _arrange(self, seed: int, epoch: int) -> None:
        order, scattered = self._ordering.order(seed, epoch), bool(self._ordering.shuffle)
        self._collators = tuple(
            form.collator(Ordered(reader, order), self._most_rows, scattered)
            for form, reader in zip(self._source._forms, self._readers, strict=True)
        )

    def end(self) -> None:
        """Let their owners close the arrays. Nothing may be gathering."""
        if self._read_ahead is not None:
            self._read_ahead.cancel()
        self._held, self._read_ahead = [], None

    def close(self) -> None:
        """Let go of the files and arrays. Two threads that close a loader may both get here."""
        self._readers, self._arrays, self._tensors, self._collators = [], [], [], ()
        for name in ("storage", "_source"):
            vars(self).pop(name, None)

    def has_moved(self) -> bool:
        """Return whether a tensor has been given other memory since `begin`."""
        return bool(self._tensors) and any(part.has_moved() for part in self._tensors)

    def room_for(self, batches: int) -> int:
        """Return the bytes that some batches take. Padded ones are judged by the first."""
        return Gathering(self.storage, self._collators, [(0, self._most_rows)] * batches).nbytes

    def gathering(self, batches: list[tuple[int, int]]) -> Gathering:
        """Return the work of some batches, each a first position and a count, not yet started."""
        if self._read_ahead is not None:
            for first, count in batches:
                self._read_ahead.cover(first, count)
        return Gathering(self.storage, self._collators, batches)

    def batch_of(self, arrays: list[Any], values: list[int | None]) -> Any:
        """Return the arrays and host values of a Gathering, in the form that the user expects."""
        rest, source = iter(arrays), self._source
        fields = [form.batch(rest, values[number]) for number, form in enumerate(source._forms)]
        return source._batch(iter(fields))
