"""Whether an upload on one stream runs beside work on another."""

import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np

from suite import checks
from suite.libraries.base import Library
from suite.model import GIB, Case, Cell, Row, Settings, Target
from suite.timing import function_timer, sample, scaled

_MOST_FILLS = 400  # well inside the launch queue


def rows(settings: Settings) -> list[Row]:
    """Return the rows. Perfect overlap takes half the sum, and none takes all of it."""
    targets = (Target("ratio", 0.75, "baseline"),)
    return [
        Row(f"overlap_{kind}", f"upload 1 GiB of {kind} memory beside fills", "ms", targets)
        for kind in ("pinned", "pageable")
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield cudamem's cases."""
    if library.name == "cudamem":
        for row in rows(settings):
            yield Case((row.name,), partial(_measure, library, row.name, settings))


def _measure(library: Library, row: str, settings: Settings) -> Iterator[Cell]:
    cm, n = library.api, settings.size(GIB)
    data = checks.random_bytes(n)
    copied, filled = (cm.DeviceBuffer(n, stream=cm.Stream()) for _ in range(2))
    if row == "overlap_pinned":
        send = partial(copied.copy_from_async, cm.PinnedHostBuffer.from_host(data))
    else:
        send = partial(copied.copy_from, data)

    def run(fills: int, upload: bool) -> None:
        for _ in range(fills):
            filled.memset(1)
        if upload:
            send()
        copied.stream.synchronize()
        filled.stream.synchronize()

    def times(*plans: tuple[int, bool], budget: float) -> list[list[float]]:
        timers = [function_timer(partial(run, *plan)) for plan in plans]
        return [scaled(s, 1e3) for s in sample(timers, settings, budget=budget, warm_up=1)]

    one_upload, ten_fills = map(statistics.median, times((0, True), (10, False), budget=0))
    fills = 2 if settings.smoke else min(max(round(10 * one_upload / ten_fills), 1), _MOST_FILLS)
    upload, work, together = times((0, True), (fills, False), (fills, True), budget=0.4)

    checks.poison_device(copied.ptr, n)
    checks.poison_device(filled.ptr, n)
    run(fills, True)
    checks.expect_device(copied.ptr, data)
    checks.expect_device(filled.ptr, np.broadcast_to(np.uint8(1), n))
    yield Cell(row, "cudamem", "", "subject", together)
    yield Cell(row, "cudamem", "upload alone", "shown", upload)
    yield Cell(row, "cudamem", "fills alone", "shown", work, f"{fills} fills")
    yield Cell(row, "cudamem", "sum", "baseline", np.add(upload, work).tolist())
