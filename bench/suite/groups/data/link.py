"""The pinned link, as the limit of every row that feeds the GPU."""

from collections.abc import Iterator
from functools import partial

from suite import driver
from suite.groups.transfers import link_timer
from suite.libraries.base import Library
from suite.libraries.raw import LINKS, RawDriver
from suite.model import GIB, Case, Cell, Settings
from suite.programs.base import Program
from suite.timing import rates, sample

WAY = LINKS["upload"]


class Link(Program):
    """A pinned upload, to take turns with other ways of feeding the GPU."""

    one_cpu = False

    def __init__(self, nbytes: int) -> None:
        driver.start()
        self._timer = link_timer(WAY, nbytes)

    def time(self, index: int) -> float:
        """Return the seconds for one upload."""
        return self._timer()


def cases(library: Library, rows: list[str], settings: Settings) -> Iterator[Case]:
    """Yield a case for each row, to run in cudamem's process while no loader is at work."""
    if library.name == "cudamem":
        for row in rows:
            yield Case((row,), partial(_measure, row, settings), "link", "limit")


def _measure(row: str, settings: Settings) -> Iterator[Cell]:
    n = settings.size(GIB)
    (seconds,) = sample([link_timer(WAY, n)], settings, budget=0)
    yield RawDriver().cell(row, WAY, rates(n, seconds))
