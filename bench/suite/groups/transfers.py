"""Bulk copies between ordinary arrays and the device, and pinning."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from suite import checks
from suite.libraries.base import Library, Way
from suite.libraries.raw import LINKS, RawDriver
from suite.machine import resident_bytes
from suite.model import GIB, KIB, MIB, Case, Cell, Row, Settings, Target
from suite.timing import Timer, function_timer, rates, sample, scaled

_PIN_BYTES = 21 * GIB // 10  # just past a power of two, where rounding pools waste the most
_STRIDED_ROW = 4 * KIB
_PACE_SETTER = "torch pin_memory"  # the fastest peer at every size
_WINDOW = 0.5  # seconds, for a figure that a verdict rests on


def _copy(name: str, work: str, nbytes: int, title: str, target: Target) -> tuple[Row, str, int]:
    return Row(name, title, "GB/s", (target,)), work, nbytes


def _faster(times: float | None, against: str = "peer") -> Target:
    return Target("speedup", times, against)


_COPIES = (
    _copy("upload", "upload", GIB, "upload 1 GiB", _faster(0.85, "limit")),
    _copy("upload_16mib", "upload", 16 * MIB, "upload 16 MiB", _faster(1.4)),
    _copy("upload_1mib", "upload", MIB, "upload 1 MiB", _faster(1)),
    _copy("download", "download", GIB, "download 1 GiB into an array", _faster(0.8, "limit")),
    _copy("download_new", "download_new", GIB, "download 1 GiB into a new array", _faster(7)),
    _copy(
        "upload_async",
        "upload_async",
        GIB,
        "queue an upload of a pageable 1 GiB, and wait",
        _faster(None, "limit"),
    ),
    _copy(
        "download_async",
        "download_async",
        GIB,
        "queue a download into a pageable 1 GiB, and wait",
        _faster(None, "limit"),
    ),
    _copy(
        "upload_strided",
        "upload_strided",
        GIB // 2,
        "upload every other 4 KiB of 1 GiB",
        _faster(None, "baseline"),
    ),
)


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    return [
        *(row for row, _, _ in _COPIES),
        Row("pin", "pin 2.1 GiB, uncached", "ms", (_faster(8),)),
        Row("pin_ram", "resident memory over the size pinned", "x", (Target("bound", 1.01),)),
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield a case for each of the library's ways and sizes."""
    for row, work, nbytes in _COPIES:
        for way in library.ways_to(work):
            measure = partial(_measure_copy, library, way, row, nbytes, settings)
            yield Case((row.name,), measure, way.variant, library.role_of(way))
    for way in library.ways_to("pin"):
        measure = partial(_measure_pin, library, way, settings)
        yield Case(("pin", "pin_ram"), measure, way.variant, library.role_of(way))


@cache
def _destination(nbytes: int) -> np.ndarray:
    return np.empty(nbytes, np.uint8)


def _runner(source: str, names: dict[str, Any]) -> Callable[[], None]:
    return partial(exec, compile(source, "<way>", "exec"), names)


def _prepare_copy(library: Library, way: Way, n: int) -> tuple[Timer, Timer]:
    """Return a timer of the way, and another that also checks the bytes."""
    uploads, makes_array = way.work.startswith("upload"), way.work == "download_new"
    if way.work == "upload_strided":
        a = checks.random_bytes(2 * n).reshape(-1, 2 * _STRIDED_ROW)[:, :_STRIDED_ROW]
        data = a.flatten()
    else:
        data = checks.random_bytes(n)
        a = data if uploads else _destination(n)
    names = library.prepare(way, n=n, a=a, buf=library.device(n))
    clock = function_timer(_runner(f"a = {way.statement}" if makes_array else way.statement, names))
    if not uploads:
        checks.write_device(library.address(names["buf"]), data)

    def timer() -> float:
        if makes_array:
            names["a"] = None  # giving the last array back is not part of the copy
        return clock()

    def checked() -> float:
        if uploads:
            checks.poison_device(library.address(names["buf"]), n)
            seconds = timer()
            checks.expect_device(library.address(names["buf"]), data)
        else:
            checks.poison_host(names["a"])  # a new array may be given the last one's memory
            seconds = timer()
            checks.expect_host(names["a"], data)
        return seconds

    return timer, checked


@cache
def link_timer(way: Way, n: int) -> Timer:
    """Return a timer of one of the `LINKS`, whose bytes have been checked."""
    timer, checked = _prepare_copy(RawDriver(), way, n)
    checked()
    return timer


def _measure_copy(
    library: Library, way: Way, row: Row, nbytes: int, settings: Settings
) -> Iterator[Cell]:
    n, bulk, (target,) = settings.size(nbytes), nbytes > 64 * MIB, row.targets
    ours = library.role == "subject"
    link = LINKS.get(way.work.removesuffix("_async")) if ours else None
    timer, checked = _prepare_copy(library, way, n)
    timers = [timer, link_timer(link, n)] if link else [timer]
    first = checked()  # also the warm-up

    leads = ours or f"{library.name} {way.variant}" == _PACE_SETTER
    judged = target.threshold is not None and (ours or target.against == "peer")
    if bulk and not leads and not settings.full:
        # These take so long that a warm-up makes no difference, so the first run counts.
        samples = [[first, timer()] if judged else [first]]
    else:
        budget = _WINDOW if leads and judged else 0.15 if bulk else 0.05
        # Bulk copies take turns, as the host's bandwidth drifts. Small ones run back to back, as
        # the peers' do, since a pause between them changes what they cost.
        samples = []
        for turns in [timers] if bulk else [[each] for each in timers]:
            samples += sample(turns, settings, budget=budget * len(turns))
    if ours:
        checked()  # a race may need warm threads
    yield library.cell(row.name, way, rates(n, samples[0]))
    if link:
        yield RawDriver().cell(row.name, link, rates(n, samples[1]), paired=bulk)


def _measure_pin(library: Library, way: Way, settings: Settings) -> Iterator[Cell]:
    n = settings.size(_PIN_BYTES)
    names = library.prepare(way, n=settings.size(64 * MIB))
    pin = function_timer(_runner(f"pin = {way.statement}", names))
    release = _runner(f"pin = None; {way.reset}", names)
    pin()  # starts the library's threads
    release()
    names["n"] = n
    ram = []

    def timer() -> float:
        before = resident_bytes()
        seconds = pin()
        ram.append((resident_bytes() - before) / n)
        checks.expect_pinned(library.address(names["pin"]), n)
        release()
        # Memory that went back late would make the next sample look smaller.
        deadline = time.perf_counter() + (0 if settings.smoke else 1)
        while resident_bytes() > before + n // 100 and time.perf_counter() < deadline:
            time.sleep(0.005)
        return seconds

    least = 3 if library.role == "subject" else 1
    (seconds,) = sample([timer], settings, budget=0.5, least=least, most=5)
    yield library.cell("pin", way, scaled(seconds, 1e3))
    # Pinned memory is resident, so much less than its size means that it was not counted here.
    cell = library.cell("pin_ram", way, [ratio for ratio in ram if ratio > 0.9])
    yield cell if cell.samples else replace(cell, note="unseen")
