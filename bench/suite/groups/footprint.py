"""How much memory a pool reserves for real programs' allocations, and how long it takes."""

import bisect
import time
from collections.abc import Callable, Iterator
from functools import partial

from suite.libraries.base import Library
from suite.model import MIB, Case, Cell, Row, Settings, Target, Trace
from suite.timing import sample, scaled
from suite.traces import replay

CAPS = (1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.4, 1.5, 1.75, 2)
_PACE_SETTER = "torch expandable"
# This trace leaves out the program's kernels, which take most of its time, so a replay of it
# overstates what the allocator costs.
_UNTIMED = "cupy_analytics"


def rows(settings: Settings) -> list[Row]:
    """Return the rows of each trace."""
    kinds = (
        (
            "footprint",
            "peak reserved over live",
            "x",
            (Target("bound", 1.04), Target("rounded", 0)),
        ),
        ("replay", "time from a cold pool", "ms", (Target("speedup", 1, _PACE_SETTER),)),
        ("cap", "smallest cap that it finishes under, over live", "x", ()),
    )
    return [
        Row(f"{kind}_{trace}", f"{trace}: {title}", unit, targets, trace)
        for kind, title, unit, targets in kinds
        for trace in settings.traces
        if (kind, trace) != ("replay", _UNTIMED)
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield the cases, with a process for each pool and trace."""
    for variant in library.pools:
        for name in settings.traces:
            process = f"{variant} {name}".strip()
            case = partial(Case, variant=variant, role=library.role, process=process)
            arguments = (library, variant, name, settings)
            timed = () if name == _UNTIMED else (f"replay_{name}",)
            yield case((f"footprint_{name}", *timed), partial(_measure, *arguments))
            if settings.full or library.role == "subject":
                yield case((f"cap_{name}",), partial(_measure_cap, *arguments))


def smallest_cap(finishes: Callable[[float], bool]) -> float | None:
    """Return the smallest of CAPS that passes, taking it that every larger one passes too."""
    for cap in CAPS[:2]:  # the usual answers for a good pool, in a replay or two rather than five
        if finishes(cap):
            return cap
    index = bisect.bisect_left(CAPS, True, lo=2, key=finishes)
    return CAPS[index] if index < len(CAPS) else None


def _measure(library: Library, variant: str, name: str, settings: Settings) -> Iterator[Cell]:
    trace = settings.traces[name]
    footprints = []

    def run(trace: Trace) -> float:
        start = time.perf_counter()
        pool = library.pool(variant, None)
        replay(trace, pool)
        seconds = time.perf_counter() - start
        footprints.append(pool.reserved_high() / trace.peak_live)
        pool.close()
        return seconds

    run(Trace([(0, MIB), (0, None)], 1, MIB))  # the library's own first-use costs
    footprints.clear()
    # Only the times that are judged are worth repeating.
    judged = library.role == "subject" or f"{library.name} {variant}" == _PACE_SETTER
    repeats = 3 if judged or settings.full else 1
    (seconds,) = sample([partial(run, trace)], settings, budget=0, least=repeats, most=repeats)
    yield Cell(f"footprint_{name}", library.name, variant, library.role, footprints)
    if name != _UNTIMED:
        yield Cell(f"replay_{name}", library.name, variant, library.role, scaled(seconds, 1e3))


def _measure_cap(library: Library, variant: str, name: str, settings: Settings) -> Iterator[Cell]:
    trace = settings.traces[name]

    def finishes(cap: float) -> bool:
        pool = library.pool(variant, int(cap * trace.peak_live))
        try:
            replay(trace, pool)
        except pool.exhausted:
            return False
        finally:
            pool.close()
        return True

    cap = smallest_cap(finishes)
    samples, note = ([], f">{CAPS[-1]}") if cap is None else ([cap], "")
    yield Cell(f"cap_{name}", library.name, variant, library.role, samples, note)
