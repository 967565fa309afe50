"""Traces: a pool's allocations and frees as CSV.

The columns `op,id,nbytes` are required. `MemPool.record` adds `owner,seconds,reserved,version`.
"""

import contextlib
import csv
import gzip
import io
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

VERSION = 1
COLUMNS = ("op", "id", "nbytes", "owner", "seconds", "reserved", "version")
_FORMATTED = re.compile(r"(\d{1,3}([,.' \u00a0\u202f])\d{3}(?:\2\d{3})*|\d+)([.,]0+)?")
Path = str | os.PathLike[str]


class Row(NamedTuple):
    """One allocation or free. A free carries the size and owner of its allocation."""

    op: str
    id: str
    nbytes: int
    owner: str
    seconds: float | None
    reserved: int | None


class Recorder(Protocol):
    """The part of a pool that writes rows to a descriptor."""

    @property
    def _recording(self) -> bool: ...
    def _start_trace(self, descriptor: int, trace_version: int) -> None: ...
    def _stop_trace(self) -> int: ...


@contextlib.contextmanager
def recording(pool: Recorder, path: Path) -> Iterator[None]:
    """Have a pool write its rows to `path`, through gzip if the name ends in .gz."""
    name = os.fsdecode(path)
    if pool._recording:
        raise RuntimeError("this pool is already recording")
    packed = name.endswith(".gz")
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(open(name, "wb"))
        # The pool writes from any thread, without Python, so only to a plain file.
        rows = stack.enter_context(tempfile.TemporaryFile()) if packed else output
        rows.write(",".join(COLUMNS).encode() + b"\n")
        rows.flush()
        pool._start_trace(rows.fileno(), VERSION)
        try:
            yield
        finally:
            error = pool._stop_trace()
            if packed:
                rows.seek(0)
                shutil.copyfileobj(rows, stack.enter_context(gzip.open(output, "wb")))
            if error:
                raise OSError(error, f"the trace is incomplete: {os.strerror(error)}", name)


def _text(binary: io.BufferedIOBase) -> IO[str]:
    start = binary.read(2)
    binary.seek(0)
    encoding = "utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    # Only owners' names can hold anything but ASCII, so an unknown code page costs no figure.
    return io.TextIOWrapper(binary, encoding, errors="replace")  # type: ignore[type-var]


def _number(text: str, column: str) -> int:
    if text.isdecimal():
        return int(text)
    # A spreadsheet may add thousands separators, or decimals that are zero.
    match = _FORMATTED.fullmatch(text)
    if match is None:
        hint = "; a spreadsheet has rounded it" if "e+" in text.lower() else ""
        raise ValueError(f"{column} must be a whole number, not {text!r}{hint}")
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError(f"{column} {text!r} could be in thousands or have decimals")
    return int(re.sub(r"\D", "", match[1]))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    raise ValueError(f"seconds must be a number, not {text!r}")


def _row(cells: dict[str, str], live: dict[str, Row]) -> Row:
    if cells.get("version") and _number(cells["version"], "version") > VERSION:
        raise ValueError(f"version {cells['version']} needs a newer cudamem")
    op, name, size = cells.get("op", "").lower(), cells.get("id", ""), cells.get("nbytes", "")
    seconds = _seconds(cells["seconds"]) if cells.get("seconds") else None
    reserved = _number(cells["reserved"], "reserved") if cells.get("reserved") else None
    if op not in ("alloc", "free"):
        raise ValueError(f"op must be alloc or free, not {op!r}")
    if not name:
        raise ValueError("the id is missing")
    if op == "alloc":
        if name in live:
            raise ValueError(f"id {name} is allocated again before it is freed")
        owner = cells.get("owner") or "unnamed"
        live[name] = Row(op, name, _number(size, "nbytes"), owner, seconds, reserved)
        return live[name]
    if name not in live:
        raise ValueError(f"id {name} is freed, but is not allocated")
    block = live.pop(name)
    if size and _number(size, "nbytes") not in (0, block.nbytes):
        raise ValueError(f"id {name} is freed with {size} bytes, but has {block.nbytes}")
    return Row(op, name, block.nbytes, block.owner, seconds, reserved)


def _header(lines: Iterator[str]) -> tuple[str, list[str]]:
    """Find the header, below any title, comments or blank rows. It also shows the delimiter."""
    first = ""
    for line in lines:
        delimiter = max(",;\t|", key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        columns = [name.strip().lower() for name in cells]
        if set(COLUMNS[:3]) <= set(columns):
            return delimiter, columns
        first = first or line.strip()
        if {"op", "id", "nbytes", "alloc", "free"} & set(columns) or "\ufffd" in line:
            break
    raise ValueError(f"the header must name op, id and nbytes, but the file starts {first[:60]!r}")


def _rows(lines: Iterator[str]) -> Iterator[Row]:
    delimiter, columns = _header(lines)
    live: dict[str, Row] = {}
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        cells = [cell.strip() for cell in cells]
        if any(cells[len(columns) :]):
            raise ValueError(f"there are {len(cells)} cells under {len(columns)} headings")
        if any(cells) and not cells[0].startswith("#"):
            yield _row(dict(zip(columns, cells, strict=False)), live)


def read_trace(path: Path) -> Iterator[Row]:
    """Yield the rows of a plain or gzipped trace. A ValueError names the line that is wrong."""
    number = 0

    def counted(text: IO[str]) -> Iterator[str]:
        nonlocal number
        for line in text:
            number += 1
            yield line

    with open(path, "rb") as raw:
        packed = raw.peek(2)[:2] == b"\x1f\x8b"
        try:
            with _text(gzip.GzipFile(fileobj=raw) if packed else raw) as text:
                yield from _rows(counted(text))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{os.fspath(path)}, line {max(number, 1)}: {error}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"{os.fspath(path)}, line {number + 1}: the gzip data is damaged ({error})"
            ) from None
