"""The trace format, which is a pool's allocations and frees as CSV, and how to recognise it.

The columns `op,id,nbytes` are required. `MemPool.record` adds `owner,seconds,reserved,version`.
"""

import contextlib
import csv
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator

VERSION = 1
COLUMNS = ("op", "id", "nbytes", "owner", "seconds", "reserved", "version")
HEADING = ",".join(COLUMNS) + "\n"
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
Path = str | os.PathLike[str]

_SAMPLE_LINES = 1000  # `is_trace` reads no more, so that a recording starts at once
_MAX_LINE = 1 << 16
_NUMBER = r"(?:\d[\d\s.,'\u2019]*(?:e[-+]?\d+)?)?"
_CELL_PATTERNS = {
    "op": "alloc|free",
    "id": ".+",
    "nbytes": _NUMBER,
    "owner": ".*",
    "seconds": _NUMBER,
    "reserved": _NUMBER,
    "version": f"{VERSION}?",
    "": "",  # a spreadsheet's spare columns
}


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a trace for reading, and decompress it if it is gzipped, whatever its name."""
    with open(path, "rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def split_header(line: str) -> tuple[str, list[str]]:
    """Return a header's delimiter and its column names, in lower case."""
    delimiter = max(",;\t|", key=line.count)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return delimiter, [name.strip().lower() for name in cells]


def _first_lines(path: Path) -> list[str]:
    """Return the start of a file, without the unfinished row that a killed recording can leave."""
    lines: list[str] = []
    try:
        with open_bytes(path) as file, io.TextIOWrapper(file, "utf-8-sig", "replace") as text:
            while len(lines) < _SAMPLE_LINES and (line := text.readline(_MAX_LINE)):
                lines.append(line)
    except GZIP_ERRORS:
        if lines[:1] != [HEADING]:
            raise
    if lines[:1] == [HEADING] and not lines[-1].endswith("\n"):
        lines.pop()
    return lines


def _is_row(columns: list[str], cells: list[str]) -> bool:
    cells = [cell.strip() for cell in cells] + [""] * len(columns)
    return not any(cells[len(columns) :]) and all(
        re.fullmatch(_CELL_PATTERNS[column], cell, re.IGNORECASE | re.DOTALL)
        for column, cell in zip(columns, cells, strict=False)
    )


def is_trace(path: Path) -> bool:
    """Return whether a file starts as a UTF-8 trace, with no title, comment or column added.

    A recording replaces only such a file, so this accepts less than `cudamem plot` can read.
    """
    try:
        header, *lines = _first_lines(path) or [""]
        delimiter, columns = split_header(header)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return set(COLUMNS[:3]) <= set(columns) <= set(_CELL_PATTERNS) and all(
            _is_row(columns, cells) for cells in rows if any(cells)
        )
    except (csv.Error, *GZIP_ERRORS):
        return False
