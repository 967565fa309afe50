"""Checking dtypes, shapes and single values."""

cimport cython

import operator
from contextlib import suppress
from importlib import import_module

import numpy as np

from cudamem.runtime.options import MAX_BYTES, parse_integer

cdef enum:
    MAX_DIMS = 32
    MAX_REMEMBERED = 1024

cdef dict _DLPACK_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
cdef dict _DLPACK_ML_TYPES = {
    "bfloat16": 4, "float8_e3m4": 7, "float8_e4m3": 8, "float8_e4m3b11fnuz": 9, "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13, "float8_e8m0fnu": 14,
}
cdef dict _DLPACK_NAMES = {
    (0, 8): "int8", (0, 16): "int16", (0, 32): "int32", (0, 64): "int64",
    (1, 8): "uint8", (1, 16): "uint16", (1, 32): "uint32", (1, 64): "uint64",
    (2, 16): "float16", (2, 32): "float32", (2, 64): "float64",
    (5, 64): "complex64", (5, 128): "complex128", (6, 8): "bool",
    **{(code, 16 if code == 4 else 8): name for name, code in _DLPACK_ML_TYPES.items()},
}
cdef dict _known = {}
cdef ItemType _latest = None  # the last that was found there, since a dtype is slow to hash
cdef uint64_t _max_bytes = MAX_BYTES


@cython.final
cdef class ItemType:
    """A dtype that a buffer can have, with what the exchange protocols call it."""


cdef object _as_dtype(object spec):
    if spec is None:
        raise TypeError("dtype must be a NumPy dtype, not None")
    try:
        return np.dtype(spec)
    except SyntaxError:  # NumPy evaluates part of the text
        raise TypeError(f"data type {spec!r:.80} not understood") from None
    except TypeError:
        import_module("ml_dtypes")  # teaches NumPy the names of bfloat16 and fp8
        return np.dtype(spec)


cdef ItemType _describe(object spec):
    cdef ItemType item = ItemType.__new__(ItemType)
    dtype = _as_dtype(spec)
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which cannot live in GPU memory")
    if dtype.subdtype is not None:
        raise TypeError(f"dtype {dtype} has a shape of its own; put that in the buffer's shape")
    if dtype.itemsize == 0:
        raise TypeError(f"dtype {dtype} has no size; give it one, as in 'S8'")
    item.dtype = dtype = dtype if is_native(dtype) else dtype.newbyteorder("=")
    item.size = dtype.itemsize
    item.has_fields = dtype.names is not None
    if dtype.type.__module__.startswith("ml_dtypes"):
        # Their own type strings would pass some of them off as IEEE floats.
        item.typestr = f"|V{item.size}"
        item.dlpack_code = _DLPACK_ML_TYPES.get(dtype.name, -1)
    else:
        item.typestr = dtype.str
        code = _DLPACK_KINDS.get(dtype.kind, -1)
        item.dlpack_code = code if (code, 8 * item.size) in _DLPACK_NAMES else -1
    return item


def is_native(dtype):
    """Return whether every number in `dtype`, at any depth, is in the machine's byte order."""
    if dtype.names is None:
        return dtype.base.isnative if dtype.subdtype is None else is_native(dtype.base)
    return all([is_native(dtype.fields[name][0]) for name in dtype.names])


cdef ItemType item_type(object dtype):
    global _latest
    if _latest is not None and dtype is _latest.dtype:
        return _latest
    try:
        item = _known.get(dtype)
    except TypeError:  # a list of fields
        return _describe(dtype)
    if item is None:
        item = _describe(dtype)
        # Anything with a `dtype` will do as one, and must not be kept: it may be a buffer.
        if len(_known) < MAX_REMEMBERED and isinstance(dtype, (str, type, np.dtype)):
            _known[dtype] = item
    elif (<ItemType>item).dlpack_code >= 0:  # a record or a string can be resized in place
        _latest = <ItemType>item
    return <ItemType>item


