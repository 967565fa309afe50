"""Runs several variants of one piece of work, in processes that take turns.

A library cannot change its allocator back and forth, and a CPU's speed may change from second to
second and from core to core. So the processes stay alive and alternate, on one CPU if that will do.
"""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from suite import driver
from suite.isolation import ChildError, in_child
from suite.model import Cell, Settings
from suite.programs.base import Program

_WARM_UP = 3
_LEAST = 15


@dataclass
class Outcome:
    """What one process measured. Those without an error have had the same rounds."""

    seconds: list[float] = field(default_factory=list)
    reserved: int = 0
    error: str = ""
    wrong_bytes: bool = False

    def mark(self, cell: Cell) -> Cell:
        """Return a cell that was worked out from this outcome as paired, or as its error."""
        if self.error:
            return replace(cell, samples=[], error=self.error, wrong_bytes=self.wrong_bytes)
        return replace(cell, paired=True)


@dataclass(frozen=True)
class Variant:
    """A program, what selects its allocator, and the peak reserved bytes if it cannot tell."""

    make: Callable[[], Program]
    install: Callable[[], object] = tuple
    reserved: Callable[[], int] | None = None
    compared: bool = True  # False for other work that only sets the pace, such as the link


def _pin(cpu: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), {cpu})


class _Player:
    """A variant's process, which sets up at once and then waits for requests."""

    def __init__(self, variant: Variant, timeout: float) -> None:
        self.outcome, self.compared = Outcome(), variant.compared
        self._inbox, self._outbox = multiprocessing.Pipe(duplex=False)
        self._answers = in_child(lambda: self._serve(variant), timeout)
        self.answer()

    def _serve(self, variant: Variant) -> Iterator[Any]:
        cpu = max(os.sched_getaffinity(0))
        yield None
        variant.install()
        program = variant.make()
        driver.start()
        driver.drain()
        if program.one_cpu:
            _pin(cpu)
        yield program.tolerance
        while (index := self._inbox.recv()) is not None:
            seconds = program.time(index)
            results = np.asarray(program.results(), float)
            driver.drain()
            yield seconds, results
        program.check()
        yield (variant.reserved or program.reserved)()
        self._inbox.recv()  # an exit would change the free memory that the next one reads

    def answer(self) -> Any:
        """Return the next answer, or None once the process has failed."""
        try:
            return next(self._answers, None)
        except ChildError as error:
            self.fail(str(error), error.wrong_bytes)
            return None

    def ask(self, index: int | None) -> Any:
        """Return a round's seconds and results or, for None, the peak reserved bytes."""
        if self.outcome.error:
            return None
        self._outbox.send(index)
        return self.answer()

    def fail(self, error: str, wrong_bytes: bool) -> None:
        """Drop the figures and end the process."""
        self.outcome = Outcome(error=error, wrong_bytes=wrong_bytes)
        self._answers.close()

    def close(self) -> None:
        """End the process."""
        self._answers.close()
        self._inbox.close()
        self._outbox.close()


def _difference(results: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
    if results.shape != expected.shape:
        return f"{results.size} results, not {expected.size}"
    wrong = np.flatnonzero(~np.isclose(results, expected, rtol=tolerance, atol=0))
    if not wrong.size:
        return ""
    return f"result {wrong[0]} is {results[wrong[0]]:.9g}, not {expected[wrong[0]]:.9g}"


def _record(player: _Player, index: int, answer: Any, reference: Any, tolerance: float) -> None:
    if answer is None:
        return
    player.outcome.seconds.append(answer[0])
    checked = player.compared and reference is not None and answer is not reference
    if checked and (difference := _difference(answer[1], reference[1], tolerance)):
        player.fail(f"in round {index}, {difference}", wrong_bytes=True)


def _play_round(players: list[_Player], index: int, tolerance: float) -> None:
    answers = [player.ask(index) for player in players]
    for player, answer in zip(players, answers, strict=True):
        _record(player, index, answer, answers[0], tolerance)


def one_by_one(variants: list[Variant], settings: Settings) -> list[Outcome]:
    """Run one round of each variant with the card to itself, from a process without CUDA.

    The results must agree with those of the first variant that gives any.
    """
    outcomes, reference = [], None
    for variant in variants:
        with contextlib.closing(_Player(variant, settings.timeout)) as player:
            tolerance = player.answer()
            answer = player.ask(0)
            reference = reference or answer
            _record(player, 0, answer, reference, tolerance)
            reserved = player.ask(None)
            outcomes.append(replace(player.outcome, reserved=reserved or 0))
    return outcomes


def take_turns(
    variants: list[Variant],
    settings: Settings,
    window: float,
    warm_up: int = _WARM_UP,
    least: int = _LEAST,
) -> list[Outcome]:
    """Time the variants for `window` seconds and `least` rounds, from a process without CUDA.

    Every round's results must agree with the first variant's. One that raises, dies, hangs or
    disagrees gets an error, and the others go on.
    """
    if settings.smoke:
        return _play(variants, settings, window=0, warm_up=1, least=2)
    return _play(variants, settings, window * (3 if settings.full else 1), warm_up, least)


def take_fixed_turns(variants: list[Variant], settings: Settings, rounds: int) -> list[Outcome]:
    """As `take_turns`, for programs whose every round has its own work. All are timed."""
    return _play(variants, settings, window=0, warm_up=0, least=rounds)


def _play(
    variants: list[Variant], settings: Settings, window: float, warm_up: int, least: int
) -> list[Outcome]:
    with contextlib.ExitStack() as stack:
        players = [
            stack.enter_context(contextlib.closing(_Player(variant, settings.timeout)))
            for variant in variants
        ]
        tolerance = max(player.answer() or 0 for player in players)
        for index in range(warm_up):
            _play_round(players, index, tolerance)
        index, deadline = warm_up, time.perf_counter() + window
        while index < warm_up + least or time.perf_counter() < deadline:
            if all(player.outcome.error for player in players):
                break
            _play_round(players, index, tolerance)
            index += 1
        for player in players:
            reserved = player.ask(None)
            player.outcome.reserved = reserved or 0
            del player.outcome.seconds[:warm_up]
        return [player.outcome for player in players]
