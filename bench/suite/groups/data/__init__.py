"""Files, checkpoints and shuffled batches on their way to the GPU."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from suite.groups.data import batches, blocks, documents, loading, scale, tokens
from suite.libraries.base import Library
from suite.model import Case, Cell, Row, Settings

_THREADED = ("load_npy", "batches_images", "batches_records")
_THREADS = (2, 4, 8)


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    main = [*loading.rows(), *batches.rows()]
    threaded = [
        Row(f"{row.name}_threads", f"{row.title}, with fewer threads", row.unit)
        for row in main
        if row.name in _THREADED
    ]
    return [*main, *threaded, tokens.ROW, *documents.ROWS, blocks.ROW, *scale.ROWS]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield the library's cases."""
    main = [*loading.cases(library, settings), *batches.cases(library, settings)]
    yield from main
    yield from documents.cases(library, settings)
    if library.name == "cudamem":
        yield Case((tokens.ROW.name,), partial(tokens.measure, library, settings))
        yield Case((blocks.ROW.name,), partial(blocks.measure, library, settings))
        judged = [case for case in main if case.role == "subject" and case.rows[0] in _THREADED]
        yield from (_with_threads(case, threads) for threads in _THREADS for case in judged)
        yield from scale.cases(library, settings)


def _with_threads(case: Case, threads: int) -> Case:
    """Return a case of cudamem's again, in a process that limits its threads."""
    row, variant = f"{case.rows[0]}_threads", f"{threads} threads"

    def measure() -> list[Cell]:
        return [replace(cell, row=row, variant=variant, role="shown") for cell in case.measure()]

    limit = partial(os.environ.update, CUDAMEM_THREADS=str(threads))
    return Case((row,), measure, variant, "shown", process=variant, before=limit)
