"""Reading traces: a pool's allocations and frees as CSV.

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
from itertools import chain, islice
from typing import IO, NamedTuple

from cudamem.memory.trace_numbers import Numbers

VERSION = 1
COLUMNS = ("op", "id", "nbytes", "owner", "seconds", "reserved", "version")
HEADING = ",".join(COLUMNS) + "\n"
Path = str | os.PathLike[str]

_NUMERIC = ("nbytes", "seconds", "reserved")
_SAMPLE_ROWS = 1000  # that show how a file writes its numbers
_MAX_LINE = 1 << 20
_DAMAGED = (EOFError, zlib.error, gzip.BadGzipFile)


class Row(NamedTuple):
    """One allocation or free. A free carries the size and owner of its allocation."""

    op: str
    id: str
    nbytes: int
    owner: str
    seconds: float | None
    reserved: int | None


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    with open(path, "rb") as raw:
        binary = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        encoding = "utf-16" if binary.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        # Only owners' names can hold anything but ASCII, so an unknown code page costs no figure.
        with io.TextIOWrapper(binary, encoding, errors="replace") as text:
            yield text


def _headings(line: str) -> tuple[str, list[str]]:
    delimiter = max(",;\t|", key=line.count)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return delimiter, [name.strip().lower() for name in cells]


def _header(lines: Iterator[str]) -> tuple[str, list[str]]:
    """Find the header, below any title, comments or blank rows. It also shows the delimiter."""
    first = ""
    for line in lines:
        delimiter, columns = _headings(line)
        if set(COLUMNS[:3]) <= set(columns):
            if twice := [name for name in COLUMNS if columns.count(name) > 1]:
                raise ValueError(f"two columns are called {twice[0]}; rename one")
            return delimiter, columns
        first = first or line.strip()
        if {"op", "id", "nbytes", "alloc", "free"} & set(columns) or "\ufffd" in line:
            break
    raise ValueError(f"the header must name op, id and nbytes, but the file starts {first[:60]!r}")


def _refuse_split_numbers(columns: list[str], cells: list[str]) -> None:
    """An unquoted comma in a number pushes its end into the next cell, which may be a spare one."""
    for name, following, cell, rest in zip(columns, columns[1:], cells, cells[1:], strict=False):
        spare = not following or len(cells) > len(columns)
        if name in _NUMERIC and spare and re.fullmatch(r"\d{1,3},\d{3}(\.\d+)?", f"{cell},{rest}"):
            raise ValueError(f"{name} could be {cell} or {cell},{rest}; remove the separator")


class _Reader:
    """Parses one file. When it raises, `line` is the number of the line at fault."""

    def __init__(self) -> None:
        self.line = 0
        self._numbers = Numbers()
        self._live: dict[str, Row] = {}

    def rows(self, text: IO[str]) -> Iterator[Row]:
        records = self._records(self._lines(text))
        sample = list(islice(records, _SAMPLE_ROWS))
        for _, cells in sample:
            for column in _NUMERIC:
                self._numbers.learn(cells.get(column, ""), whole=column != "seconds")
        for self.line, cells in chain(sample, records):
            yield self._row(cells)

    def _lines(self, text: IO[str]) -> Iterator[str]:
        """Yield the lines. A recording that was killed ends at its last whole row."""
        recorded = False
        try:
            while line := text.readline(_MAX_LINE):
                self.line += 1
                if len(line) == _MAX_LINE:
                    raise ValueError("the line is too long to be a trace's")
                recorded = recorded or line == HEADING
                # The version comes last, so a row that has it has all of its figures.
                if not recorded or line.endswith("\n") or any(line.split(",")[len(COLUMNS) - 1 :]):
                    yield line
        except _DAMAGED as error:
            # gzip takes a member that ends after its first byte for something else.
            if not (recorded and (isinstance(error, EOFError) or repr(b"\x1f") in str(error))):
                raise

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[int, dict[str, str]]]:
        delimiter, columns = _header(lines)
        swallowed_row = re.compile(rf"\n.*\b(?i:alloc|free)\s*[{delimiter}]")
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            if swallowed_row.search("".join(cells)):
                raise ValueError("a quotation mark on an earlier line is not closed")
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells[0].startswith("#"):
                continue
            if any(cells[len(columns) :]):
                raise ValueError(f"there are {len(cells)} cells under {len(columns)} headings")
            if delimiter == "," and ("" in columns or len(cells) > len(columns)):
                _refuse_split_numbers(columns, cells)
            yield self.line, dict(zip(columns, cells, strict=False))

    def _row(self, cells: dict[str, str]) -> Row:
        whole, live = self._numbers.whole, self._live
        if cells.get("version") and whole(cells["version"], "version") > VERSION:
            raise ValueError(f"version {cells['version']} needs a newer cudamem")
        op, name, size = cells.get("op", "").lower(), cells.get("id", ""), cells.get("nbytes", "")
        seconds = self._numbers.seconds(cells["seconds"]) if cells.get("seconds") else None
        reserved = whole(cells["reserved"], "reserved") if cells.get("reserved") else None
        if op not in ("alloc", "free"):
            raise ValueError(f"op must be alloc or free, not {op!r}")
        if not name:
            raise ValueError("the id is missing")
        if op == "alloc":
            if name in live:
                raise ValueError(f"id {name} is allocated again before it is freed")
            owner = cells.get("owner") or "unnamed"
            live[name] = Row(op, name, whole(size, "nbytes"), owner, seconds, reserved)
            return live[name]
        if name not in live:
            raise ValueError(f"id {name} is freed, but is not allocated")
        block = live.pop(name)
        if size and whole(size, "nbytes") not in (0, block.nbytes):
            raise ValueError(f"id {name} is freed with {size} bytes, but has {block.nbytes}")
        return Row(op, name, block.nbytes, block.owner, seconds, reserved)


def read_trace(path: Path) -> Iterator[Row]:
    """Yield the rows of a plain or gzipped trace. A ValueError names the line that is wrong."""
    reader = _Reader()
    try:
        with _open(path) as text:
            yield from reader.rows(text)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{os.fspath(path)}, line {max(reader.line, 1)}: {error}") from None
    except _DAMAGED as error:
        raise ValueError(
            f"{os.fspath(path)}, line {reader.line + 1}: the gzip data is damaged ({error})"
        ) from None


def is_trace(path: Path) -> bool:
    """Return whether a file starts as a trace does, with no title or column of anyone else's."""
    try:
        with _open(path) as text:
            if not set(COLUMNS[:3]) <= set(_headings(text.readline(1024))[1]) <= {*COLUMNS, ""}:
                return False
        list(islice(read_trace(path), _SAMPLE_ROWS))
    except (ValueError, csv.Error, *_DAMAGED):
        return False
    return True
