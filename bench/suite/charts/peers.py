"""cudamem's own calls beside the best peer's."""

from dataclasses import dataclass
from pathlib import Path

from suite import documents
from suite.charts.canvas import OURS, TEXT, THEIRS, canvas, figure_text
from suite.model import is_rate

_HEADLINES = {
    "allocate": "Allocate and free 1 MiB",
    "upload": "Upload a 1 GiB array",
    "download_new": "Download into a new array",
    "pin": "Pin 2.1 GiB",
    "load_npy": "Load a 1 GiB file",
    "load_safetensors": "Load 4 GiB of safetensors",
    "batches_images": "Shuffled batches, 147 KiB rows",
    "batches_records": "Shuffled batches, 4 KiB rows",
}
_NAMES = {
    "cupy": "CuPy",
    "torch": "PyTorch",
    "rmm": "RMM",
    "cuda-core": "cuda.core",
    "kvikio": "KvikIO",
}
_BAR = 0.36


@dataclass(frozen=True)
class Pair:
    """One row's two figures."""

    title: str
    unit: str
    ours: float
    peer: str
    theirs: float

    @property
    def speedup(self) -> float:
        """How many times as fast as the peer cudamem is."""
        return self.ours / self.theirs if is_rate(self.unit) else self.theirs / self.ours


def entries(document: documents.Document) -> list[Pair]:
    """Return the headline rows that have both figures. Every setting of a peer counts."""
    rows, found = {row["name"]: row for row in document["rows"]}, []
    for row in (rows[name] for name in _HEADLINES if name in rows):
        cells = [cell for cell in row["cells"] if cell["median"]]
        title, unit = _HEADLINES[row["name"]], row["unit"]
        candidates = [
            Pair(title, unit, ours["median"], peer["library"], peer["median"])
            for ours in cells
            if ours["role"] == "subject"
            for peer in cells
            if peer["role"] in ("peer", "extra")
        ]
        found += sorted(candidates, key=lambda pair: pair.speedup)[:1]
    return found


def _label(name: str, value: float, unit: str) -> str:
    return f"{_NAMES.get(name, name)}  {figure_text(value, unit)}"


def draw(chosen: list[Pair], card: str, path: Path) -> None:
    """Write the chart. Each pair has its own scale, on which the faster bar is full."""
    with canvas(path, 0.46 * (len(chosen) + 1), margin=0.29) as axes:
        axes.set(xlim=(0, 1.55), ylim=(len(chosen) - 0.45, -1.3))
        heading = f"Speed beside the best peer ({card}); longer is faster"
        axes.text(0, -0.9, heading, va="center")
        for y, pair in enumerate(chosen):
            axes.text(-0.03, y, pair.title, ha="right", va="center")
            bars = (
                (-1, min(pair.speedup, 1), OURS, _label("cudamem", pair.ours, pair.unit)),
                (1, min(1 / pair.speedup, 1), THEIRS, _label(pair.peer, pair.theirs, pair.unit)),
            )
            for side, length, colour, label in bars:
                middle = y + side * _BAR * 0.55
                axes.barh(middle, length, _BAR, color=colour)
                axes.text(
                    length + 0.015, middle, label, va="center", color=TEXT if side > 0 else colour
                )
