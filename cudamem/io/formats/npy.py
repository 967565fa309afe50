"""The header of NumPy's .npy files, versions 1 to 3."""

import ast
import re
import struct
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as numpy_format

from cudamem.io.arrays import native_dtype
from cudamem.io.formats.files import File, Stored

MAGIC = b"\x93NUMPY"
# Room for 30,000 fields. A header is parsed as Python, which takes up to 500 bytes for each token.
MAX_HEADER_BYTES = 1_000_000
MAX_HEADER_TOKENS = 200_000
_TOKEN = re.compile(rb"'[^',{]*'|\S")  # strings with these take more parsing
_LIMIT = "the limit of 1 MB or about 30,000 fields"
_ALIGNMENT = 64
_LENGTHS = {1: struct.Struct("<H"), 2: struct.Struct("<I"), 3: struct.Struct("<I")}
_LONG_INTEGER = re.compile(r"(?<=[0-9])L(?=[0-9L, ]{0,999}\)[, ]*\})")  # in a shape from Python 2


def parse_header(read: Callable[[int], bytes], error: Callable[[str], Exception]) -> Stored:
    """Return the array that a header describes. `read` gives the bytes after MAGIC, in turn."""
    major, minor = read(2)
    if major not in _LENGTHS or minor:
        raise error(f".npy version {major}.{minor} is unknown; versions 1 to 3 are read")
    field = _LENGTHS[major]
    (length,) = field.unpack(read(field.size))
    if length > MAX_HEADER_BYTES:
        raise error(f"its header claims {length} bytes, over {_LIMIT}")
    text = read(length)
    if _too_large(text):
        raise error(f"its header is damaged, or over {_LIMIT}")
    try:
        dtype, shape, fortran = _parse(text.decode("utf-8" if major == 3 else "latin-1"))
    except Exception as failure:  # Python's parser raises many kinds
        cause = textwrap.shorten(str(failure)[:1000], 200) or type(failure).__name__
        raise error(f"the .npy header is damaged: {cause}") from None
    if dtype.hasobject:
        raise error("it holds pickled Python objects, and nothing is ever unpickled")
    # With at most one axis longer than 1, or no items, both orders are the same bytes.
    fortran = fortran and 0 not in shape and sum(n > 1 for n in shape) > 1
    return Stored(dtype, shape, len(MAGIC) + 2 + field.size + length, fortran)


def read_header(file: File) -> Stored:
    """Return the array in a .npy file."""
    position = len(MAGIC)

    def read(nbytes: int) -> bytes:
        nonlocal position
        position += nbytes
        return file.read(position - nbytes, nbytes, "the .npy header")

    stored = file.check(parse_header(read, file.error), "the array")
    end = stored.offset + stored.nbytes
    if file.peek(end, len(MAGIC)) == MAGIC:
        raise file.error("it holds several arrays, one after another; save each to its own file")
    if end < file.size:
        raise file.error(
            f"it has {file.size - end} bytes after its array of shape {stored.shape}; "
            "if they are rows that were appended, save the whole array again"
        )
    return stored


def _too_large(text: bytes) -> bool:
    return len(text) > MAX_HEADER_BYTES or len(_TOKEN.findall(text)) > MAX_HEADER_TOKENS


def _parse(text: str) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    """NumPy's reader is private for version 3, and can take gigabytes to refuse a syntax error."""
    header = ast.literal_eval(_LONG_INTEGER.sub("", text))
    if not isinstance(header, dict) or header.keys() != {"descr", "fortran_order", "shape"}:
        raise ValueError("it is not a dict of descr, fortran_order and shape")
    description, fortran, shape = header["descr"], header["fortran_order"], header["shape"]
    if not (type(fortran) is bool and type(shape) is tuple and all(type(n) is int for n in shape)):
        raise ValueError("its shape or fortran_order is not valid")
    if description == ">V2":  # NumPy would drop the order
        raise ValueError("it is for byte-swapped bfloat16; save that in the machine's byte order")
    if description in ("<f1", ">f1", "|f1"):  # np.save writes this, and cannot read it
        return native_dtype("float8_e5m2"), shape, fortran
    if description == "<c4":  # and this
        return native_dtype("complex32"), shape, fortran
    return numpy_format.descr_to_dtype(description), shape, fortran


def make_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Return the header for a C-order array, or raise TypeError if it cannot name `dtype`."""
    try:
        description = numpy_format.dtype_to_descr(dtype)
        faithful = numpy_format.descr_to_dtype(description) == dtype
    except (TypeError, ValueError):
        faithful = False
    if not faithful:
        raise TypeError(
            f"a .npy file cannot record the dtype {dtype}; save a view as plain integers, or for "
            "bfloat16 and fp8, a dict such as {'x': array}, which is written as safetensors"
        )
    # Escaping the names of fields makes version 3 unnecessary.
    text = ascii({"descr": description, "fortran_order": False, "shape": shape}).encode()
    if _too_large(text + bytes(_ALIGNMENT)):
        raise ValueError(f"the .npy header would be over {_LIMIT}; save the fields apart")
    major = 1 if len(text) + _ALIGNMENT < 2**16 else 2
    field = _LENGTHS[major]
    text += b" " * (-(len(MAGIC) + 2 + field.size + len(text) + 1) % _ALIGNMENT) + b"\n"
    return MAGIC + bytes([major, 0]) + field.pack(len(text)) + text
