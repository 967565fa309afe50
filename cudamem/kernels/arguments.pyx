"""Turning Python objects into a kernel's parameters."""

from cpython.buffer cimport PyBUF_FULL_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Malloc
from cpython.object cimport PyObject
from libc.math cimport isinf
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from cudamem.buffers.base cimport Buffer, is_pooled, require_open, root_of
from cudamem.buffers.host cimport host_array
from cudamem.buffers.interop.array_interface cimport import_gpu_array
from cudamem.buffers.interop.dlpack cimport import_dlpack
from cudamem.memory.allocator.allocation cimport PAGES
from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.handles cimport address_in
from cudamem.runtime.stream cimport default_stream, reopened, stream_confirm

import ctypes
import operator
from types import SimpleNamespace

import numpy as np

from cudamem.buffers.flags import HostFlags
from cudamem.buffers.interop.tensors import is_tensor, plain
from cudamem.buffers.items import is_native
from cudamem.memory.access import Access

cdef enum:
    MAX_BYTES = 32768  # of all a kernel's parameters
    SPARE_POINTERS = 1024

cdef int _MAPPED = HostFlags.MAPPED
cdef object _CTYPES_VALUE = ctypes.c_int.__mro__[-2]
# Scalar types that lend their bytes through the buffer protocol.
cdef dict _SORTS = {
    **{np.dtype(code).type: INTEGER for code in "?bBhHiIlLqQ"},
    **{np.dtype(code).type: FLOAT for code in "fd"},
    **{np.dtype(code).type: UNTYPED for code in "eFD"},
    **{kind: FLOAT if kind._type_ in "fd" else INTEGER for kind in vars(ctypes).values()
       if isinstance(kind, type) and getattr(kind, "_type_", None) in tuple("?bBhHiIlLqQPfd")},
}
cdef tuple _SORT_NAMES = ("of no known type", "an integer or a pointer", "floating-point",
                          "a struct or a vector")
cdef char[MAX_BYTES] _zeros


cdef Stream choose_launch_stream(Code code, tuple args, object stream):
    cdef Stream chosen
    if stream is not None:
        return code.own(stream, "kernel")
    for arg in args:
        if isinstance(arg, Buffer) and (<Buffer>arg)._open:
            chosen = (<Buffer>arg)._stream
            if chosen is not None and chosen._device is code.device:
                if chosen._creator is not None:
                    stream_confirm(chosen)
                return chosen
    return default_stream(code.device)


cdef inline size_t _padded(size_t size) noexcept:
    return (size + 7) & ~<size_t>7


cdef int _refuse(Parameter parameter, str given, Sort sort) except -1:
    if sort != UNTYPED and parameter.sort != UNTYPED and sort != parameter.sort:
        raise TypeError(f"the parameter is {_SORT_NAMES[<int>parameter.sort]}, and {given} is not; "
                        "nothing is cast")
    raise TypeError(f"the parameter has {parameter.size} bytes, which {given} cannot fill")


cdef inline bint _suits(Parameter parameter, size_t size, Sort sort) noexcept:
    return (parameter.size == 0 or parameter.size == size) and not (
        (sort == INTEGER and parameter.sort == FLOAT)
        or (sort == FLOAT and parameter.sort == INTEGER))


cdef inline int _put(Arguments* packed, const void* value, size_t size) except -1:
    memcpy(packed.next_value, value, size)
    packed.next_value += _padded(size)
    return 0


cdef inline int _put_address(Arguments* packed, Parameter parameter, uint64_t address) except -1:
    if not _suits(parameter, 8, INTEGER):
        _refuse(parameter, "an array's address", INTEGER)
    return _put(packed, &address, 8)


cdef int _require_reach(Buffer buf, DeviceState device) except -1:
    """Refuse another device's memory that would fault, and take the whole context with it."""
    cdef Buffer root = root_of(buf)
    cdef int there = buf._stream._device.context.ordinal
    if is_pooled(root) and root._allocation.backing == PAGES:
        access = root._pool.access(device.context.ordinal)
        if access == Access.READ_WRITE or (access == Access.READ and buf._readonly):
            return 0
    elif address_in(device.context, buf._ptr):
        return 0
    raise ValueError(f"the kernel is on device {device.context.ordinal}, but the array is on "
                     f"device {there}; copy it over, or use its pool's set_access")


