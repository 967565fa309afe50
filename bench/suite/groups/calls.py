"""What one call from Python costs.

A CPU's speed may change from second to second, so the libraries share a process and take turns.
`cases` is the fallback, for whatever that process did not measure.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from suite import checks, driver, empty_kernel
from suite.isolation import explain
from suite.libraries.base import Library, Way
from suite.limits import limit_timers
from suite.model import KIB, MIB, Case, Cell, Row, Settings, Target
from suite.timing import Timer, sample, scaled, statement_timer

_ALLOCATIONS = ("allocate", "allocate_pinned")
_QUEUED = ("from_host", "launch")
# The driver's launch queue holds about a thousand entries, and a call may add two.
_QUEUED_BATCH = 256
_BATCH = 1024
_WINDOW = 0.5  # seconds for a row


def rows(settings: Settings) -> list[Row]:
    """Return the rows; each is named after its work."""

    def row(name: str, title: str, target: Target) -> Row:
        return Row(name, title, "ns", (target,))

    return [
        row("allocate", "allocate and free 1 MiB", Target("speedup", 4)),
        row("allocate_pinned", "the same, pinned and cached", Target("speedup", 3)),
        row("from_host", "new buffer from a 4 KiB array", Target("speedup", 2.5)),
        row("launch", "launch an empty kernel with three arguments", Target("speedup", 1)),
        row("array_interface", "__cuda_array_interface__", Target("speedup", 1.5)),
        row("dlpack", "__dlpack__()", Target("speedup", 1.5)),
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield a case for each of the library's ways."""
    for row in rows(settings):
        for way in library.ways_to(row.name):
            run = partial(measure, [(library, way)], settings)
            yield Case((row.name,), run, way.variant, library.role_of(way))


def _check(library: Library, way: Way, names: dict[str, Any]) -> None:
    n, buf = names["n"], library.address(names["buf"])
    checks.poison_device(buf, n)
    # Fresh data, because a recycled block still holds the last copy.
    data = checks.randomise(names["a"])
    result = eval(way.statement, names)
    if way.work == "from_host":
        checks.expect_device(library.address(result), data)
    elif way.work == "allocate_pinned":
        checks.expect_pinned(library.address(result), n)
    elif way.work == "array_interface" and result["data"][0] != buf:
        raise RuntimeError("the array interface gives another address")


def _limit(work: str, names: dict[str, Any], count: int, settings: Settings) -> list[Timer]:
    # On cudamem's stream and memory, since the driver's cost differs from process to process.
    buf, n = names["buf"], names["n"]
    stream = buf.stream.handle
    if work == "from_host":
        host = names["a"].ctypes.data
        return limit_timers(settings, "queue_upload", buf.ptr, host, n, stream, count)
    if work == "launch":
        arguments = names["kernel"].handle, buf.ptr, names["other"].ptr, stream, count
        return limit_timers(settings, "queue_launch", *arguments)
    return []


def _attempt(cell: Cell, step: Callable[..., Any], *arguments: Any) -> Any:
    """Take a step unless the cell has failed, and put an error into the cell."""
    if not cell.error:
        try:
            return step(*arguments)
        except Exception as error:
            cell.error, cell.wrong_bytes = explain(error)
    return None


def _prepare(library: Library, way: Way) -> dict[str, Any]:
    n = MIB if way.work in _ALLOCATIONS else 4 * KIB
    operands = {"n": n, "a": np.empty(n, np.uint8), "buf": library.device(n)}
    if way.work == "launch":
        # The peers would pass a Python int as eight bytes.
        operands.update(other=library.device(n), count=np.int32(n), code=empty_kernel)
    names = library.prepare(way, **operands)
    _check(library, way, names)
    return names


def measure(ways: list[tuple[Library, Way]], settings: Settings) -> list[Cell]:
    """Time ways of doing the same work in turns. One that raises costs only its own cell."""
    cells: list[Cell] = []
    timers: list[Timer] = []
    last_checks = []
    paired = any(library.role_of(way) == "subject" for library, way in ways)
    for library, way in ways:
        count = 3 if settings.smoke else _QUEUED_BATCH if way.work in _QUEUED else _BATCH
        cell = library.cell(way.work, way, [], paired)
        names = _attempt(cell, _prepare, library, way) or {}
        driver.drain()  # raises if the context is lost, which is not the next way's fault
        cells.append(cell)
        timers.append(statement_timer(way.statement, names, count))
        last_checks.append(partial(_attempt, cell, _check, library, way, names))
        if cell.role == "subject" and not cell.error:
            for limit in _limit(way.work, names, count, settings):
                cells.append(Cell(way.work, "driver", "", "limit", paired=True))
                timers.append(limit)
    turns = [partial(_attempt, *pair) for pair in zip(cells, timers, strict=True)]
    budget = _WINDOW if len(ways) > 1 else 0.08 * len(turns)
    samples = sample(turns, settings, budget=budget, least=9, warm_up=2)
    for check in last_checks:
        check()
        driver.drain()
    for cell, seconds in zip(cells, samples, strict=True):
        cell.samples = [] if cell.error else scaled(seconds, 1e9)
    return cells
