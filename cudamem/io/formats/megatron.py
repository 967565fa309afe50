"""Indexed datasets of Megatron and fairseq: PREFIX.bin holds the tokens, PREFIX.idx their type.

The index is a header; then an int32 length for each sequence, and an int64 byte offset for each.
Megatron adds a count of document boundaries to the header, an int64 for each boundary, and in
multimodal data an int8 for each sequence. Only the index's size tells the two apart.
"""

import os
import struct
from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.io.formats.files import File, Stored

_MAPPED, _LEGACY, _HUFFMAN = MAGICS = b"MMIDIDX\0\0", b"TNTIDX\0\0", b"HUFFIDX\0\0"
_HEADER = struct.Struct("<9xQBQ")  # version, type, sequences
_LEGACY_HEADER = struct.Struct("<8xQQ8xQQ")  # version, type, sequences, dimensions
# 6 and 7 are floats, whose widths differ from one project to the next.
_INTEGERS = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


def data_path(path: str) -> str:
    """Return the .bin beside an .idx; and any other path as it is."""
    data = path.removesuffix(".idx") + ".bin"
    return data if path.endswith(".idx") and os.path.lexists(data) else path


def is_repeat(path: str, paths: Container[str]) -> bool:
    """Return whether `path` is the index of a .bin that is among `paths` too."""
    data = data_path(path)
    return data != path and data in paths


def index_path(path: str) -> str | None:
    """Return the .idx beside a .bin, if there is one."""
    index = path.removesuffix(".bin") + ".idx"
    return index if path.endswith(".bin") and os.path.lexists(index) else None


def read_index(index: File, data: File) -> Stored:
    """Return the tokens in `data`, having checked that `index` was made for it."""
    if index.head.startswith(_MAPPED):
        dtype, nbytes = _read_mapped(index)
    elif index.head.startswith(_LEGACY):
        dtype, nbytes = _read_legacy(index)
    elif index.head.startswith(_HUFFMAN):
        raise index.error("its tokens are Huffman-coded; write them with --dataset-impl mmap")
    else:
        raise index.error("this is not a Megatron index; to ignore it, give the .bin a dtype")
    data.require(nbytes, f"the tokens that {index.path} lists")
    if data.size != nbytes:
        raise data.error(f"it has {data.size} bytes, but {index.path} lists only {nbytes}")
    return Stored(dtype, (nbytes // dtype.itemsize,), 0)


def read_documents(index: File) -> NDArray[np.int64]:
    """Return the token at which each document starts, then their total. Call `read_index` first.

    A sequence that the index puts in no document is one by itself.
    """
    if index.head.startswith(_LEGACY):
        _, (sequences, dimensions) = _read_header(index, _LEGACY_HEADER)
        start, boundaries = _LEGACY_HEADER.size + 8, _integer(index, _LEGACY_HEADER.size, 8)
        offsets = _table(index, start + 8 * (sequences + 1), sequences + 1)
        marks = _table(index, start + 16 * (sequences + 1) + 8 * dimensions, boundaries)
        wrong = np.append(offsets[:1] != 0, offsets[1:] < offsets[:-1])
    else:
        dtype, (sequences,) = _read_header(index, _HEADER)
        has_marks = index.size != _HEADER.size + 12 * sequences
        start = _HEADER.size + 8 * has_marks
        lengths = np.frombuffer(index.read(start, 4 * sequences, "its sequences"), "<i4")
        offsets = np.zeros(sequences + 1, np.int64)
        np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
        places = _table(index, start + 4 * sequences, sequences)
        wrong = (lengths < 0) | (places != offsets[:-1] * dtype.itemsize)
        marks = _table(
            index, start + 12 * sequences, _integer(index, _HEADER.size, 8) if has_marks else 0
        )
    if wrong.any():
        raise index.error(
            f"it is damaged: sequence {wrong.argmax()} does not follow on from the one before"
        )
    if marks.size and marks[0] != 0:
        marks = np.append(0, marks)
    if (wrong := (marks[1:] < marks[:-1]) | (marks[1:] > sequences)).any():
        raise index.error(
            f"it is damaged: document {wrong.argmax()} ends at sequence "
            f"{marks[wrong.argmax() + 1]} of {sequences}, having begun at {marks[wrong.argmax()]}"
        )
    return np.concatenate([offsets[marks[:-1]], offsets[marks[-1] if marks.size else 0 :]])


def _table(index: File, offset: int, count: int) -> NDArray[np.int64]:
    return np.frombuffer(index.read(offset, 8 * count, "its sequences"), "<i8")


def _read_header(index: File, layout: struct.Struct) -> tuple[np.dtype[Any], list[int]]:
    version, code, *counts = layout.unpack(index.read(0, layout.size, "the index's header"))
    if version != 1:
        raise index.error(f"index version {version} is unknown; version 1 is read")
    if code not in _INTEGERS:
        raise index.error(f"its type code, {code}, is not that of an integer")
    return np.dtype(_INTEGERS[code]), counts


def _integer(index: File, offset: int, nbytes: int, signed: bool = True) -> int:
    return int.from_bytes(index.read(offset, nbytes, "its sequences"), "little", signed=signed)


def _require_size(index: File, end: int, optional: int = 0) -> None:
    index.require(end, "its sequences")
    if index.size not in (end, end + optional):
        raise index.error(f"it has {index.size - end} bytes more than its header accounts for")


def _read_mapped(index: File) -> tuple[np.dtype[Any], int]:
    dtype, (sequences,) = _read_header(index, _HEADER)
    start = _HEADER.size
    if index.size != start + 12 * sequences:  # so not fairseq's
        boundaries = _integer(index, start, 8, signed=False)
        start += 8
        _require_size(index, start + 12 * sequences + 8 * boundaries, sequences)
    if not sequences:
        return dtype, 0
    # They lie end to end, so the last tells the total.
    length = _integer(index, start + 4 * (sequences - 1), 4)
    last = _integer(index, start + 12 * sequences - 8, 8)
    if length < 0 or last < 0 or last % dtype.itemsize:
        raise index.error(f"it is damaged: its last sequence has {length} tokens at {last}")
    return dtype, last + length * dtype.itemsize


def _read_legacy(index: File) -> tuple[np.dtype[Any], int]:
    """The "lazy" and "cached" index: two tables of offsets, the second in tokens, then sizes."""
    dtype, (sequences, dimensions) = _read_header(index, _LEGACY_HEADER)
    start, tables = _LEGACY_HEADER.size, 16 * (sequences + 1)
    if index.size == start + tables + 8 * dimensions:
        raise index.error(
            "this is fairseq's legacy index, whose tokens are stored plus one; "
            "write them with --dataset-impl mmap"
        )
    boundaries = _integer(index, start, 8, signed=False)
    _require_size(index, start + 8 + tables + 8 * (dimensions + boundaries))
    return dtype, _integer(index, start + tables, 8) * dtype.itemsize
