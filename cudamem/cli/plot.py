"""`cudamem plot`: used and reserved bytes over time, by owner."""

import os
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from cudamem.memory.trace import read_trace
from cudamem.runtime.options import format_size

MAX_OWNERS = 8
MAX_POINTS = 4000


@dataclass
class History:
    """A trace as curves, with a point for each row."""

    x: NDArray[np.float64]
    x_label: str
    used: dict[str, NDArray[np.float64]]
    reserved: NDArray[np.float64] | None


def history(path: str) -> History:
    """Read a trace. Owners come largest first, and the smallest are gathered into one."""
    rows = list(read_trace(path))
    if not rows:
        raise ValueError(f"{path} holds no allocations")
    change = np.array([row.nbytes if row.op == "alloc" else -row.nbytes for row in rows], float)
    owners = np.array([row.owner for row in rows])
    curves = {str(name): np.cumsum(change * (owners == name)) for name in np.unique(owners)}
    ranked = sorted(curves, key=lambda name: -curves[name].max())
    used = {name: curves[name] for name in ranked[:MAX_OWNERS]}
    if rest := ranked[MAX_OWNERS:]:
        used[f"({len(rest)} others)"] = np.sum([curves[name] for name in rest], axis=0)
    timed = all(row.seconds is not None for row in rows)
    known = all(row.reserved is not None for row in rows)
    return History(
        np.array([row.seconds for row in rows] if timed else range(len(rows)), float),
        "seconds" if timed else "allocations and frees",
        used,
        np.array([row.reserved for row in rows], float) if known else None,
    )


def _thin(total: NDArray[np.float64]) -> list[int]:
    """Return the points to draw: the highest, lowest and last of each stretch."""
    step = -(-len(total) // MAX_POINTS)
    kept = set()
    for start in range(0, len(total), step):
        part = total[start : start + step]
        kept |= {start + int(part.argmax()), start + int(part.argmin()), start + len(part) - 1}
    return sorted(kept)


def run(path: str, output: str | None) -> int:
    """Draw the trace at `path` into the picture `output`."""
    if not find_spec("matplotlib"):
        raise ModuleNotFoundError("plotting needs matplotlib, which the 'plot' extra installs")
    past = history(path)
    output = output or os.path.splitext(path.removesuffix(".gz"))[0] + ".png"
    if not os.path.splitext(output)[1]:
        output += ".png"
    total = np.sum(list(past.used.values()), axis=0)
    top = total.max() if past.reserved is None else max(total.max(), past.reserved.max())
    unit, scale = ("GiB", 2**30) if top >= 2**30 else ("MiB", 2**20)
    points = _thin(total)

    figure = import_module("matplotlib.figure").Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    curves = [curve[points] / scale for curve in past.used.values()]
    handles = axes.stackplot(past.x[points], curves, step="post", linewidth=0)
    labels = [f"used: {owner}" for owner in past.used]
    title = f"{os.path.basename(path)}: peak {format_size(total.max())} used"
    # A line as well, because a peak that lasts less than a pixel has no area.
    axes.step(past.x[points], total[points] / scale, "0.35", linewidth=0.5, where="post")
    if past.reserved is not None:
        handles += axes.step(past.x[points], past.reserved[points] / scale, "k", where="post")
        labels.append("reserved")
        title += f", {format_size(past.reserved.max())} reserved"
    axes.set(xlabel=past.x_label, ylabel=unit, ylim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.margins(x=0)
    legend = figure.legend(handles[::-1], labels[::-1], loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(output, dpi=120)
    print(f"Wrote {output}")
    return 0
