"""The arithmetic of met and missed."""

import statistics
from dataclasses import dataclass, replace

from suite.model import Cell, Row, Target


@dataclass(frozen=True)
class Verdict:
    """A target's outcome. `met` is None without a threshold, or when a figure is missing."""

    target: Target
    value: float | None = None
    met: bool | None = None
    reference: str | None = None
    incomplete: bool = False  # a cell that could have been the reference failed


def _compare(row: Row, target: Target, ours: float, theirs: float) -> float:
    if target.kind == "rounded":
        return round(ours, 2) - round(theirs, 2)
    if target.kind == "speedup" and not row.more_is_better:
        ours, theirs = theirs, ours
    if theirs == 0:
        return 1.0 if ours == 0 else float("inf")
    return ours / theirs


def _score(row: Row, target: Target, ours: Cell, theirs: Cell) -> float:
    if not theirs.paired:
        return _compare(row, target, ours.median, theirs.median)
    rounds = zip(ours.samples, theirs.samples, strict=True)
    return statistics.median(_compare(row, target, *pair) for pair in rounds)


def _best(row: Row, target: Target, ours: Cell, rivals: list[Cell]) -> Cell | None:
    """Return the rival against which the subject does worst."""
    pick = min if target.kind == "speedup" else max
    measured = (cell for cell in rivals if cell.samples)
    return pick(measured, key=lambda cell: _score(row, target, ours, cell), default=None)


def _judge(row: Row, target: Target, ours: Cell | None, rivals: list[Cell]) -> Verdict:
    best = ours and _best(row, target, ours, rivals)
    incomplete = any(cell.error for cell in rivals)
    if ours is None or (best is None and target.kind != "bound"):
        return Verdict(target, incomplete=incomplete)
    value = ours.median if best is None else _score(row, target, ours, best)
    if target.threshold is None:
        met = None
    elif target.kind == "speedup" or (target.kind == "bound" and row.more_is_better):
        met = value >= target.threshold
    else:
        met = value <= target.threshold
    return Verdict(target, value, met, best and best.name, incomplete)


def judge(row: Row, cells: list[Cell]) -> list[Verdict]:
    """Return a row's verdicts, given the cells of the whole run."""
    cells = [cell for cell in cells if cell.row == row.name]
    ours = next((c for c in cells if c.role == "subject" and c.samples), None)
    verdicts = []
    for target in row.targets:
        rivals = [c for c in cells if target.against in (c.role, c.name) and target.kind != "bound"]
        verdicts.append(_judge(row, target, ours, rivals))
        if ours is not None and target.against == "peer" and target.kind != "bound":
            extras = [c for c in cells if c.role == "extra"]
            best = _best(row, target, ours, rivals + extras)
            if best is not None and best.role == "extra":
                verdicts.append(_judge(row, replace(target, against="extra"), ours, extras))
    return verdicts