cdef ItemType item_type_of_dlpack(int code, int bits):
    name = _DLPACK_NAMES.get((code, bits))
    if name is None:
        raise BufferError(f"DLPack type code {code} with {bits} bits has no NumPy dtype")
    return item_type(name)


cdef tuple parse_shape(object shape, uint64_t itemsize, uint64_t* nbytes):
    """The shape as a tuple of ints; None stands for one dimension, which `nbytes` then gives."""
    cdef uint64_t total = itemsize, length
    cdef bint empty = False
    if isinstance(shape, (tuple, list)) or getattr(shape, "ndim", 0) == 1:
        dims = tuple([n if type(n) is int else parse_integer(n, "a dimension") for n in shape])
    else:
        dims = (parse_integer(shape, "shape (unless it is a tuple)"),)
    if len(dims) > MAX_DIMS:
        raise ValueError(f"a buffer can have at most {MAX_DIMS} dimensions, not {len(dims)}")
    for dim in dims:
        if dim < 0:
            raise ValueError(f"shape {dims} has a negative dimension")
        if dim > _max_bytes // total:
            raise ValueError(f"shape {dims} is too large: its size in bytes overflows")
        length = dim
        empty = empty or length == 0
        total *= max(length, <uint64_t>1)
    nbytes[0] = 0 if empty else total
    return None if len(dims) == 1 else dims


cdef bint is_c_order(tuple shape, object strides, uint64_t step) except -1:
    """Whether `strides`, in which an item measures `step`, lay out `shape` densely in C order."""
    if 0 in shape:
        return True
    for length, stride in zip(reversed(shape), reversed(strides)):
        if length != 1 and stride != step:
            return False
        step *= <uint64_t>length
    return True


cdef bint _is_float(object dtype) except -1:
    return dtype.kind in "fc" or "float" in dtype.name


cdef int _check_fit(object stored, object value) except -1:
    """Raise unless the array `stored` holds `value`, but for rounding."""
    dtype = stored.dtype
    if dtype.names is not None:
        if isinstance(value, (np.void, np.ndarray)) and value.dtype.names and value.ndim == 0:
            value = tuple(value[()])
        for index, name in enumerate(dtype.names):
            if stored.ndim == 0:  # arrays of records within records go by NumPy's own rules
                _check_fit(stored[name], value[index] if isinstance(value, tuple) else value)
        return 0
    given = np.asarray(value)
    if dtype.kind in "SU":
        same = stored == given.astype(dtype.kind)
    elif dtype.kind in "mM" or dtype.type is np.void:
        return 0
    elif given.dtype.kind in "SU" or value is None:
        raise TypeError(f"cannot fill a buffer of {dtype} with {value!r}")
    elif _is_float(dtype):
        same = np.isfinite(stored) == np.isfinite(given.astype(complex))
    else:
        same = stored.astype(object) == given.astype(object)
    if not np.all(same):
        raise ValueError(f"{value!r} does not fit in {dtype}")
    return 0


cdef bytes item_bytes(ItemType item, object value):
    """`value` as one item. Floats round; anything else that would change is refused."""
    dtype = item.dtype
    if value is None or (isinstance(value, (str, bytes)) and dtype.kind in "biufc"):
        raise TypeError(f"cannot fill a buffer of {dtype} with {value!r}")
    if dtype.names is None and np.ndim(value) != 0:
        raise ValueError("fill takes one value; to copy an array, use copy_from")
    if dtype.kind != "c" and dtype.names is None and np.iscomplexobj(value):
        raise TypeError(f"cannot fill a buffer of {dtype} with the complex number {value!r}")
    if not isinstance(value, (int, np.generic, np.ndarray)) and hasattr(value, "__index__"):
        with suppress(TypeError):  # another library's float has the method too
            value = operator.index(value)
    holder = np.zeros((), dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        holder[()] = value
        _check_fit(holder, value)
    return holder.tobytes()


BYTE = item_type("uint8")
