"""What the groups need from a library."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from suite import driver
from suite.model import Cell, Role


@dataclass(frozen=True)
class Way:
    """How a library does one kind of work, as source text, so that no wrapper is timed with it.

    The text sees the library's `names()` and what the work involves: `n` (bytes), `buf` (device
    memory) and `a` (a NumPy array). Work that makes something is an expression. A launch passes
    `buf`, `other` and `count` to the kernel in `code`. Loading a file has its `path`. Batches of
    `n` rows come from `source`: `setup` makes the loader, the statement gives one epoch, and
    `reset` ends it. To sleep, `setup` makes `count` `buffers` of `n` bytes, and `reset` wakes them.
    The copies that `cm.install` may take over are expressions that give their destination.
    """

    work: str
    statement: str
    variant: str = ""
    role: Role | None = None  # None: the library's own
    setup: str = ""
    reset: str = ""  # empties a cache between samples, untimed


@dataclass(frozen=True)
class Pool:
    """A cold memory pool. With no `free`, dropping a block frees it."""

    allocate: Callable[[int], Any]
    reserved_high: Callable[[], int]
    close: Callable[[], object]
    free: Callable[[Any], object] | None = None
    exhausted: type[Exception] = MemoryError


class Library:
    """A library under test. Only `installed` and `load` may run before a fork."""

    name: str
    module: str
    role: Role = "peer"
    simulates = False  # whether it runs on cudamem's simulator
    slow_import = False  # whether to fork the shared process from this library's
    host: "Library | None" = None  # see Guest
    ways: tuple[Way, ...] = ()
    pools: tuple[str, ...] = ()  # the variants that `pool` takes

    def installed(self) -> bool:
        """Return whether the library can be found."""
        try:
            return importlib.util.find_spec(self.module) is not None
        except ModuleNotFoundError:
            return False

    def load(self) -> str:
        """Import the library, which must not touch CUDA, and return its version."""
        self.api: Any = importlib.import_module(self.module)
        return str(getattr(self.api, "__version__", "unknown"))

    def start(self) -> None:
        """Get ready to use the GPU in this process."""
        driver.start()

    def names(self) -> dict[str, Any]:
        """Return the global names of the library's ways."""
        raise NotImplementedError

    def device(self, nbytes: int) -> Any:
        """Return new device memory."""
        raise NotImplementedError

    def address(self, memory: Any) -> int:
        """Return the address of the library's device or pinned memory."""
        return memory.ptr

    def pool(self, variant: str, cap: int | None) -> Pool:
        """Return an empty pool that may reserve at most `cap` bytes."""
        raise NotImplementedError

    def ways_to(self, work: str) -> list[Way]:
        """Return the library's ways of doing `work`."""
        return [way for way in self.ways if way.work == work]

    def role_of(self, way: Way) -> Role:
        """Return the role of a way's figures."""
        return way.role or self.role

    def prepare(self, way: Way, **operands: Any) -> dict[str, Any]:
        """Return the names that a way's statement runs with."""
        names = {**self.names(), **operands}
        exec(way.setup, names)
        return names

    def cell(self, row: str, way: Way, samples: list[float], paired: bool = False) -> Cell:
        """Return a way's samples as a cell that quotes its statement."""
        role = self.role_of(way)
        return Cell(row, self.name, way.variant, role, samples, way.statement, paired=paired)


class Guest(Library):
    """A library that fills its host's arrays, forked from the process that imported the host."""

    host: Library

    def installed(self) -> bool:
        """Return whether the library and its host can be found."""
        return super().installed() and self.host.installed()

    def load(self) -> str:
        """Import only the host, since these libraries make no promise to leave CUDA alone."""
        self.host.load()
        folder = Path(importlib.util.find_spec(self.module).origin).parent.parent
        found = sorted(folder.glob(f"{self.module}[-_]*.dist-info"))
        return importlib.metadata.Distribution.at(found[0]).version if found else "unknown"

    def start(self) -> None:
        """Start the host, and import the library."""
        self.host.start()
        self.api = importlib.import_module(self.module)

    def names(self) -> dict[str, Any]:
        """Return the library's module, by its name."""
        return {self.module: self.api}

    def address(self, memory: Any) -> int:
        """Return the address of one of the host's arrays."""
        return self.host.address(memory)
