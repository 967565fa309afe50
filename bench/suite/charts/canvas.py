"""The look that the charts share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Mid tones on a clear background, to be read on white and on black.
OURS, THEIRS, TEXT = "#2f81f7", "#9198a1", "#767e88"
_STYLE = {
    "svg.hashsalt": "cudamem",  # the identifiers are otherwise random
    "svg.fonttype": "none",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9.5,
    "text.color": TEXT,
}


@contextlib.contextmanager
def canvas(path: Path, height: float, margin: float) -> Iterator[Axes]:
    """Give bare axes, `height` inches tall and right of a share `margin`, and then save them."""
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(7.6, height))
        axes = figure.add_axes((margin, 0, 1 - margin, 1))
        axes.axis("off")
        yield axes
        undated = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
        figure.savefig(path, transparent=True, metadata=undated)


def figure_text(value: float, unit: str) -> str:
    """Return a figure with its unit."""
    return f"{value:,.{0 if value >= 100 else 1}f} {unit}"
