"""Results as a table for people."""

from typing import Any

from suite.documents import Document
from suite.model import is_rate

Record = dict[str, Any]

_MARKS = {"extra": "+", "shown": "~"}
_LEGEND = "+ a peer or setting beyond those that the target was set against; ~ not judged against"


def number(value: float) -> str:
    """Return a figure with about three digits."""
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 3 if abs(value) < 3 else 2
    return f"{value:.{digits}f}"


def _name(cell: Record) -> str:
    return f"{cell['library']} {cell['variant']}".strip()


def _figure(cell: Record) -> str:
    if cell["error"]:
        return "WRONG BYTES" if cell["wrong_bytes"] else "ERROR"
    return cell["note"] if cell["median"] is None else number(cell["median"])


def _phrase(unit: str, verdict: Record) -> str:
    target, value, reference = verdict["target"], verdict["value"], verdict["reference"]
    kind, threshold = target["kind"], target["threshold"]
    if value is None:
        lacking = "" if kind == "bound" else f" against {target['against']}"
        return "" if threshold is None else f"not judged{lacking}"
    if kind == "bound":
        text = "bound"
    elif kind in ("within", "rounded"):  # only stored results have "within"
        text = f"{value:+.{2 if kind == 'rounded' else 0}f} on {reference}"
    else:
        text = f"{value:.{3 if kind == 'ratio' else 2}f}x {reference}"
    if threshold is not None:
        floor = kind == "speedup" or (kind == "bound" and is_rate(unit))
        text += f" ({'>=' if floor else '<='}{threshold:g}) "
        text += "met" if verdict["met"] else "MISSED"
    return text + (", though a rival failed" if verdict["incomplete"] else "")


def _lines(row: Record) -> list[str]:
    ours = next((_figure(cell) for cell in row["cells"] if cell["role"] == "subject"), "-")
    phrases = "; ".join(filter(None, (_phrase(row["unit"], v) for v in row["verdicts"])))
    others = ", ".join(
        f"{_MARKS.get(cell['role'], '')}{_name(cell)} {_figure(cell)}"
        for cell in row["cells"]
        if cell["role"] != "subject"
    )
    head = f"{row['name']:29} {ours:>6} {row['unit']:4} "
    if len(phrases + others) < 60:
        return [head + " | ".join(filter(None, [phrases, others]))]
    return [head + phrases, *([f"    {others}"] if others else [])]


def errors(document: Document) -> list[str]:
    """Return a line for each failure, however many rows it cost."""
    rows: dict[tuple[str, str], list[str]] = {}
    for row in document["rows"]:
        for cell in row["cells"]:
            if cell["error"]:
                rows.setdefault((_name(cell), cell["error"]), []).append(row["name"])
    return [
        f"{name} failed in {where[0]}"
        + (f" and {len(where) - 1} more" if len(where) > 1 else "")
        + f": {error[:200]}"
        for (name, error), where in rows.items()
    ]


def render(document: Document) -> str:
    """Return a line for each row with cudamem's figure and verdicts, and the others below."""
    machine, rows = document["machine"], document["rows"]
    lines = [
        "{gpu}, driver {driver}; {cpu}, {cpus} CPUs; Python {python}".format(**machine),
        ", ".join(f"{name} {version}" for name, version in document["libraries"].items()),
    ]
    for group in dict.fromkeys(row["group"] for row in rows):
        lines += ["", f"[{group}]"]
        lines += [line for row in rows if row["group"] == group for line in _lines(row)]
    verdicts = (verdict for row in rows for verdict in row["verdicts"])
    outcomes = [v["met"] for v in verdicts if v["target"]["threshold"] is not None]
    met, missed, unjudged = (outcomes.count(outcome) for outcome in (True, False, None))
    total = f"{met} met, {missed} missed, {unjudged} not judged, in {document['seconds']:.0f} s"
    return "\n".join([*lines, "", _LEGEND, *errors(document), total])
