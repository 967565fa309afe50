"""Checking dtypes, shapes and single values."""

cimport cython

from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime

import operator
from contextlib import suppress
from copy import copy
from importlib import import_module
from math import prod

import numpy as np

from cudamem.buffers.values import check_fit, is_complex
from cudamem.runtime.options import MAX_BYTES, parse_integer

cdef enum:
    MAX_DIMS = 32
    MAX_REMEMBERED = 1024

# Two values to a byte, as PyTorch and safetensors keep them. NumPy has no such type.
PACKED_FP4 = np.dtype([("float4_e2m1fn_x2", np.uint8)])

# By name: the code, the bits and the lanes.
cdef dict _DLPACK_TYPES = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits, 1) for bits in (32, 64, 128)},
    **{f"float8_{form}": (code, 8, 1) for code, form in enumerate(
        ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"], 7)},
    "bfloat16": (4, 16, 1), "bool": (6, 8, 1), "float6_e2m3fn": (15, 6, 1),
    "float6_e3m2fn": (16, 6, 1), "float4_e2m1fn": (17, 4, 1), "float4_e2m1fn_x2": (17, 4, 2),
}
cdef dict _DLPACK_NAMES = {described: name for name, described in _DLPACK_TYPES.items()}
cdef dict _known = {}
cdef ItemType _latest = None  # the last that was found there, since a dtype is slow to hash
cdef uint64_t _max_bytes = MAX_BYTES


@cython.final
cdef class ItemType:
    """A dtype that a buffer can have, with what the exchange protocols call it."""


cdef object _as_dtype(object spec):
    if spec is None:
        raise TypeError("dtype must be a NumPy dtype, not None")
    if isinstance(spec, str) and spec in PACKED_FP4.names:
        return PACKED_FP4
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
    # The type strings of ml_dtypes would pass some of them off as IEEE floats.
    item.typestr = f"|V{item.size}" if dtype.type.__module__.startswith("ml_dtypes") else dtype.str
    item.dlpack_code, item.dlpack_bits, item.dlpack_lanes = _DLPACK_TYPES.get(
        dtype_name(dtype), (-1, 8, 1))
    return item


def dtype_name(dtype):
    """Return what PyTorch and ml_dtypes call `dtype`."""
    cdef RuntimeLock _runtime = lock_runtime()
    return PACKED_FP4.names[0] if dtype == PACKED_FP4 else dtype.name


def is_native(dtype):
    """Return whether every number in `dtype`, at any depth, is in the machine's byte order."""
    cdef RuntimeLock _runtime = lock_runtime()
    if dtype.names is None:
        return dtype.base.isnative if dtype.subdtype is None else is_native(dtype.base)
    return all([is_native(dtype.fields[name][0]) for name in dtype.names])


cdef inline bint _is_resizable(ItemType item) noexcept:
    """A record or a string can be resized in place."""
    return item.dlpack_code < 0 or item.has_fields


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
            # A dict may find a key by identity alone, even after its hash has changed.
            changeable = isinstance(dtype, np.dtype) and _is_resizable(<ItemType>item)
            _known[copy(dtype) if changeable else dtype] = item
    elif not _is_resizable(<ItemType>item):
        _latest = <ItemType>item
    return <ItemType>item


cdef ItemType item_type_of_dlpack(int code, int bits, int lanes):
    name = _DLPACK_NAMES.get((code, bits, lanes))
    if name is None:
        raise BufferError(f"DLPack type code {code} with {bits} bits has no NumPy dtype"
                          if lanes == 1 else "the DLPack tensor has vector items")
    try:
        return item_type(name)
    except TypeError:
        raise BufferError(f"{name} needs a newer ml_dtypes") from None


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


cdef bytes item_bytes(ItemType item, object value):
    """`value` as one item. Floats round; anything else that would change is refused."""
    dtype = item.dtype
    if value is None or (isinstance(value, (str, bytes)) and dtype.kind in "biufc"):
        raise TypeError(f"cannot fill a buffer of {dtype} with {value!r}")
    if dtype == PACKED_FP4:
        raise TypeError("each item holds two fp4 values; use zero() or memset()")
    if dtype.names is None and np.ndim(value) != 0:
        raise ValueError("fill takes one value; to copy an array, use copy_from")
    if not is_complex(dtype) and dtype.names is None and np.iscomplexobj(value):
        raise TypeError(f"cannot fill a buffer of {dtype} with the complex number {value!r}")
    if not isinstance(value, (int, np.generic, np.ndarray)) and hasattr(value, "__index__"):
        with suppress(TypeError):  # another library's float has the method too
            value = operator.index(value)
    holder = np.zeros((), dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        holder[()] = value
        check_fit(holder, value)
    return holder.tobytes()


BYTE = item_type("uint8")


cdef tuple indexed(tuple shape, object index, uint64_t* first, uint64_t* count):
    """The shape of what `index` selects, which is `count` items from `first`."""
    if not shape:
        raise IndexError("a 0-d buffer cannot be indexed")
    if isinstance(index, slice):
        start, stop, step = index.indices(shape[0])
        if step != 1:
            raise ValueError(f"a buffer is contiguous, so a slice's step must be 1, not {step}")
        selected = (max(stop - start, 0),) + shape[1:]
    elif isinstance(index, bool):
        raise TypeError("an index must be an integer or a slice, not bool")
    else:
        index = parse_integer(index, "an index (unless it is a slice; only the first axis has one)")
        if not -shape[0] <= index < shape[0]:
            raise IndexError(f"index {index} is out of range for length {shape[0]}")
        start, selected = index % shape[0], shape[1:]
    first[0], count[0] = start * prod(shape[1:]), prod(selected)
    return selected


cdef tuple reshaped(tuple arguments, uint64_t nbytes, ItemType item):
    """The shape that the arguments of `reshape` give to `nbytes` bytes."""
    cdef uint64_t needed = 0
    size = nbytes // item.size
    shape = arguments
    if not shape:
        raise TypeError("reshape needs a shape")
    if len(shape) == 1 and (isinstance(shape[0], (tuple, list)) or np.ndim(shape[0]) == 1):
        shape = tuple(shape[0])
    dims = [parse_integer(length, "a dimension") for length in shape]
    if dims.count(-1) == 1 and prod(dims) < 0:
        dims[dims.index(-1)] = size // -prod(dims)
    parsed = parse_shape(dims, item.size, &needed)
    if needed != nbytes:
        raise ValueError(f"cannot reshape {size} items into shape {shape}")
    return parsed


cdef str why_not_viewable(uint64_t address, uint64_t nbytes, ItemType item):
    if nbytes % item.size:
        return f"{nbytes} bytes are not a whole number of {item.size}-byte items"
    # A GPU reads a complex number in one access, so it needs the alignment of the whole.
    alignment = min(item.size, <uint64_t>16) if item.dtype.kind == "c" else item.dtype.alignment
    if address % alignment:
        return f"the address {address:#x} is not a multiple of {alignment}"
    return None


cdef tuple retyped(tuple shape, ItemType old, ItemType item):
    """`shape` with items of another size in its last dimension; None where it must become 1-D."""
    if item.size == old.size:
        return shape
    last, left_over = divmod(shape[-1] * old.size, item.size) if shape else (0, 1)
    return None if left_over else shape[:-1] + (last,)
