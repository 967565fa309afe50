"""Checking PTX, cubins and fatbins, and finding the kernels in them.

The driver takes an image without its length, and follows the offsets in it wherever they lead.
"""

import re
import struct
from typing import Any, Literal, NamedTuple


class Parameter(NamedTuple):
    """A kernel's parameter as PTX declares it. A record is passed as an array of bytes."""

    size: int
    kind: Literal["integer", "float", "record", "untyped"]


# By symbol. Only PTX tells the parameters.
Kernels = dict[str, tuple[Parameter, ...] | None]

_ELF_MAGIC = b"\x7fELF"
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_EM_CUDA = 190
_SYMBOL_TABLE = 2
_ENTRY_POINT = 0x10
# Unused, zeroed, and CUDA's global, local, shared and reserved shared memory.
_SECTIONS_WITHOUT_BYTES = {0, 8, 0x70000007, 0x70000009, 0x7000000A, 0x70000015}

_NOISE = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*"?|^#[^\n]*', re.S | re.M)
_HEADER = re.compile(r"\s*\.version\s+\d+\.\d+\s+\.target\s+\w")
_LINE_DIRECTIVE = re.compile(r"\.(?:version|target|address_size|file)\b.*")
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^()]*)\))?", re.ASCII)
_TYPE = re.compile(r"\.([usfb])(8|16|32|64|128)\b")
_LENGTH = re.compile(r"\[\s*([1-9]\d{0,5})\s*\]")


def check_image(image: bytes) -> Kernels:
    """Return the kernels that can be seen in `image`, or raise ValueError if it is not whole."""
    if image.startswith(_ELF_MAGIC):
        return _check_cubin(image)
    if image.startswith(_FATBIN_MAGIC):
        return _check_fatbin(image)
    return check_ptx(image, "PTX, a cubin or a fatbin")


def check_ptx(image: bytes, expected: str = "PTX") -> Kernels:
    """Like `check_image`, for PTX alone."""
    text = image.rstrip(b"\0").decode("latin-1")
    if not text.strip():
        raise ValueError("the image is empty")
    code = _NOISE.sub(" ", text)
    if "\0" in text or not _HEADER.match(code):
        advice = "; for CUDA C++, use Module.from_source" if "__global__" in text else ""
        raise ValueError(f"this is not {expected}: it starts with {image[:16]!r}{advice}")
    tail = code[max(code.rfind("}"), code.rfind(";")) + 1 :]
    if code.count("{") != code.count("}") or _LINE_DIRECTIVE.sub("", tail).strip():
        raise ValueError("the PTX is truncated: it ends inside a function or a statement")
    return {name: _parameters(declared) for name, declared in _ENTRY.findall(code)}


def _parameters(declared: str) -> tuple[Parameter, ...] | None:
    found = []
    for text in declared.split(",") if declared.strip() else ():
        scalar, length = _TYPE.search(text), _LENGTH.search(text)
        if scalar is None or text.count("[") != bool(length) or re.search(r"\.v\d\b", text):
            return None
        size = int(scalar[2]) // 8
        if length:
            found.append(Parameter(size * int(length[1]), "record"))
        elif scalar[1] == "b":
            found.append(Parameter(size, "untyped"))
        else:
            found.append(Parameter(size, "float" if scalar[1] == "f" else "integer"))
    return tuple(found)


def _require_within(image: bytes, offset: int, size: int, what: str) -> None:
    if size and offset + size > len(image):
        raise ValueError(
            f"the image is truncated: {what} ends at byte {offset + size} of {len(image)}"
        )


def _part(image: bytes, offset: int, size: int, what: str) -> bytes:
    _require_within(image, offset, size, what)
    return image[offset : offset + size]


def _table(image: bytes, layout: str, offset: int, count: int, what: str) -> list[tuple[Any, ...]]:
    rows = _part(image, offset, count * struct.calcsize(layout), what)
    return list(struct.iter_unpack(layout, rows))


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"the image is damaged: {what} is not valid")


def _require_names(names: bytes, offsets: list[int]) -> None:
    _require(max(offsets, default=-1) <= names.rfind(0), "the offset of a name")


def _check_cubin(image: bytes) -> Kernels:
    (header,) = _table(image, "<4xBB12xH12xQQ6x5H", 0, 1, "the cubin's header")
    width, order, machine, segments_at, sections_at = header[:5]
    segment_size, segment_count, section_size, section_count, names_index = header[5:]
    if (width, order, machine) != (2, 1, _EM_CUDA):
        raise ValueError("this is an ELF file, but not a 64-bit cubin; is it a host program?")
    _require(section_size == 64 and (segment_size == 56 or not segment_count), "the header")

    for offset, size in _table(image, "<8xQ16xQ16x", segments_at, segment_count, "a table"):
        _require_within(image, offset, size, "a segment")
    layout = "<II16xQQI20x"
    ((*_, many, far),) = _table(image, layout, sections_at, 1, "a table")  # for large numbers
    sections = _table(image, layout, sections_at, section_count or many, "a table")
    names_index = far if names_index == 0xFFFF else names_index
    _require(names_index < len(sections), "the table of section names")
    # Sections may overlap, so copying them all could take far more than the image's size.
    ranges = [
        (0, 0) if kind in _SECTIONS_WITHOUT_BYTES else (offset, size)
        for _, kind, offset, size, _ in sections
    ]
    for offset, size in ranges:
        _require_within(image, offset, size, "a section")

    def contents(index: int) -> bytes:
        offset, size = ranges[index]
        return image[offset : offset + size]

    _require_names(contents(names_index), [name for name, *_ in sections])
    tables = [index for index, (_, kind, *_) in enumerate(sections) if kind == _SYMBOL_TABLE]
    _require(sum(ranges[index][1] for index in tables) <= len(image), "the symbol table")
    kernels: Kernels = {}
    for index in tables:
        rows, link = contents(index), sections[index][-1]
        _require(link < len(sections) and len(rows) % 24 == 0, "the symbol table")
        names, symbols = contents(link), list(struct.iter_unpack("<IBB18x", rows))
        _require_names(names, [start for start, *_ in symbols])
        for start, info, flags in symbols:
            if info & 0xF == 2 and flags & _ENTRY_POINT:
                kernels[names[start : names.index(0, start)].decode("latin-1")] = None
    return kernels


def _check_fatbin(image: bytes) -> Kernels:
    ((offset, size),) = _table(image, "<6xHQ", 0, 1, "the fatbin's header")
    _require(offset >= 16 and size, "the fatbin's header")
    entries, offset = _part(image, offset, size, "the fatbin"), 0
    kernels: Kernels = {}
    while offset < size:
        ((skip, length, packed),) = _table(entries, "<4xIQI", offset, 1, "an entry's header")
        _require(skip >= 64 and 0 < length >= packed, "an entry's header")
        payload = _part(entries, offset + skip, length, "an entry")
        if not packed and payload.startswith(_ELF_MAGIC):
            kernels |= _check_cubin(payload)
        offset += skip + length
    return kernels