cdef inline int _put_buffer(
    Arguments* packed, Parameter parameter, Buffer buf, DeviceState device
) except -1:
    cdef uint64_t address = buf._ptr
    cdef Buffer root
    require_open(buf)
    if buf._on_host:
        root = root_of(buf)
        if not root._host_flags & _MAPPED:
            raise ValueError("a kernel reaches a PinnedHostBuffer only if it is made with "
                             "mapped=True; or copy it to a DeviceBuffer")
        address = root._device_ptr + (address - root._ptr) if buf._nbytes else 0
    elif buf._stream._device.context.ordinal != device.context.ordinal and buf._nbytes:
        _require_reach(buf, device)
    packed.operands[packed.operand_count].buffer = <PyObject*>buf
    packed.operand_count += 1
    return _put_address(packed, parameter, address)


cdef inline int _put_integer(Arguments* packed, Parameter parameter, object value) except -1:
    # With no size to go by, the driver takes as many of the low bytes as it needs.
    cdef int overflow = 0, bits = 8 * parameter.size or 64
    cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow)
    if parameter.sort == FLOAT or parameter.sort == RECORD or bits > 64:
        _refuse(parameter, "a Python int", INTEGER)
    if parameter.size == 0 and (overflow or not -(1 << 31) <= value < 1 << 31):
        _refuse_unsized(parameter, f"an int as large as {value}", INTEGER, "np.int64 or np.uint64")
    if overflow > 0 and bits == 64 and value < 1 << 64:
        number = <int64_t><uint64_t>value
    elif overflow or (bits < 64 and not -(<int64_t>1 << (bits - 1)) <= number < <int64_t>1 << bits):
        raise ValueError(f"{value} does not fit in the parameter's {bits} bits")
    return _put(packed, &number, 8)


cdef inline int _put_real(Arguments* packed, size_t size, double value) except -1:
    cdef float narrow = <float>value
    if isinf(narrow) and size == 4 and not isinf(value):
        raise ValueError(f"{value} is too large for a 32-bit float")
    memcpy(packed.next_value, <void*>&narrow if size == 4 else <void*>&value, size)
    packed.next_value += size
    return 0


cdef int _refuse_unsized(Parameter parameter, str given, Sort sort, str examples) except -1:
    if parameter.size == 0:
        raise TypeError(f"this driver does not tell a parameter's size, so {given} is ambiguous; "
                        f"pass {examples}")
    if parameter.size == 2 and sort == FLOAT and parameter.sort != INTEGER:
        raise TypeError(f"{given} is ambiguous for two bytes; pass np.float16 or a bfloat16")
    return _refuse(parameter, given, sort)


cdef inline int _put_float(Arguments* packed, Parameter parameter, double value) except -1:
    if parameter.size not in (4, 8) or parameter.sort == INTEGER or parameter.sort == RECORD:
        _refuse_unsized(parameter, "a Python float", FLOAT, "np.float32 or np.float64")
    _put_real(packed, parameter.size, value)
    packed.next_value += 8 - parameter.size
    return 0


