"""`cudamem plot`: used and reserved bytes over time, by owner."""

import functools
import heapq
import io
import math
import os
from array import array
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from cudamem.cli.pictures import choose_output
from cudamem.cli.trace_reader import read_trace
from cudamem.runtime.options import format_size

MAX_OWNERS = 8
MAX_POINTS = 4000
MAX_LABEL = 64


@dataclass
class History:
    """A trace as curves, with a point for each row."""

    x: NDArray[np.float64]
    x_label: str
    used: dict[str, NDArray[np.float64]]
    reserved: NDArray[np.float64] | None


@dataclass(slots=True)
class _Owner:
    number: int
    used: int = 0
    peak: int = 0


def history(path: str) -> History:
    """Read a trace. Owners come largest first, and the smallest are gathered into one."""
    owners: dict[str, _Owner] = {}
    figures = array("d")
    for row in read_trace(path):
        owner = owners.get(row.owner) or owners.setdefault(row.owner, _Owner(len(owners)))
        change = row.nbytes if row.op == "alloc" else -row.nbytes
        owner.used += change
        owner.peak = max(owner.peak, owner.used)
        optional = [math.nan if value is None else value for value in (row.seconds, row.reserved)]
        figures.extend((owner.number, change, *optional))
    if not owners:
        raise ValueError(f"{path} holds no allocations")
    numbers, changes, seconds, reserved = np.frombuffer(figures).reshape(-1, 4).T
    largest = heapq.nsmallest(MAX_OWNERS, owners, key=lambda name: (-owners[name].peak, name))
    masks = {name: numbers == owners[name].number for name in largest}
    if others := len(owners) - len(largest):
        masks[f"({others} others)"] = ~np.any(list(masks.values()), axis=0)
    timed = not np.isnan(seconds).any()
    return History(
        seconds if timed else np.arange(len(seconds), dtype=float),
        "seconds" if timed else "allocations and frees",
        {name: np.cumsum(changes * mask) for name, mask in masks.items()},
        None if np.isnan(reserved).any() else reserved,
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
    output, kind = choose_output(path, output)
    past = history(path)
    total = functools.reduce(np.add, past.used.values())
    top = total.max() if past.reserved is None else max(total.max(), past.reserved.max())
    unit, scale = ("GiB", 2**30) if top >= 2**30 else ("MiB", 2**20)
    points = _thin(total)

    figure = import_module("matplotlib.figure").Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    curves = [curve[points] / scale for curve in past.used.values()]
    handles = axes.stackplot(past.x[points], curves, step="post", linewidth=0)
    labels = [f"used: {owner[:MAX_LABEL]}" for owner in past.used]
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
    picture = io.BytesIO()  # so that a failure to draw leaves an earlier picture alone
    figure.savefig(picture, format=kind, dpi=120)
    with open(output, "wb") as file:
        file.write(picture.getvalue())
    print(f"Wrote {output}")
    return 0
