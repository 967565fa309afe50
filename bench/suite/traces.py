"""Finds, reads and replays allocation traces."""

import gc
import itertools
from pathlib import Path
from typing import Any

from suite import driver
from suite.libraries.base import Pool
from suite.model import Trace

FOLDER = Path(__file__).parent.parent / "traces"


def find(others: list[Path]) -> dict[str, Path]:
    """Return the bundled traces and `others`, by name."""
    paths: dict[str, Path] = {}
    for path in [*sorted(FOLDER.glob("*.csv.gz")), *others]:
        name = path.name.removesuffix(".gz").removesuffix(".csv")
        if not path.is_file():
            raise ValueError(f"there is no trace file {path}")
        if name in paths:
            raise ValueError(f"two traces are called {name}; rename {path}")
        paths[name] = path
    return paths


def load(path: Path, tiny: bool) -> Trace:
    """Parse a trace; a `tiny` one keeps only its start, with smaller blocks."""
    from cudamem.cli.trace_reader import read_trace

    events: list[tuple[int, int | None]] = []
    slot_of: dict[str, int] = {}
    slots = live = peak = 0
    for event in itertools.islice(read_trace(path), 200 if tiny else None):
        nbytes = -(-event.nbytes // 32) if tiny else event.nbytes
        if event.op == "alloc":
            slot_of[event.id] = slots
            events.append((slots, nbytes))
            slots += 1
            live += nbytes
            peak = max(peak, live)
        else:
            events.append((slot_of.pop(event.id), None))
            live -= nbytes
    if peak == 0:
        raise ValueError(f"{path} allocates nothing")
    return Trace(events, slots, peak)


def replay(trace: Trace, pool: Pool) -> None:
    """Play a trace, free what it leaves behind even if the pool runs out, and wait."""
    blocks: list[Any] = [None] * trace.slots
    allocate, free = pool.allocate, pool.free
    gc.disable()  # as timeit does: a collection's cost depends on what else is imported
    try:
        for slot, nbytes in trace.events:
            if nbytes is not None:
                blocks[slot] = allocate(nbytes)
            else:
                if free is not None:
                    free(blocks[slot])
                blocks[slot] = None
    finally:
        gc.enable()
        if free is not None:
            for block in blocks:
                if block is not None:
                    free(block)
        blocks.clear()
    driver.drain()
