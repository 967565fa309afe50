"""The suite's vocabulary: a table has rows, a case measures cells, and a target judges a row."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

KIB, MIB, GIB = 2**10, 2**20, 2**30

# subject:  cudamem's figure, the one that is judged
# peer:     a call that the row's target was set against
# extra:    another peer or a faster setting; earns a second verdict when it beats every peer
# limit:    the raw driver at its best
# baseline: the plain way of doing the same work
# shown:    for information only, such as a call on bare addresses that keeps nothing alive
Role = Literal["subject", "peer", "extra", "limit", "baseline", "shown"]


def is_rate(unit: str) -> bool:
    """Return whether a unit is a rate rather than a cost."""
    return unit.endswith("/s")


def size_in_words(nbytes: int) -> str:
    """Return a whole number of KiB, MiB or GiB, such as "64 KiB"."""
    units = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
    return next(f"{nbytes // n} {unit}" for n, unit in units if nbytes >= n)


@dataclass(frozen=True)
class Trace:
    """A program's allocations as (slot, nbytes) events; nbytes is None where a slot is freed."""

    events: list[tuple[int, int | None]]
    slots: int
    peak_live: int


@dataclass
class Settings:
    """What the command line decided. A trace is None unless a chosen row needs it."""

    smoke: bool = False
    full: bool = False
    simulated: bool = False
    timeout: float = 40
    traces: dict[str, Trace | None] = field(default_factory=dict)
    limits: Path | None = None
    scratch: Path | None = None  # a folder that goes when the run ends

    def size(self, nbytes: int) -> int:
        """Return `nbytes`, or a tiny stand-in for a smoke run."""
        return min(nbytes, 4 * MIB) if self.smoke else nbytes


@dataclass(frozen=True)
class Target:
    """A comparison of a row's subject with the best of the cells that `against` names.

    speedup  at least `threshold` times as good as the reference
    ratio    subject over reference is at most `threshold`
    rounded  subject minus reference, both rounded to two decimals, is at most `threshold`
    bound    at least as good as `threshold` itself; there is no reference
    """

    kind: Literal["speedup", "ratio", "rounded", "bound"]
    threshold: float | None  # None: report the figure and judge nothing
    against: str = "peer"  # a role, or a cell's name


@dataclass(frozen=True)
class Row:
    """One line of the table."""

    name: str
    title: str
    unit: str
    targets: tuple[Target, ...] = ()
    trace: str | None = None

    @property
    def more_is_better(self) -> bool:
        """Whether the unit is a rate rather than a cost."""
        return is_rate(self.unit)


@dataclass
class Cell:
    """One library's samples for one row, or the reason why there are none."""

    row: str
    library: str
    variant: str
    role: Role
    samples: list[float] = field(default_factory=list)
    note: str = ""
    error: str = ""
    wrong_bytes: bool = False
    paired: bool = False  # took turns with the row's subject, so their samples match one to one

    def __post_init__(self) -> None:
        self.samples = [float(sample) for sample in self.samples]  # JSON refuses NumPy's

    @property
    def name(self) -> str:
        """The library and its variant."""
        return f"{self.library} {self.variant}".strip()

    @property
    def median(self) -> float | None:
        """The cell's figure, if it has one."""
        return statistics.median(self.samples) if self.samples else None


@dataclass(frozen=True)
class Case:
    """A measurement, run in a child process. If it fails, each of `rows` gets an error cell."""

    rows: tuple[str, ...]
    measure: Callable[[], Iterable[Cell]]
    variant: str = ""
    role: Role = "subject"
    process: str = ""  # cases of a group that share this name share a process
    forks: bool = False  # starts processes of its own, so its process must not touch CUDA
    before: Callable[[], object] = tuple  # sets its process up, before that touches CUDA


class WrongBytesError(Exception):
    """A copy or fill left other bytes than it should have."""
