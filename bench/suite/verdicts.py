"""The arithmetic of met and missed."""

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


def _best(row: Row, cells: list[Cell]) -> Cell | None:
    pick = max if row.more_is_better else min
    return pick((cell for cell in cells if cell.samples), key=lambda c: c.median, default=None)


def _compare(row: Row, target: Target, ours: float, theirs: float) -> float:
    if target.kind == "within":
        return ours - theirs
    if target.kind == "rounded":
        return round(ours, 2) - round(theirs, 2)
    if target.kind == "speedup" and not row.more_is_better:
        ours, theirs = theirs, ours
    if theirs == 0:
        return 1.0 if ours == 0 else float("inf")
    return ours / theirs


def _judge(row: Row, target: Target, ours: float | None, rivals: list[Cell]) -> Verdict:
    best = _best(row, rivals)
    incomplete = any(cell.error for cell in rivals)
    if ours is None or (best is None and target.kind != "bound"):
        return Verdict(target, incomplete=incomplete)
    value = ours if best is None else _compare(row, target, ours, best.median)
    if target.threshold is None:
        met = None
    elif target.kind == "speedup" or (target.kind == "bound" and row.more_is_better):
        met = value >= target.threshold
    else:
        met = value <= target.threshold
    return Verdict(target, value, met, best and best.name, incomplete)


def judge(row: Row, cells: list[Cell]) -> list[Verdict]:
    """Return a row's verdicts, given the cells of the whole run."""
    ours = next((c.median for c in cells if c.row == row.name and c.role == "subject"), None)
    verdicts = []
    for target in row.targets:
        near = [c for c in cells if c.row == (target.row or row.name) and target.kind != "bound"]
        rivals = [c for c in near if target.against in (c.role, c.name)]
        verdicts.append(_judge(row, target, ours, rivals))
        if target.against == "peer":
            extras = [c for c in near if c.role == "extra"]
            best = _best(row, rivals + extras)
            if ours is not None and best is not None and best.role == "extra":
                verdicts.append(_judge(row, replace(target, against="extra"), ours, extras))
    return verdicts
