"""Each library's own host copies at every size, alone and with cudamem installed.

A library's rows share one pair of processes, since starting them takes longer than a row.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from suite import checks, driver, machine
from suite.installed import under_cudamem
from suite.libraries import LIBRARIES
from suite.libraries.base import Library, Way
from suite.model import KIB, MIB, Case, Cell, Row, Settings, Target, size_in_words
from suite.programs.base import Program
from suite.timing import scaled, statement_timer
from suite.turns import Variant, take_fixed_turns

# Timed rounds by size. Small copies need many, as 3% of them is a fraction of a microsecond.
_ROUNDS = {
    **{n * KIB: 25 for n in (1, 16, 64, 256)},
    **{MIB: 15, 4 * MIB: 11, 16 * MIB: 7, 64 * MIB: 5},
}
_UPLOAD, _DOWNLOAD = "own_upload", "own_download"


@dataclass(frozen=True)
class _Point:
    library: Library
    way: Way
    nbytes: int
    two_cpus: bool

    @property
    def row(self) -> Row:
        size, call = size_in_words(self.nbytes), f"{self.library.name} {self.way.variant}"
        prefix, suffix = ("copies_2cpus", " with 2 CPUs") if self.two_cpus else ("copies", "")
        name = f"{prefix} {call} {size.replace(' ', '').lower()}".replace(" ", "_")
        title = f"{self.library.name}: {self.way.statement} on {size}{suffix}"
        return Row(name, title, "us", (Target("ratio", 1.03),))


def _points(library: Library, two_cpus: bool) -> list[_Point]:
    ways = library.ways_to(_UPLOAD) + library.ways_to(_DOWNLOAD)
    return [_Point(library, way, nbytes, two_cpus) for way in ways for nbytes in _ROUNDS]


def rows(settings: Settings) -> list[Row]:
    """Return a row for each call and size, with all CPUs and with two."""
    both = itertools.product((False, True), LIBRARIES.values())
    return [point.row for two_cpus, library in both for point in _points(library, two_cpus)]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield the library's case with all CPUs, and the one with two."""
    for held in ({}, {"process": "2 CPUs", "before": machine.hold_to_two_cpus}):
        if points := _points(library, bool(held)):
            names = tuple(point.row.name for point in points)
            measure = partial(_measure, library, points, settings)
            yield Case(names, measure, role="peer", forks=True, **held)


class _Copy:
    """One call at one size."""

    def __init__(self, point: _Point, settings: Settings) -> None:
        self.point, n = point, settings.size(point.nbytes)
        self._a, self._buf = np.ones(n, np.uint8), point.library.device(n)
        self._names = point.library.prepare(point.way, a=self._a, buf=self._buf, drain=driver.drain)
        # From pageable memory, an upload may return before the data has arrived.
        statement = point.way.statement + ("; drain()" if point.way.work == _UPLOAD else "")
        count = 1 if settings.smoke else min(max(8 * MIB // n, 1), 64)
        self._warm_up = statement_timer(statement, self._names, count // 4) if count > 3 else tuple
        self._timer = statement_timer(statement, self._names, count)

    def time(self) -> float:
        self._warm_up()  # the other process has had the CPU's caches, and the GPU
        return self._timer()

    def check(self) -> None:
        """Copy once more, with bytes that no memory holds yet."""
        way, address = self.point.way, self.point.library.address
        if way.work == _UPLOAD:
            checks.randomise(self._a)
            copy = eval(way.statement, self._names)
            checks.expect_device(address(copy), self._a)
        else:
            data = checks.randomise(np.empty_like(self._a))
            checks.write_device(address(self._buf), data)
            checks.expect_host(np.asarray(eval(way.statement, self._names)), data)


class _Sweep(Program):
    """Times the point that the schedule has for each round."""

    one_cpu = False

    def __init__(self, library: Library, schedule: list[_Point], settings: Settings) -> None:
        library.start()
        self._schedule, self._settings = schedule, settings
        self._copy = _Copy(schedule[0], settings)

    def time(self, index: int) -> float:
        if self._copy.point is not self._schedule[index]:
            self._copy.check()
            self._copy = _Copy(self._schedule[index], self._settings)
        machine.move_to_last_cpu()  # cores differ by more than the target allows
        return self._copy.time()

    def check(self) -> None:
        self._copy.check()


def _measure(library: Library, points: list[_Point], settings: Settings) -> Iterator[Cell]:
    factor = 3 if settings.full else 1
    # Each point's first round is its warm-up.
    counts = [1 + (1 if settings.smoke else factor * _ROUNDS[point.nbytes]) for point in points]
    schedule = [point for point, count in zip(points, counts, strict=True) for _ in range(count)]
    make = partial(_Sweep, library, schedule, settings)
    theirs, ours = take_fixed_turns([Variant(make), under_cudamem(make)], settings, len(schedule))
    for outcome, name, role in ((theirs, library.name, "peer"), (ours, "cudamem", "subject")):
        rounds = iter(scaled(outcome.seconds, 1e6))
        for point, count in zip(points, counts, strict=True):
            samples = list(itertools.islice(rounds, count))[1:]
            yield outcome.mark(Cell(point.row.name, name, "", role, samples, point.way.statement))
