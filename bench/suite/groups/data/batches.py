"""Shuffled batches of rows, from an array and from a file."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from suite import checks, files
from suite.groups.data import epochs, link
from suite.libraries.base import Library, Way
from suite.model import GIB, KIB, Case, Cell, Row, Settings, Target
from suite.timing import rates

_DATA = 2 * GIB
# For each kind of work: whether the source is a file, and the laps in an epoch.
_WORKS = {
    "batches": (False, 1),
    "batches_from_file": (True, 1),
    "few_batches": (False, 4),
    "tensors_from_file": (True, 1),
}


@dataclass(frozen=True)
class Batching:
    """A shape of rows, how many make a batch, and the share of the link to reach."""

    name: str
    row: tuple[int, ...]
    size: int
    share: float
    tensors: bool = False  # judged as PyTorch tensors from a file, and against the link alone

    def batch(self, settings: Settings) -> tuple[int, ...]:
        """Return a batch's shape."""
        return (self.size // 64 if settings.smoke else self.size, *self.row)

    def source(self, nbytes: int, settings: Settings) -> tuple[int, ...]:
        """Return the shape of as many whole batches as fit into `nbytes`."""
        batch = self.batch(settings)
        return (nbytes // math.prod(batch) * batch[0], *self.row)


RECORDS = Batching("batches_records", (4 * KIB,), 512, 0.6)
_BATCHINGS = (
    Batching("batches_images", (3, 224, 224), 256, 0.75),
    RECORDS,
    Batching("tensors_large_rows", (3, 256, 256), 128, 0.78, tensors=True),
    Batching("tensors_small_rows", (3, 32, 32), 1024, 0.7, tensors=True),
)


def rows() -> list[Row]:
    """Return the rows."""
    return [
        Row(
            b.name,
            f"shuffled {'tensors' if b.tensors else 'batches'}, "
            f"{b.size} rows of {math.prod(b.row) // KIB} KiB",
            "GB/s",
            (Target("speedup", b.share, "limit"), *[Target("speedup", None)] * (not b.tensors)),
        )
        for b in _BATCHINGS
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield a case for each of the library's ways."""
    for batching in _BATCHINGS:
        yield from link.cases(library, [batching.name], settings)
        works = [work for work in _WORKS if work.startswith("tensors") == batching.tensors]
        for way in (way for work in works for way in library.ways_to(work)):
            measure = partial(_measure, library, way, batching, settings)
            yield Case((batching.name,), measure, way.variant, library.role_of(way))


def _measure(library: Library, way: Way, batching: Batching, settings: Settings) -> Iterator[Cell]:
    (from_file, laps), n = _WORKS[way.work], settings.size(_DATA)
    batch, shape = batching.batch(settings), batching.source(n, settings)
    count = shape[0] // batch[0] // laps
    with contextlib.ExitStack() as stack:
        if from_file:
            path = files.npy(settings.scratch / "rows.npy", shape)
            source = str(stack.enter_context(files.short_lived(path)))
            array = np.load(path, mmap_mode="r")
        else:
            source = array = checks.random_bytes(n)[: math.prod(shape)].reshape(shape)
        names = library.prepare(way, source=source, n=batch[0])
        stack.callback(exec, way.reset, names)
        batches = epochs.endless(partial(eval, way.statement, names))
        stack.callback(batches.close)

        on_host = epochs.downloaded(batches, library.address, batch)
        epochs.check_rows(on_host, array.reshape(len(array), -1), count)
        seconds = epochs.time_laps(batches, count, settings, 3 if library.role != "peer" else 2)
    yield library.cell(batching.name, way, rates(count * math.prod(batch), seconds))
