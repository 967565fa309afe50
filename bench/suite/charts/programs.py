"""Untouched programs: how many times as fast they are under cudamem, or the memory saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from suite.charts.canvas import OURS, THEIRS, canvas, figure_text
from suite.documents import Document

_SPEED = {
    "run_cuda": "x.cuda(), 1 GiB",
    "run_cpu": "x.cpu(), 1 GiB",
    "run_cuda_many": ".cuda() on 128 tensors of 32 MiB",
    "run_cpu_many": ".cpu() on 128 tensors of 32 MiB",
    "run_cupy_filter": "CuPy: upload, filter, download",
    "run_numba_stencil": "Numba: upload, stencil, download",
    "run_round_trip": "A 2.4 GB model to the GPU and back",
    "run_from_pretrained": "transformers: load 3.4 GB",
    "run_cpu_offload": "accelerate: cpu_offload",
    "run_resnet": "ResNet-50 inference from RAM",
    "run_training": "Training, bound by the GPU",
}
# These gain only memory. With each is the role of the cell that has PyTorch's default settings.
_MEMORY = {
    "run_training_reserved": ("Training, bound by the GPU", "peer"),
    "large_training": ("Training 1B parameters", "baseline"),
}
_BAR = 0.62


@dataclass(frozen=True)
class Entry:
    """One bar: a speedup or, for `memory`, the share that is saved."""

    title: str
    value: float
    label: str
    memory: bool = False


def _medians(row: dict[str, Any]) -> dict[str, float]:
    return {cell["role"]: cell["median"] for cell in row["cells"] if cell["median"]}


def _change(row: dict[str, Any], role: str) -> str:
    before, after = (figure_text(_medians(row)[who], row["unit"]) for who in (role, "subject"))
    return f"{before} to {after}"


def entries(document: Document) -> list[Entry]:
    """Return the programs that were measured on both sides."""
    rows, found = {row["name"]: row for row in document["rows"]}, []
    for name, title in _SPEED.items():
        for verdict in rows[name]["verdicts"] if name in rows else ():
            # The verdict compares round by round, which the medians cannot.
            if verdict["target"]["against"] == "peer" and (speedup := verdict["value"]):
                times = f"{speedup:.{2 if speedup < 2 else 1}f}x"
                found.append(Entry(title, speedup, f"{times}  ({_change(rows[name], 'peer')})"))
    for name, (title, role) in _MEMORY.items():
        if name in rows and (medians := _medians(rows[name])).keys() >= {role, "subject"}:
            saved, figures = 1 - medians["subject"] / medians[role], _change(rows[name], role)
            if role != "peer" and "peer" in medians:
                figures += f"; expandable segments {medians['peer']:.1f}"
            label = f"{abs(saved):.0%} {'more' if saved < 0 else 'less'}  ({figures})"
            found.append(Entry(title, saved, label, memory=True))
    return found


def draw(chosen: list[Entry], card: str, path: Path) -> None:
    """Write the chart. A full bar is the greatest speedup, or all of a program's memory."""
    speeds = [entry for entry in chosen if not entry.memory]
    savings = [entry for entry in chosen if entry.memory]
    fastest = max([1, *(entry.value for entry in speeds)])
    sections = [
        (f"Own time over time under cudamem run ({card})", speeds, fastest),
        ("GPU memory saved", savings, 1),
    ]
    sections = [section for section in sections if section[1]]
    lines = len(chosen) + 1.4 * len(sections)
    with canvas(path, 0.27 * lines, margin=0.36) as axes:
        axes.set(xlim=(0, 1.95), ylim=(lines - 0.7, -0.7))
        y = 0.0
        for heading, members, full in sections:
            axes.text(0, y, heading, va="center")
            for entry in members:
                y += 1
                length = max(entry.value, 0) / full
                axes.text(-0.03, y, entry.title, ha="right", va="center")
                axes.barh(y, length, _BAR, color=OURS)
                if not entry.memory:  # the program's own speed
                    axes.barh(y, min(length, 1 / full), _BAR, color=THEIRS)
                axes.text(length + 0.015, y, entry.label, va="center")
            y += 1.4
