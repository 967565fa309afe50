"""The header of safetensors files: its length, then JSON that places each tensor in the rest."""

import json
import math
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from cudamem.buffers.items import dtype_name
from cudamem.io import trees
from cudamem.io.arrays import native_dtype
from cudamem.io.formats.files import File, Stored

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# Parsing takes up to 100 bytes for each comma, colon and opening bracket. A tensor has about 12 in
# a header, and 2 in an index.
MAX_PUNCTUATION = 3_000_000
_TOO_MANY = "over the limit of about 250,000 tensors in a file, or 1,500,000 in an index"
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
}  # fmt: skip
_CODES = {name: code for code, name in _DTYPES.items()}


@cache
def _dtype(code: str) -> np.dtype[Any]:
    return native_dtype(_DTYPES[code])


def named_dtype(name: str) -> np.dtype[Any]:
    """Return the format's dtype that NumPy calls `name`, or raise TypeError."""
    if name not in _CODES:  # NumPy would evaluate some as Python
        raise TypeError(f"{name!r} is no dtype of safetensors")
    return _dtype(_CODES[name])


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        seen = set()
        for name, _ in pairs:
            if name in seen:
                raise ValueError(f"the name {name!r} appears twice")
            seen.add(name)
    return members


def _too_many_values(text: bytes) -> bool:
    return sum(map(text.count, b",:[{")) > MAX_PUNCTUATION


def read_json(file: File, offset: int, length: int, what: str) -> dict[str, Any]:
    """Return the JSON object that is `what`, refusing names that appear twice."""
    if length > MAX_HEADER_BYTES:
        raise file.error(f"{what} claims {length} bytes, over the limit of 100 MB")
    text = file.read(offset, length, what)
    if _too_many_values(text):
        raise file.error(f"{what} is damaged, or {_TOO_MANY}")
    try:
        value = json.loads(text.decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise file.error(f"{what} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise file.error(f"{what} is damaged: it is not a JSON object")
    return value


class Header:
    """The tensors of one file, checked to cover its data exactly once."""

    def __init__(self, file: File) -> None:
        self.file = file
        (length,) = _LENGTH.unpack(file.read(0, _LENGTH.size, "the safetensors header"))
        self.entries = read_json(file, _LENGTH.size, length, "the safetensors header")
        self._metadata = self.entries.pop(_METADATA, None)
        self._start = _LENGTH.size + length
        reached, last = 0, None
        for begin, end, name in sorted(map(self._span, self.entries)):
            if begin < reached:
                raise file.error(f"the offsets of tensors {last!r} and {name!r} overlap")
            if begin > reached:
                raise file.error(f"{begin - reached} bytes before tensor {name!r} belong to none")
            reached, last = end, name
        file.require(self._start + reached, f"tensor {last!r}")
        # Only this reveals a header length that is too small, which would shift every value.
        if extra := file.size - self._start - reached:
            raise file.error(f"it has {extra} bytes after its last tensor")

    def skeleton(self) -> Any:
        """Return the structure of the tree that `save` stored, or None if it is a flat file."""
        if not isinstance(self._metadata, dict) or trees.METADATA_KEY not in self._metadata:
            return None
        try:
            return trees.decode(self._metadata[trees.METADATA_KEY])
        except ValueError as error:
            raise self.file.error(str(error)) from None

    def _span(self, name: str) -> tuple[int, int, str]:
        try:
            entry = self.entries[name]
            code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            sound = type(code) is str and type(shape) is list
            sound = sound and all([type(n) is int and n >= 0 for n in (begin, end, *shape)])
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound or begin > end:
            raise self.file.error(f"tensor {name!r} lacks a valid dtype, shape or data_offsets")
        return begin, end, name

    def tensor(self, name: str) -> Stored:
        """Return one tensor. Only here is its dtype needed, so unreadable ones can be skipped."""
        entry = self.entries[name]
        code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if code not in _DTYPES:
            raise self.file.error(
                f"tensor {name!r} has the dtype {code!r}, which NumPy cannot hold; "
                "choose the others with names="
            )
        if code == "F4":  # its shape counts values, of which an item has two
            if not shape or shape[-1] % 2:
                raise self.file.error(f"tensor {name!r} is F4, and its rows are not whole bytes")
            shape = [*shape[:-1], shape[-1] // 2]
        stored = Stored(_dtype(code), tuple(shape), self._start + begin)
        self.file.check_layout(stored, f"tensor {name!r}")
        if stored.nbytes != end - begin:
            raise self.file.error(
                f"tensor {name!r} is {code} of shape {stored.shape}, which takes "
                f"{stored.nbytes} bytes, but its offsets span {end - begin}"
            )
        return stored


def checked_metadata(metadata: object) -> dict[str, str] | None:
    """Return a copy of a user's metadata, or raise if a header cannot have it."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise TypeError("metadata must be a dict whose keys and values are all str")
    if trees.METADATA_KEY in metadata:
        raise ValueError(
            f"the metadata key {trees.METADATA_KEY!r} is reserved for a tree's structure"
        )
    return dict(metadata)


@cache
def dtype_code(dtype: np.dtype[Any]) -> str:
    """Return the format's name for a native dtype, or raise TypeError if it has none."""
    if (code := _CODES.get(dtype_name(dtype))) is None:
        raise TypeError(
            f"it is {dtype}, which safetensors lacks; save a view of it as integers, or save it "
            "alone, as .npy"
        )
    return code


def make_header(
    layouts: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]], metadata: dict[str, str] | None
) -> tuple[bytes, list[str]]:
    """Return the header for these dtypes and shapes, and the order in which their data follows."""
    entries: dict[str, Any] = {} if metadata is None else {_METADATA: metadata}
    for name, (dtype, shape) in layouts.items():
        if name == _METADATA:
            raise ValueError(f"safetensors reserves the name {name!r}; use metadata=")
        code = dtype_code(dtype)
        if code == "F4":
            shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        entries[name] = {"dtype": code, "shape": shape}
    # Widest first, so that every tensor is aligned for readers that map the file.
    order = sorted(layouts, key=lambda name: -layouts[name][0].itemsize)
    end = 0
    for name in order:
        dtype, shape = layouts[name]
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name]["data_offsets"] = (begin, end)
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH.size)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the header would take {len(text)} bytes, over the limit of 100 MB")
    if _too_many_values(text):
        raise ValueError(f"the header would be {_TOO_MANY}; save several files")
    return _LENGTH.pack(len(text)) + text, order
