"""Pageable copies of every size, taking turns with the plain driver call in the same process."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from suite import checks, machine
from suite.libraries.base import Library
from suite.limits import limit_timers
from suite.model import GIB, KIB, MIB, Case, Cell, Row, Settings, Target, size_in_words
from suite.timing import Timer, rates, sample, statement_timer

_SEAMS = [36 * KIB, 196 * KIB]  # just past where the engine changes its way, and weakest
_SIZES = sorted([4 * KIB * 4**step for step in range(11)] + _SEAMS)
_LARGE = GIB  # from here on, the plain call is too slow for more than a sample or two
_WINDOW = 0.12  # seconds for a row
_PLAIN = {
    # From pageable memory, this may return before the data has landed.
    "upload": "cuMemcpyHtoD(address, a, n); cuStreamSynchronize(stream)",
    "download": "cuMemcpyDtoH(a, address, n)",
}


@dataclass(frozen=True)
class _Point:
    work: str
    nbytes: int
    two_cpus: bool

    @property
    def row(self) -> Row:
        size = size_in_words(self.nbytes)
        prefix, suffix = ("sweep_2cpus", " with 2 CPUs") if self.two_cpus else ("sweep", "")
        return Row(
            f"{prefix}_{self.work}_{size.replace(' ', '').lower()}",
            f"{self.work} {size}{suffix}",
            "GB/s",
            (Target("speedup", 1, "baseline"),),
        )


_POINTS = [_Point(work, n, two) for two in (False, True) for work in _PLAIN for n in _SIZES]


def rows(settings: Settings) -> list[Row]:
    """Return a row for each direction and size, with all CPUs and with two."""
    return [point.row for point in _POINTS]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield cudamem's cases."""
    if library.name == "cudamem":
        two_cpus = {"process": "2 CPUs", "before": machine.hold_to_two_cpus}
        for point in _POINTS:
            held = two_cpus if point.two_cpus else {}
            yield Case((point.row.name,), partial(_measure, library, point, settings), **held)


def _plain_names(buf: Any, a: np.ndarray) -> dict[str, Any]:
    cu = importlib.import_module("cuda.bindings.driver")
    return {
        **{f: getattr(cu, f) for f in ("cuMemcpyHtoD", "cuMemcpyDtoH", "cuStreamSynchronize")},
        "address": cu.CUdeviceptr(buf.ptr),
        "stream": cu.CUstream(buf.stream.handle),
        "a": a,
        "n": a.nbytes,
    }


def _check(work: str, copy: Timer, buf: Any, a: np.ndarray, data: np.ndarray) -> None:
    if work == "upload":
        checks.poison_device(buf.ptr, buf.nbytes)
        copy()
        checks.expect_device(buf.ptr, data)
    else:
        checks.poison_host(a)
        copy()
        checks.expect_host(a, data)


def _measure(library: Library, point: _Point, settings: Settings) -> Iterator[Cell]:
    row, work, n = point.row.name, point.work, settings.size(point.nbytes)
    large = point.nbytes >= _LARGE
    data, buf = checks.random_bytes(n), library.device(n)
    a = data if work == "upload" else np.empty(n, np.uint8)
    if work == "download":
        checks.write_device(buf.ptr, data)

    (way,) = library.ways_to(work)
    count = 1 if settings.smoke else min(max(16 * MIB // n, 1), 32)
    cells = [library.cell(row, way, [], paired=True)]
    timers = [statement_timer(way.statement, library.prepare(way, a=a, buf=buf), count)]
    if not settings.simulated:  # cuda-bindings opens only the real driver
        cells.append(Cell(row, "driver", "", "baseline", note=_PLAIN[work], paired=True))
        timers.append(statement_timer(_PLAIN[work], _plain_names(buf, a), count))
    if not large:
        for bare in limit_timers(
            settings, work, buf.ptr, a.ctypes.data, n, buf.stream.handle, count
        ):
            cells.append(Cell(row, "driver", "from C", "shown", paired=True))
            timers.append(bare)

    for timer in timers[: 1 if large else None]:
        _check(work, timer, buf, a, data)  # also the warm-up
    least = 1 if point.nbytes > _LARGE else 2 if large else 5
    samples = sample(timers, settings, budget=_WINDOW, least=least)
    if not large:
        _check(work, timers[0], buf, a, data)  # a race may need warm threads
    for cell, seconds in zip(cells, samples, strict=True):
        cell.samples = rates(n, seconds)
        yield cell
