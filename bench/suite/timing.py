"""Takes samples the same way for every library."""

import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from suite import driver
from suite.model import Settings

Timer = Callable[[], float]


def statement_timer(statement: str, names: dict[str, Any], count: int) -> Timer:
    """Return a timer of a tight loop over `statement`, in seconds per pass."""
    timer = timeit.Timer(statement, globals=names)
    return lambda: timer.timeit(count) / count


def function_timer(function: Callable[[], object]) -> Timer:
    """Return a timer of one call."""
    timer = timeit.Timer(function)
    return lambda: timer.timeit(1)


def sample(
    timers: Sequence[Timer],
    settings: Settings,
    *,
    budget: float,
    least: int = 3,
    most: int = 100_000,
    warm_up: int = 0,
) -> list[list[float]]:
    """Return each timer's samples, taking rounds until `budget` seconds have been used.

    The timers take turns, so that drift touches them alike, and each starts on an idle device.
    """
    if settings.smoke:
        least, most, warm_up = 1, 1, 0
    elif settings.full:
        least, budget = min(max(least, 3), most), 3 * budget
    for timer in list(timers) * warm_up:
        timer()
        driver.drain()
    samples: list[list[float]] = [[] for _ in timers]
    deadline = time.perf_counter() + budget
    for done in range(most):
        if done >= least and time.perf_counter() > deadline:
            break
        for timer, seconds in zip(timers, samples, strict=True):
            driver.drain()
            seconds.append(timer())
    driver.drain()
    return samples


def scaled(seconds: list[float], factor: float) -> list[float]:
    """Convert samples to another unit."""
    return [value * factor for value in seconds]


def rates(nbytes: int, seconds: list[float]) -> list[float]:
    """Convert samples to GB/s."""
    return [nbytes / value / 1e9 for value in seconds]
