"""cudamem as the allocator of a program that knows nothing of it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

from suite.programs.base import Program
from suite.turns import Variant


def _install(*libraries: str) -> None:
    import_module("cudamem").install(*libraries)


def peak_reserved() -> int:
    """Return the most that cudamem's pool has held, or raise if the program went around it."""
    if reserved := import_module("cudamem").get_pool().stats().reserved_high:
        return reserved
    raise RuntimeError("the program took nothing from cudamem's pool")


def under_cudamem(make: Callable[[], Program], *libraries: str) -> Variant:
    """Return a program's variant that calls `cm.install(*libraries)` first."""
    return Variant(make, partial(_install, *libraries), peak_reserved)
