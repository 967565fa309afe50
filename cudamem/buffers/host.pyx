"""The host side of a copy: finding an object's memory, and holding it."""

cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES,
    PyBuffer_Release,
    PyObject_CheckBuffer,
    PyObject_GetBuffer,
)

from cudamem.buffers.base cimport Buffer
from cudamem.buffers.dlpack cimport cpu_array
from cudamem.buffers.items cimport item_type
from cudamem.transfer.layout cimport convert_byte_order, describe

import sys

import numpy as np

from cudamem.buffers.items import is_native

cdef object _ndarray = np.ndarray


cdef object host_array(object source):
    """`source` as a NumPy array that shares its memory, or None if it is not host memory."""
    if type(source) is _ndarray:
        return source
    if isinstance(source, _ndarray):
        if "numpy.ma" in sys.modules and np.ma.is_masked(source):
            raise TypeError("a buffer cannot keep a mask; use array.filled() or array.data")
        return np.asarray(source)
    if isinstance(source, np.generic):
        array = np.asarray(source)
        array.flags.writeable = False  # it is a copy
        return array
    if isinstance(source, Buffer):
        return source.numpy() if (<Buffer>source)._on_host else None
    if hasattr(source, "__cuda_array_interface__"):
        return None
    if hasattr(source, "__dlpack__"):
        try:
            return cpu_array(source)
        except (BufferError, RuntimeError, TypeError):
            if not PyObject_CheckBuffer(source):
                raise
    if not PyObject_CheckBuffer(source):
        return None
    view = memoryview(source)
    return np.asarray(view).view(np.uint8) if view.format[-1:] == "c" else np.asarray(view)


cdef object require_host_array(object source):
    """Like `host_array`, for a source: it also takes lists and numbers, and raises for the rest."""
    array = host_array(source)
    if array is not None:
        return array
    if isinstance(source, (list, tuple, range, int, float, complex)):
        return np.asarray(source)
    if isinstance(source, Buffer) or hasattr(source, "__cuda_array_interface__"):
        raise TypeError(f"this {type(source).__name__} is on a GPU already; use cudamem.asbuffer")
    if hasattr(source, "__array__"):
        return np.asarray(source)
    raise TypeError(f"expected a host array or a buffer, not {type(source).__name__}")


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class HostSide:
    """An array's memory, held for as long as a copy may use it."""

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef object shape(self):
        """The array's shape; an int for one dimension."""
        if self.view.ndim == 1:
            return self.view.shape[0]
        return tuple([self.view.shape[axis] for axis in range(self.view.ndim)])

    cdef Range range(self, bint write) noexcept:
        return Range(self.layout.low, self.layout.high, write)


cdef HostSide host_side(object array):
    cdef HostSide host = HostSide.__new__(HostSide)
    dtype = array.dtype
    host.item = item_type(dtype)
    PyObject_GetBuffer(array, &host.view, PyBUF_STRIDES)
    describe(&host.layout, &host.view)
    if dtype is not host.item.dtype and not is_native(dtype):
        convert_byte_order(&host.layout, dtype)
    return host
