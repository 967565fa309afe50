"""Documents of any length, packed or padded; the padding that packing leaves; and start-up."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from suite import checks, corpus, driver
from suite.groups.data import epochs
from suite.libraries.base import Library, Way
from suite.model import Case, Cell, Row, Settings, Target, WrongBytesError

_LENGTH, _BATCH = 2048, 64
_DOCUMENTS, _MANY = 200_000, 10_000_000
_PEER_LAP = 48  # batches; more than a peer's workers can have ready

_SHAPE = f"{_BATCH} rows of {_LENGTH} tokens"
_BATCHED = (
    Row("packed", f"packed documents, {_SHAPE}", "M/s", (Target("speedup", 20),)),
    Row("packed_whole", f"whole documents, packed, {_SHAPE}", "M/s", (Target("speedup", 20),)),
    Row("padded", f"padded documents, up to {_SHAPE}", "M/s", (Target("speedup", None),)),
)
_WASTE = Row("packed_waste", "padding with split=False", "%", (Target("bound", 2),))
_OPEN = Row("documents_open", "ten million documents, to the first packed batch", "ms")
ROWS = (*_BATCHED, _WASTE, _OPEN)


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield a case for each of the library's ways."""
    for row in _BATCHED:
        for way in library.ways_to(row.name):
            measure = partial(_measure, library, way, settings)
            yield Case((row.name,), measure, way.variant, library.role_of(way))
    if library.name == "cudamem":
        yield Case((_WASTE.name,), partial(_measure_waste, library, settings))
        yield Case((_OPEN.name,), partial(_measure_opening, library, settings))


def _corpus(settings: Settings) -> tuple[str, int]:
    count = 300 if settings.smoke else _DOCUMENTS
    return corpus.write(settings.scratch / "corpus", count), count


def _checked_tokens(library: Library, batch: dict[str, Any]) -> int:
    """Check a batch, and return how many of its tokens are not padding."""

    def download(array: Any) -> np.ndarray:
        data = checks.read_device(library.address(array), array.nbytes)
        kind = f"u{array.nbytes // np.prod(array.shape)}"
        return data.view(kind).reshape(tuple(array.shape)).astype(np.int64)

    ids = download(batch["input_ids"])
    within = next(name for name in batch if name.endswith(("position_ids", "positions", "mask")))
    corpus.check(ids, download(batch[within]) > 0)
    return np.count_nonzero(ids)


def _measure(library: Library, way: Way, settings: Settings) -> Iterator[Cell]:
    source, count = _corpus(settings)
    with contextlib.ExitStack() as stack:
        names = library.prepare(way, source=source, n=_BATCH, length=_LENGTH)
        stack.callback(exec, way.reset, names)
        batches = epochs.endless(partial(eval, way.statement, names))
        stack.callback(batches.close)
        ours = library.name.startswith("cudamem")
        lap = len(names["loader"]) if ours else _PEER_LAP
        tokens = sum(_checked_tokens(library, batch) for batch in itertools.islice(batches, lap))
        most = _LENGTH if way.work == "padded" else None
        if ours and tokens != corpus.lengths(count).clip(0, most).sum():
            raise WrongBytesError("an epoch did not have every token")
        seconds = epochs.time_laps(batches, lap, settings)
    # A peer's workers deliver in bursts, so its laps are taken together.
    samples = seconds if ours else [np.mean(seconds)]
    yield library.cell(way.work, way, [tokens / each / 1e6 for each in samples])


def _measure_waste(library: Library, settings: Settings) -> Iterator[Cell]:
    data, (source, count) = library.api.data, _corpus(settings)
    room = _LENGTH * len(data.Packed(data.Documents(source), _LENGTH, split=False))
    yield Cell(
        _WASTE.name, library.name, "", "subject", [100 - 100 * corpus.lengths(count).sum() / room]
    )


def _measure_opening(library: Library, settings: Settings) -> Iterator[Cell]:
    data, count = library.api.data, 1000 if settings.smoke else _MANY
    source = corpus.write(settings.scratch / "many", count, sparse=True)
    for split, variant, role in ((False, "", "subject"), (True, "split=True", "shown")):
        start = time.perf_counter()
        packed = data.Packed(data.Documents(source), _LENGTH, split=split)
        with data.Loader(packed, _BATCH, shuffle=True) as loader:
            next(iter(loader))
            driver.drain()
            yield Cell(
                _OPEN.name, library.name, variant, role, [1e3 * (time.perf_counter() - start)]
            )
