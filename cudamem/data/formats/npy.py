"""The header of NumPy's .npy files, versions 1 to 3."""

import io
import re
import struct
import textwrap
from typing import Any

import numpy as np
from numpy.lib import format as numpy_format

from cudamem.data.formats.files import File, Stored

MAGIC = b"\x93NUMPY"
# Room for 300,000 fields. A header is parsed as Python, which takes 100 times its size in memory.
MAX_HEADER_BYTES = 10_000_000
_ALIGNMENT = 64
_LENGTHS = {1: struct.Struct("<H"), 2: struct.Struct("<I"), 3: struct.Struct("<I")}
# np.save writes this for float8_e5m2, and cannot read it. Its other fp8 types are opaque bytes.
_ONE_BYTE_FLOAT = re.compile(rb"(?<='descr': ')[<>|]f1(?=')")


def read_header(file: File) -> Stored:
    """Return the array in a .npy file."""
    major, minor = file.read(len(MAGIC), 2, "the .npy header")
    if major not in _LENGTHS or minor:
        raise file.error(f".npy version {major}.{minor} is unknown; versions 1 to 3 are read")
    field = _LENGTHS[major]
    start = len(MAGIC) + 2 + field.size
    (length,) = field.unpack(file.read(start - field.size, field.size, "the .npy header"))
    if length > MAX_HEADER_BYTES:
        raise file.error(f"its header claims {length} bytes, over the limit of 10 MB")
    text = _ONE_BYTE_FLOAT.sub(b"|V1", file.read(start, length, "the .npy header"))
    try:
        if major == 3:  # NumPy has no public reader for it, but it is version 2 in UTF-8
            text = text.decode().encode("ascii", "backslashreplace")
        shape, fortran, dtype = numpy_format.read_array_header_2_0(
            io.BytesIO(_LENGTHS[2].pack(len(text)) + text), max_header_size=len(text)
        )
    except Exception as error:  # Python's parser raises many kinds
        cause = textwrap.shorten(str(error)[:1000], 200) or type(error).__name__
        raise file.error(f"the .npy header is damaged: {cause}") from None
    if dtype.hasobject:
        raise file.error("it holds pickled Python objects, and nothing is ever unpickled")
    # With at most one axis longer than 1, or no items, both orders are the same bytes.
    fortran = fortran and 0 not in shape and sum(n > 1 for n in shape) > 1
    return file.check(Stored(dtype, tuple(map(int, shape)), start + length, fortran), "the array")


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
    major = 1 if len(text) + _ALIGNMENT < 2**16 else 2
    field = _LENGTHS[major]
    text += b" " * (-(len(MAGIC) + 2 + field.size + len(text) + 1) % _ALIGNMENT) + b"\n"
    return MAGIC + bytes([major, 0]) + field.pack(len(text)) + text
