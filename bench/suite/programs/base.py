"""What taking turns needs from a program."""

import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from suite import driver
from suite.timing import statement_timer


class Program:
    """Work in short rounds. The constructor runs beside the other variants', and rounds alone."""

    tolerance = 0.0  # how far results may differ between two runs, relative to their size
    one_cpu = True  # whether the variants are all held to the same CPU

    def reset(self) -> None:
        """Get ready for a round, untimed."""

    def step(self, index: int) -> None:
        """Queue the work of round `index`."""
        raise NotImplementedError

    def results(self) -> Sequence[float]:
        """Return numbers that depend on all of the last round's work."""
        return ()

    def check(self) -> None:
        """Raise if the last round left wrong bytes."""

    def reserved(self) -> int:
        """Return the most bytes that the library's own allocator has held."""
        return 0

    def time(self, index: int) -> float:
        """Return a round's seconds, from an idle device to an idle device."""
        self.reset()
        driver.drain()
        started = time.perf_counter()
        self.step(index)
        driver.drain()
        return time.perf_counter() - started


class Call(Program):
    """One statement, `count` times a round."""

    def __init__(self, statement: str, count: int, **names: Any) -> None:
        self._warm_up = statement_timer(statement, names, count // 8)
        self._timer = statement_timer(statement, names, count)
        self._warm_up()

    def time(self, index: int) -> float:
        """Return the seconds for one call."""
        self._warm_up()  # the other processes have had the CPU's caches
        return self._timer()


def make_program(module: str, name: str, *arguments: Any) -> Program:
    """Set up a program from this package. Its module, and so its library, is imported only now."""
    return getattr(import_module(f"suite.programs.{module}"), name)(*arguments)
