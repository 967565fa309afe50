"""Takes one library through the chosen rows.

A process imports the library without touching CUDA, and forks a child for each group or trace. So
each starts with a fresh context and an empty pool, yet the import is paid for once.
"""

import sys
import time
from collections.abc import Iterator
from functools import partial

from suite.groups import GROUPS
from suite.isolation import ChildError, in_child
from suite.libraries.base import Library
from suite.model import Case, Cell, Row, Settings

IMPORT_TIMEOUT = 120


def _failure(library: Library, case: Case, error: ChildError) -> list[Cell]:
    cause = {"error": str(error), "wrong_bytes": error.wrong_bytes}
    return [Cell(row, library.name, case.variant, case.role, **cause) for row in case.rows]


def _measure(library: Library, cases: list[Case]) -> Iterator[list[Cell]]:
    library.start()
    yield []
    for case in cases:
        yield list(case.measure())


def run_cases(library: Library, cases: list[Case], timeout: float) -> Iterator[list[Cell]]:
    """Yield each case's cells, going on in a new process after a failure, which may be sticky."""
    waiting = list(cases)
    while waiting:
        started = False
        try:
            for cells in in_child(partial(_measure, library, list(waiting)), timeout):
                if started:
                    waiting.pop(0)
                    yield cells
                started = True
        except ChildError as error:
            for case in waiting[: 1 if started else None]:
                waiting.remove(case)
                yield _failure(library, case, error)


def _batches(
    library: Library, rows: dict[str, list[Row]], settings: Settings
) -> dict[str, list[Case]]:
    batches: dict[str, list[Case]] = {}
    for group, members in rows.items():
        names = {row.name for row in members}
        for case in GROUPS[group].cases(library, settings):
            if names.intersection(case.rows):
                batches.setdefault(f"{group} {case.process}".strip(), []).append(case)
    return batches


def run_library(
    library: Library, rows: dict[str, list[Row]], settings: Settings
) -> tuple[str, list[Cell]]:
    """Return a library's version and cells; a peer that is not installed has no cells."""
    batches = _batches(library, rows, settings)
    if not batches:
        return "", []
    if library.name != "cudamem" and not library.installed():
        return "not installed", []

    def produce() -> Iterator[str | list[Cell]]:
        marks = [time.perf_counter()]
        yield library.load()
        marks.append(time.perf_counter())
        for cases in batches.values():
            yield from run_cases(library, cases, settings.timeout)
            marks.append(time.perf_counter())
        if not settings.smoke:
            spans = zip(["import", *batches], marks, marks[1:], strict=False)
            spent = ", ".join(f"{name} {end - start:.1f}" for name, start, end in spans)
            print(f"{library.name} took (s): {spent}", file=sys.stderr)

    waiting = [case for cases in batches.values() for case in cases]
    version, cells = "", []
    try:
        items = in_child(produce, IMPORT_TIMEOUT + 2 * settings.timeout)
        version = next(items)
        for item in items:
            waiting.pop(0)
            cells += item
    except ChildError as error:
        cells += [cell for case in waiting for cell in _failure(library, case, error)]
    return version, cells