cdef int _put_complex(Arguments* packed, Parameter parameter, object value) except -1:
    if parameter.size not in (8, 16) or parameter.sort == INTEGER or parameter.sort == FLOAT:
        _refuse_unsized(parameter, "a Python complex", RECORD, "np.complex64 or np.complex128")
    _put_real(packed, parameter.size // 2, value.real)
    return _put_real(packed, parameter.size // 2, value.imag)


cdef int _put_bytes(Arguments* packed, Parameter parameter, value, source, Sort sort) except -1:
    """Copy a typed `value`, whose bytes `source` lends."""
    cdef Py_buffer view
    PyObject_GetBuffer(source, &view, PyBUF_FULL_RO)
    try:
        if not _suits(parameter, view.len, sort):
            _refuse(parameter, f"this {type(value).__name__} of {view.len} bytes",
                    UNTYPED if parameter.sort == RECORD else sort)
        if parameter.size == 0 and packed.next_value - <char*>packed.heap + view.len > MAX_BYTES:
            raise ValueError(f"a kernel takes less than {<int>MAX_BYTES} bytes of parameters")
        return _put(packed, view.buf, view.len)
    finally:
        PyBuffer_Release(&view)


cdef object _gpu_array(object source, Stream stream):
    """Another library's array as a Buffer, or None."""
    cdef Buffer buf = Buffer.__new__(Buffer)
    stream = reopened(stream)
    # Asked for DLPack, a library has our stream wait for its own, which would ruin a capture.
    cdef bint capturing = stream.is_capturing
    if capturing and is_tensor(source) and source.is_cuda:
        import_dlpack(buf, plain(source).__dlpack__(stream=-1), stream, strict=False)
        return buf
    if capturing and hasattr(source, "__cuda_array_interface__"):
        source = SimpleNamespace(__cuda_array_interface__=source.__cuda_array_interface__,
                                 dtype=getattr(source, "dtype", None), array=source)
    return buf if import_gpu_array(buf, source, stream, strict=False) else None


cdef object _put_other(Arguments* packed, Parameter parameter, object arg, Stream stream):
    """The less common kinds. Returns the Buffer that it made for a foreign array, else None."""
    if isinstance(arg, np.generic):
        if arg.dtype.hasobject or arg.dtype.kind == "U" or not is_native(arg.dtype):
            raise TypeError(f"a kernel cannot read {arg.dtype}")
        _put_bytes(packed, parameter, arg, np.asarray(arg).tobytes(), UNTYPED)
    elif isinstance(arg, _CTYPES_VALUE):
        _put_bytes(packed, parameter, arg, arg, UNTYPED)
    elif isinstance(arg, int):
        _put_integer(packed, parameter, operator.index(arg))
    elif isinstance(arg, float):
        _put_float(packed, parameter, arg)
    elif isinstance(arg, complex):
        _put_complex(packed, parameter, arg)
    else:
        buf = None if isinstance(arg, np.ndarray) else _gpu_array(arg, stream)
        if buf is not None:
            _put_buffer(packed, parameter, buf, stream._device)
            return buf
        if host_array(arg) is not None:
            raise TypeError(f"this {type(arg).__name__} is in host memory; copy it with "
                            "DeviceBuffer.from_host, or pass one item by value as array[index]")
        if not hasattr(arg, "__index__"):
            raise TypeError(f"a kernel cannot take a {type(arg).__name__}; pass a buffer, a GPU "
                            "array, None, a number, a NumPy scalar or a ctypes value")
        _put_integer(packed, parameter, operator.index(arg))
    return None


cdef int _make_room(Arguments* packed, Signature* signature, size_t count) except -1:
    cdef size_t values = 0, pointers = count, index
    cdef char* space = <char*>packed.space
    if signature.known:
        for parameter in signature.parameters:
            values += _padded(parameter.size)
    else:
        # The driver reads what the kernel declares, however few and small the arguments are.
        values = 2 * MAX_BYTES + 8 * count
        pointers += SPARE_POINTERS
    cdef size_t total = values + pointers * sizeof(void*) + count * sizeof(Operand)
    if total > sizeof(packed.space):
        packed.heap = space = <char*>PyMem_Malloc(total)
        if space == NULL:
            raise MemoryError()
    packed.next_value = space
    packed.pointers = <void**>(space + values)
    packed.operands = <Operand*>(packed.pointers + pointers)
    packed.operand_count = 0
    for index in range(count, pointers):
        packed.pointers[index] = _zeros
    return 0


cdef list pack(Arguments* packed, Signature* signature, str kernel, tuple args, Stream stream):
    """Check and copy `args`. Returns None, or imported arrays that must outlive the launch call."""
    cdef size_t index = 0, count = len(args), expected = signature.parameters.size()
    cdef Parameter parameter = Parameter(0, UNTYPED)
    cdef list imported = None
    if signature.known and count != expected:
        raise TypeError(f"{kernel} takes {expected} argument{'' if expected == 1 else 's'}, "
                        f"not {count}")
    _make_room(packed, signature, count)
    try:
        for index in range(count):
            arg = args[index]
            if signature.known:
                parameter = signature.parameters[index]
            packed.pointers[index] = packed.next_value
            if type(arg) is int:
                _put_integer(packed, parameter, arg)
            elif type(arg) is float:
                _put_float(packed, parameter, arg)
            elif isinstance(arg, Buffer):
                _put_buffer(packed, parameter, <Buffer>arg, stream._device)
            elif arg is None:
                _put_address(packed, parameter, 0)
            elif (sort := _SORTS.get(type(arg))) is not None:
                _put_bytes(packed, parameter, arg, arg, <Sort><int>sort)
            elif (buf := _put_other(packed, parameter, arg, stream)) is not None:
                imported = [buf] if imported is None else imported + [buf]
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):
            raise
        raise type(error)(f"argument {index + 1} of {kernel}: {error}").with_traceback(
            error.__traceback__) from None
    return imported
