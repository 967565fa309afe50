"""Telling text from raw numbers."""

import codecs
import re
from enum import Enum
from typing import Any

import numpy as np

from cudamem.io.formats.files import File
from cudamem.runtime.suffixes import suffix


class Text(Enum):
    """What a text file holds. Each value is how a message calls it."""

    PLAIN = "plain text"
    WIDE = "UTF-16 or UTF-32 text"
    CSV = "a text table (CSV or TSV)"
    JSON = "JSON text"
    JSON_LINES = "JSON Lines (JSONL) text"


_SAMPLE_BYTES = 4096
_SUFFIXES = {
    "txt": Text.PLAIN, "csv": Text.CSV, "tsv": Text.CSV,
    "json": Text.JSON, "jsonl": Text.JSON_LINES, "ndjson": Text.JSON_LINES,
}  # fmt: skip
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f\x7f]")
_JSON = re.compile(rb'[\[\s]*\{\s*"[^"]*"\s*:|\s*\[[\[\s]*(?:-?[\d.]+|"[^"]*")\s*,')
_NUMBERS = re.compile(rb"[^\n]*\n(?=.*\d[,;\t])[-+.\deE,;\s]+")  # below a line of headings
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16",
}  # fmt: skip


def text_kind(file: File) -> Text | None:
    """Return the kind of text that the file holds, judging by both its ends and its name."""
    start = file.peek(0, _SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)
    named = _SUFFIXES.get(suffix(file.path))
    if _is_wide(start, named is not None):
        return Text.WIDE
    if not start or _CONTROL.search(start) or _CONTROL.search(file.tail(_SAMPLE_BYTES)):
        return None
    if named not in (None, Text.PLAIN):
        return named
    if _JSON.match(start):
        return Text.JSON_LINES if re.search(rb"[}\]]\r?\n[{\[]", start) else Text.JSON
    if _NUMBERS.fullmatch(start):
        return Text.CSV
    return Text.PLAIN if named or _reads_like_text(start) else None


def _reads_like_text(sample: bytes) -> bool:
    """Numbers can be printable too, if they are few, all equal, or alike in their high bytes."""
    varied = sample[8:] != sample[:-8] and all(len(set(sample[lane::2])) > 1 for lane in (0, 1))
    legible = sample.decode(errors="replace").count("\ufffd") <= max(0, len(sample) - 32) // 5
    return varied and legible and re.search(rb"[ \t\n,]", sample) is not None


def _is_wide(sample: bytes, named: bool) -> bool:
    """With neither a byte order mark nor a name, it is the same as uint16 tokens of characters."""
    for mark, encoding in _MARKS.items():
        if sample.startswith(mark):
            text = sample.decode(encoding, "ignore")
            words = text.split()
            return "".join(words).isprintable() and (named or text.isascii() or words != [text])
    return named and re.fullmatch(rb"\0?(?:[\t\n\r -~]\0)+.?", sample, re.DOTALL) is not None


def holds_characters(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` gives the bytes of a text as they are: uint8, or fixed-width lines."""
    if dtype.names is not None:
        return all(holds_characters(dtype[name].base) for name in dtype.names)
    # Any one-byte number, since positive fp8 values are printable and cannot be told from text.
    return dtype.type in (np.bytes_, np.void) or (dtype.itemsize == 1 and dtype.kind != "b")
