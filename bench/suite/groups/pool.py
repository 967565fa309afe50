"""cudamem's pool with many blocks, over a long run, and asleep."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from suite import checks, driver
from suite.libraries.base import Library, Pool
from suite.model import GIB, KIB, MIB, Case, Cell, Row, Settings, Target
from suite.timing import Timer, function_timer, rates, sample, scaled, statement_timer
from suite.traces import replay

_QUICK_TRACE = "cupy_analytics"
_REPLAYS = 100
_SLEEPERS = 8  # buffers of 1 GiB


def _repeated_traces(settings: Settings) -> list[str]:
    return [name for name in settings.traces if settings.full or name == _QUICK_TRACE]


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    thrice, no_more = (Target("ratio", 3, "baseline"),), (Target("ratio", 1, "baseline"),)
    after, size = f"after {_REPLAYS} replays", f"{_SLEEPERS} GiB"
    return [
        Row("many_blocks", "allocate and free among 1,000,000 live blocks", "ns", thrice),
        *(
            Row(f"steady_{kind}_{name}", f"{name}: {what} {after}", "MiB", no_more, name)
            for name in _repeated_traces(settings)
            for kind, what in (("memory", "reserved memory"), ("address", "address space"))
        ),
        Row("sleep", f"put {size} to sleep", "GB/s", (Target("bound", 15),)),
        Row("wake", f"wake {size}", "GB/s", (Target("bound", 30),)),
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield cudamem's cases."""
    if library.name != "cudamem":
        return
    yield Case(("many_blocks",), partial(_many_blocks, library, settings))
    for name in _repeated_traces(settings):
        steady = (f"steady_memory_{name}", f"steady_address_{name}")
        yield Case(steady, partial(_steady, library, name, settings))
    yield Case(("sleep", "wake"), partial(_sleep, library, settings))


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


def _sleep(library: Library, settings: Settings) -> Iterator[Cell]:
    n, sleepers = settings.size(GIB), _SLEEPERS
    data = checks.random_bytes(n + sleepers * KIB)
    # Shifted views, so that pages which come back in the wrong buffer are noticed.
    contents = [data[index * KIB :][:n] for index in range(sleepers)]
    pool = library.api.MemPool()
    buffers = [pool.allocate(n) for _ in contents]
    for buf, content in zip(buffers, contents, strict=True):
        buf.copy_from(content)
    driver.drain()
    awake, freed = driver.free_memory(), []

    def wake() -> None:
        pool.wake()
        driver.drain()

    def timed_sleep() -> float:
        seconds = function_timer(pool.sleep)()
        freed.append(driver.free_memory() - awake)
        return seconds

    asleep, woken = sample([timed_sleep, function_timer(wake)], settings, budget=0, most=3)
    for buf, content in zip(buffers, contents, strict=True):
        checks.expect_device(buf.ptr, content)
    note = f"the device got {min(freed) / GIB:.2f} GiB back"
    yield Cell("sleep", "cudamem", "", "subject", rates(sleepers * n, asleep), note)
    yield Cell("wake", "cudamem", "", "subject", rates(sleepers * n, woken))
