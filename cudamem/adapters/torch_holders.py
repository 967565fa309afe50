"""The lines of a program that hold the most memory, for PyTorch's out-of-memory message."""

import os
from collections import Counter
from typing import Any

from cudamem.runtime.options import format_size

_LINES = 5


def _line_of(frames: list[dict[str, Any]], library: str) -> str:
    """Return the innermost line of Python that is not in `library`, if there is one."""
    python = [frame for frame in frames if frame["filename"].endswith((".py", ">"))]
    for frame in [frame for frame in python if not frame["filename"].startswith(library)] + python:
        return f"{frame['filename']}:{frame['line']} in {frame['name']}"
    return "no Python line: the backward pass, or from before history was on"


def largest_holders(segments: list[dict[str, Any]], device: int, torch_folder: str) -> str:
    """Return indented lines that name the code behind a snapshot's live blocks, largest first."""
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for segment in segments:
        for block in segment["blocks"] if segment["device"] == device else ():
            if block["state"] == "active_allocated":
                line = _line_of(block["frames"], torch_folder + os.sep)
                sizes[line] += block["size"]
                counts[line] += 1
    rows = [
        f"    {format_size(size)} in {counts[line]} block{'s' * (counts[line] > 1)}: {line}\n"
        for line, size in sizes.most_common(_LINES)
    ]
    return "".join(["  The lines that hold the most memory:\n", *rows]) if rows else ""
