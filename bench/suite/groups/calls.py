"""What one call from Python costs."""

import ctypes
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from suite import checks
from suite.libraries.base import Library, Way
from suite.limits import limit_timers
from suite.model import KIB, MIB, Case, Cell, Row, Settings, Target
from suite.timing import Timer, sample, scaled, statement_timer

_ALLOCATIONS = ("allocate", "allocate_pinned")
# The driver's launch queue holds about a thousand entries, and a call may add two.
_QUEUED_BATCH = 256
_BATCH = 4096


def rows(settings: Settings) -> list[Row]:
    """Return the rows; each is named after its work."""

    def row(name: str, title: str, target: Target) -> Row:
        return Row(name, title, "ns", (target,))

    return [
        row("allocate", "allocate and free 1 MiB", Target("speedup", 4)),
        row("allocate_pinned", "the same, pinned and cached", Target("speedup", 3)),
        row("memset", "queue a 4 KiB memset", Target("within", 200, "limit")),
        row("pinned_upload", "queue a 4 KiB pinned upload", Target("speedup", 2.4)),
        row("from_host", "new buffer from a 4 KiB array", Target("speedup", 2.5)),
        row("array_interface", "__cuda_array_interface__", Target("speedup", 1.5)),
        row("dlpack", "__dlpack__()", Target("speedup", 1.5)),
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield a case for each of the library's ways."""
    for row in rows(settings):
        for way in library.ways_to(row.name):
            measure = partial(_measure, library, way, settings)
            yield Case((row.name,), measure, way.variant, way.role or library.role)


def _check(library: Library, way: Way, names: dict[str, Any]) -> None:
    n, buf = names["n"], library.address(names["buf"])
    checks.poison_device(buf, n)
    # Fresh data, because a recycled block still holds the last copy.
    data = checks.randomise(names["a"])
    if "pin" in names:
        ctypes.memmove(library.address(names["pin"]), data.ctypes.data, n)
    result = eval(way.statement, names)
    if way.work == "memset":
        checks.expect_device(buf, np.ones(n, np.uint8))
    elif way.work == "pinned_upload":
        checks.expect_device(buf, data)
    elif way.work == "from_host":
        checks.expect_device(library.address(result), data)
    elif way.work == "allocate_pinned":
        checks.expect_pinned(library.address(result), n)
    elif way.work == "array_interface" and result["data"][0] != buf:
        raise RuntimeError("the array interface gives another address")


def _limit(work: str, names: dict[str, Any], count: int, settings: Settings) -> list[Timer]:
    # On cudamem's stream and memory, since the driver's cost differs from process to process.
    buf, n = names["buf"], names["n"]
    stream = buf.stream.handle
    if work == "memset":
        return limit_timers(settings, "queue_memset", buf.ptr, n, stream, count)
    if work in ("pinned_upload", "from_host"):
        host = names["pin"].ptr if work == "pinned_upload" else names["a"].ctypes.data
        return limit_timers(settings, "queue_upload", buf.ptr, host, n, stream, count)
    return []


def _measure(library: Library, way: Way, settings: Settings) -> Iterator[Cell]:
    n = MIB if way.work in _ALLOCATIONS else 4 * KIB
    count = _BATCH if way.work in (*_ALLOCATIONS, "array_interface") else _QUEUED_BATCH
    count = 3 if settings.smoke else count
    names = library.prepare(
        way,
        n=n,
        a=np.empty(n, np.uint8),
        buf=library.device(n),
        **({"pin": library.pinned(n)} if way.work == "pinned_upload" else {}),
    )
    _check(library, way, names)
    timers = [statement_timer(way.statement, names, count)]
    if library.role == "subject":
        timers += _limit(way.work, names, count, settings)
    ours, *limits = sample(timers, settings, budget=0.08 * len(timers), least=9, warm_up=2)
    _check(library, way, names)
    yield library.cell(way.work, way, scaled(ours, 1e9))
    for seconds in limits:
        yield Cell(way.work, "driver", "", "limit", scaled(seconds, 1e9))
