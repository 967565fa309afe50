"""Pageable copies of every size, beside the plain driver call in the same process."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from suite import checks
from suite.libraries.base import Library
from suite.limits import limit_timers
from suite.model import KIB, MIB, Case, Cell, Row, Settings, Target
from suite.timing import rates, sample, statement_timer

_SIZES = [4 * KIB * 4**step for step in range(9)]


def _points() -> Iterator[tuple[Row, str, int]]:
    for work in ("upload", "download"):
        for n in _SIZES:
            count, unit = (n // MIB, "MiB") if n >= MIB else (n // KIB, "KiB")
            name, title = f"sweep_{work}_{count}{unit.lower()}", f"{work} {count} {unit}"
            yield Row(name, title, "GB/s", (Target("speedup", None, "baseline"),)), work, n


def rows(settings: Settings) -> list[Row]:
    """Return a row for each direction and size."""
    return [row for row, _, _ in _points()]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield cudamem's cases."""
    if library.name == "cudamem":
        for row, work, n in _points():
            measure = partial(_measure, library, row.name, work, settings.size(n), settings)
            yield Case((row.name,), measure)


def _measure(library: Library, row: str, work: str, n: int, settings: Settings) -> Iterator[Cell]:
    (way,) = library.ways_to(work)
    data, buf = checks.random_bytes(n), library.device(n)
    a = data if work == "upload" else np.empty(n, np.uint8)
    names = library.prepare(way, a=a, buf=buf)
    checks.write_device(buf.ptr, data)
    count = 1 if settings.smoke else min(max(16 * MIB // n, 1), 32)
    timers = [
        statement_timer(way.statement, names, count),
        *limit_timers(settings, work, buf.ptr, a.ctypes.data, n, buf.stream.handle, count),
    ]
    ours, *plain = sample(timers, settings, budget=0.04, least=5, warm_up=1)

    if work == "upload":
        checks.poison_device(buf.ptr, n)
        exec(way.statement, names)
        checks.expect_device(buf.ptr, data)
    else:
        checks.poison_host(a)
        exec(way.statement, names)
        checks.expect_host(a, data)
    yield library.cell(row, way, rates(n, ours))
    for seconds in plain:
        yield Cell(row, "driver", "", "baseline", rates(n, seconds))
