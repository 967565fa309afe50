"""The host side of a copy: finding an object's memory, and holding it."""

cimport cython
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

from cudamem.buffers.base cimport Buffer
from cudamem.buffers.interop.dlpack cimport cpu_array, dlpack_is_on_gpu
from cudamem.buffers.items cimport item_type
from cudamem.transfer.strided cimport convert_byte_order, describe

import sys

import numpy as np

from cudamem.buffers.items import is_native


cdef extern from "numpy/ndarraytypes.h":
    ctypedef struct PyArrayObject
    const int NPY_ARRAY_WRITEABLE
    char* PyArray_BYTES(PyArrayObject*)
    void* PyArray_DESCR(PyArrayObject*)
    Py_ssize_t* PyArray_DIMS(PyArrayObject*)
    int PyArray_FLAGS(PyArrayObject*)
    int PyArray_NDIM(PyArrayObject*)
    Py_ssize_t* PyArray_STRIDES(PyArrayObject*)

cdef object _ndarray = np.ndarray


cdef bint is_gpu_array(object source) except -1:
    if isinstance(source, Buffer):
        return not (<Buffer>source)._on_host
    if hasattr(source, "__dlpack_device__"):
        return dlpack_is_on_gpu(source)
    return hasattr(source, "__cuda_array_interface__")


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
    if is_gpu_array(source):
        return None
    if isinstance(source, Buffer):
        return source.numpy()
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
    if is_gpu_array(source):
        raise TypeError(f"this {type(source).__name__} is on a GPU already; use cudamem.asbuffer")
    if hasattr(source, "__array__"):
        return np.asarray(source)
    raise TypeError(f"expected a host array or a buffer, not {type(source).__name__}")


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class HostSide:
    """An array's memory, held for as long as a copy may use it."""

    cdef object shape(self):
        """The array's shape; an int for one dimension."""
        return self.layout.nbytes // self.item.size if self.flat else self.array.shape

    cdef Range range(self, bint write) noexcept:
        return Range(self.layout.low, self.layout.high, write)

    cdef bint repeats_items(self) noexcept:
        """Whether several items are in one place, as in a broadcast or in sliding windows."""
        cdef PyArrayObject* fields = <PyArrayObject*>self.array
        cdef int axis, other, ndim = PyArray_NDIM(fields)
        cdef Py_ssize_t* lengths = PyArray_DIMS(fields)
        cdef Py_ssize_t* steps = PyArray_STRIDES(fields)
        for axis in range(ndim if self.layout.nbytes else 0):
            if lengths[axis] > 1 and steps[axis] == 0:
                return True
            for other in range(ndim if lengths[axis] > 1 else 0):
                if (other != axis and lengths[other] > 1 and steps[other] % steps[axis] == 0
                        and abs(steps[other] // steps[axis]) < lengths[axis]):
                    return True
        return False


cdef HostSide host_side(object array):
    # Asking through the buffer protocol would cost a tenth of a small copy.
    if not PyObject_TypeCheck(array, <PyTypeObject*>_ndarray):
        raise TypeError(f"expected a NumPy array, not {type(array).__name__}")
    cdef PyArrayObject* fields = <PyArrayObject*>array
    cdef HostSide host = HostSide.__new__(HostSide)
    cdef object dtype = None
    while <void*>dtype != PyArray_DESCR(fields):  # a new one runs code, which could change it
        dtype = <object>PyArray_DESCR(fields)
        host.item = item_type(dtype)
    host.array = array
    host.flat = PyArray_NDIM(fields) == 1
    # The sign bit marks a broadcast array that NumPy lets only its own functions write to.
    host.readonly = PyArray_FLAGS(fields) < 0 or not PyArray_FLAGS(fields) & NPY_ARRAY_WRITEABLE
    describe(&host.layout, PyArray_BYTES(fields), host.item.size, PyArray_NDIM(fields),
             PyArray_DIMS(fields), PyArray_STRIDES(fields))
    if dtype is not host.item.dtype and not is_native(dtype):
        convert_byte_order(&host.layout, dtype)
    return host
