"""cudamem's pool with many blocks, under many threads, over a long run, and asleep."""

import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from suite import checks, driver
from suite.groups.transfers import link_timer
from suite.libraries.base import Library, Pool, Way
from suite.libraries.raw import LINKS, RawDriver
from suite.model import GIB, KIB, MIB, Case, Cell, Row, Settings, Target
from suite.timing import Timer, rates, sample, scaled, statement_timer
from suite.traces import replay

_QUICK_TRACE = "cupy_analytics"
_REPLAYS = 100
_THREADS = 8
_SLEEPERS = 8  # buffers of 1 GiB
_SLEEP_ROWS = (("sleep", "wake"), ("sleep_pinned", "wake_pinned"))


def _repeated_traces(settings: Settings) -> list[str]:
    return [name for name in settings.traces if settings.full or name == _QUICK_TRACE]


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    thrice, no_more = (Target("ratio", 3, "baseline"),), (Target("ratio", 1, "baseline"),)
    half_more = (Target("ratio", 1.5, "baseline"),)
    after, size = f"after {_REPLAYS} replays", f"{_SLEEPERS} GiB"
    of_link = Target("speedup", None, "limit")
    pinned = (Target("speedup", 0.85, "limit"), Target("speedup", None))
    return [
        Row("many_blocks", "allocate and free among 1,000,000 live blocks", "ns", thrice),
        Row("threads", f"allocate and free on {_THREADS} threads and streams", "ns", half_more),
        *(
            Row(f"steady_{kind}_{name}", f"{name}: {what} {after}", "MiB", no_more, name)
            for name in _repeated_traces(settings)
            for kind, what in (("memory", "reserved memory"), ("address", "address space"))
        ),
        Row("sleep", f"put {size} to sleep", "GB/s", (Target("bound", 15), of_link)),
        Row("wake", f"wake {size}", "GB/s", (Target("bound", 30), of_link)),
        Row("sleep_pinned", f"put {size} to sleep in pinned memory", "GB/s", pinned),
        Row("wake_pinned", f"wake {size} from pinned memory", "GB/s", pinned),
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield cudamem's cases, and those of a peer that can sleep."""
    if library.name == "cudamem":
        yield Case(("many_blocks",), partial(_many_blocks, library, settings))
        yield Case(("threads",), partial(_threads, library, settings))
        for name in _repeated_traces(settings):
            steady = (f"steady_memory_{name}", f"steady_address_{name}")
            yield Case(steady, partial(_steady, library, name, settings))
    for pair in _SLEEP_ROWS:
        for way in library.ways_to(pair[0]):
            yield Case(pair, partial(_sleep, library, way, pair, settings), role=library.role)


def _among(cm: Any, live: int, calls: int) -> Timer:
    def sizes(count: int) -> list[int]:
        return np.random.default_rng(0).integers(1, 4 * KIB, count).tolist()

    pool = cm.MemPool()
    blocks = [pool.allocate(n) for n in sizes(2 * live)]
    del blocks[::2]  # a hole between every two
    names = {"allocate": pool.allocate, "sizes": sizes(calls), "pool": pool, "blocks": blocks}
    timer = statement_timer("for n in sizes: allocate(n)", names, 1)
    return lambda: timer() / calls


def _many_blocks(library: Library, settings: Settings) -> Iterator[Cell]:
    counts, calls = ((10, 100), 10) if settings.smoke else ((1000, 1_000_000), 4096)
    timers = [_among(library.api, live, calls) for live in counts]
    few, many = sample(timers, settings, budget=0.15, least=9, warm_up=2)
    yield Cell("many_blocks", "cudamem", "", "subject", scaled(many, 1e9))
    yield Cell("many_blocks", "cudamem", "among 1,000", "baseline", scaled(few, 1e9))


def _shared_out(cm: Any, threads: int, calls: int) -> Timer:
    """Return a timer of `calls` allocations in all, in seconds of the clock for each."""
    streams = [cm.Stream() for _ in range(threads)]

    def work(start: threading.Barrier, stream: Any) -> tuple[float, float]:
        buffer = cm.DeviceBuffer
        start.wait()
        began = time.perf_counter()
        for _ in range(calls // threads):
            buffer(MIB, stream=stream)
        return began, time.perf_counter()

    def timer() -> float:
        with ThreadPoolExecutor(threads) as pool:
            spans = pool.map(partial(work, threading.Barrier(threads)), streams)
            starts, ends = zip(*spans, strict=True)
        return (max(ends) - min(starts)) / calls

    return timer


def _threads(library: Library, settings: Settings) -> Iterator[Cell]:
    calls = 80 if settings.smoke else 160_000
    timers = [_shared_out(library.api, threads, calls) for threads in (1, _THREADS)]
    one, many = sample(timers, settings, budget=1, least=5, warm_up=1)
    note = "with the GIL" if getattr(sys, "_is_gil_enabled", lambda: True)() else "without a GIL"
    yield Cell("threads", "cudamem", "", "subject", scaled(many, 1e9), note)
    yield Cell("threads", "cudamem", "one thread", "baseline", scaled(one, 1e9))


def _steady(library: Library, name: str, settings: Settings) -> Iterator[Cell]:
    stages = (("after 10", "baseline", 10), ("", "subject", _REPLAYS - 10))
    with library.api.MemPool() as pool:
        target = Pool(pool.allocate, lambda: pool.stats().reserved_high, pool.close)
        for variant, role, replays in stages:
            for _ in range(1 if settings.smoke else replays):
                replay(settings.traces[name], target)
            stats = pool.stats()
            held = {"memory": stats.reserved_current, "address": stats.address_space}
            for kind, nbytes in held.items():
                yield Cell(f"steady_{kind}_{name}", "cudamem", variant, role, [nbytes / MIB])


def _sleep(library: Library, way: Way, pair: tuple[str, str], settings: Settings) -> Iterator[Cell]:
    n = settings.size(GIB)
    names = library.prepare(way, n=n, count=_SLEEPERS)
    addresses = [library.address(buf) for buf in names["buffers"]]
    sleep, wake = (
        statement_timer(f"{statement}; drain()", {**names, "drain": driver.drain}, 1)
        for statement in (way.statement, way.reset)
    )
    sleep()  # the first time also has to get the host memory
    wake()

    # Written only now, so that a backup which was kept and not renewed is noticed. The views are
    # shifted, to notice pages that come back in the wrong buffer.
    data = checks.random_bytes(n + _SLEEPERS * KIB)
    contents = [data[index * KIB :][:n] for index in range(_SLEEPERS)]
    for address, content in zip(addresses, contents, strict=True):
        checks.write_device(address, content)
    links = [LINKS["download"], LINKS["upload"]] if library.role == "subject" else []
    link_timers = [link_timer(link, n) for link in links]
    awake, freed = driver.free_memory(), []

    def watched_sleep() -> float:
        seconds = sleep()
        freed.append(driver.free_memory() - awake)
        return seconds

    samples = sample([watched_sleep, wake, *link_timers], settings, budget=0, most=3)
    for address, content in zip(addresses, contents, strict=True):
        checks.expect_device(address, content)
    notes = f"the device got {min(freed) / GIB:.2f} GiB back", ""
    for row, seconds, note in zip(pair, samples, notes, strict=False):
        yield Cell(row, library.name, "", library.role, rates(_SLEEPERS * n, seconds), note)
    for row, link, seconds in zip(pair, links, samples[2:], strict=False):
        yield RawDriver().cell(row, link, rates(n, seconds), paired=True)
