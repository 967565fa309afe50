"""Reading a pool's trace, as cudamem wrote it or as a spreadsheet saved it again."""

import csv
import io
import os
import re
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, islice
from typing import NamedTuple, cast

from cudamem.cli.trace_numbers import Numbers
from cudamem.memory.trace import (
    COLUMNS,
    GZIP_ERRORS,
    HEADING,
    VERSION,
    Path,
    open_bytes,
    split_header,
)

_NUMERIC = ("nbytes", "seconds", "reserved")
_SAMPLE_ROWS = 1000  # that show how a file writes its numbers
_MAX_LINE = 1 << 20


class Row(NamedTuple):
    """One allocation or free. A free carries the size and owner of its allocation."""

    op: str
    id: str
    nbytes: int
    owner: str
    seconds: float | None
    reserved: int | None


def _decode(file: io.BufferedIOBase) -> Iterator[str]:
    """Return the text in pieces. It is UTF-8 unless a byte order mark says otherwise."""
    pieces = iter(partial(file.read1, io.DEFAULT_BUFFER_SIZE), b"")
    # A legacy code page keeps its ASCII. Its other bytes are escaped, so two names never merge.
    text, _ = import_module("webencodings").iter_decode(pieces, "utf-8", "backslashreplace")
    return cast(Iterator[str], text)


def _split_lines(text: Iterator[str]) -> Iterator[str]:
    """Yield the lines with any ending as a line feed. A line that is too long is the last."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    rest = ""
    for piece in text:
        *lines, rest = (rest + newlines.decode(piece)).split("\n")
        yield from (line + "\n" for line in lines)
        if len(rest) >= _MAX_LINE:
            break
    if rest := rest + newlines.decode("", final=True):
        yield rest


def _header(lines: Iterator[str]) -> tuple[str, list[str]]:
    """Find the header, below any title, comments or blank rows. It also shows the delimiter."""
    first = ""
    for line in lines:
        delimiter, columns = split_header(line)
        if set(COLUMNS[:3]) <= set(columns):
            if twice := [name for name in COLUMNS if columns.count(name) > 1]:
                raise ValueError(f"two columns are called {twice[0]}; rename one")
            return delimiter, columns
        first = first or line.strip()
        if {"op", "id", "nbytes", "alloc", "free"} & set(columns) or "\0" in line:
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

    def rows(self, text: Iterator[str]) -> Iterator[Row]:
        records = self._records(self._lines(text))
        sample = list(islice(records, _SAMPLE_ROWS))
        for _, cells in sample:
            for column in _NUMERIC:
                self._numbers.learn(cells.get(column, ""), whole=column != "seconds")
        for self.line, cells in chain(sample, records):
            yield self._row(cells)

    def _lines(self, text: Iterator[str]) -> Iterator[str]:
        """Yield the lines. A recording that was killed ends at its last whole row."""
        recorded = False
        try:
            for line in _split_lines(text):
                self.line += 1
                if len(line) >= _MAX_LINE:
                    raise ValueError("the line is too long to be a trace's")
                recorded = recorded or line == HEADING
                # The version comes last, so a row that has it has all of its figures.
                if not recorded or line.endswith("\n") or any(line.split(",")[len(COLUMNS) - 1 :]):
                    yield line
        except GZIP_ERRORS as error:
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
    if not find_spec("webencodings"):
        raise ModuleNotFoundError("reading a trace needs webencodings, from the 'plot' extra")
    reader = _Reader()
    try:
        with open_bytes(path) as file:
            yield from reader.rows(_decode(file))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{os.fspath(path)}, line {max(reader.line, 1)}: {error}") from None
    except GZIP_ERRORS as error:
        raise ValueError(
            f"{os.fspath(path)}, line {reader.line + 1}: the gzip data is damaged ({error})"
        ) from None
