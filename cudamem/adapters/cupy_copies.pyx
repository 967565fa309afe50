"""CuPy's copies between NumPy arrays and the device, routed. CuPy is imported only when asked for.

Each wrapper takes only the plain case of a large copy, and leaves all else to CuPy: so CuPy parses
unusual arguments, and raises every error. They are compiled so that small copies do not notice.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from cudamem.adapters.client cimport Client
from cudamem.adapters.routing cimport SMALLEST_ROUTED, Routed, route_copy
from cudamem.buffers.host cimport HostSide, host_side
from cudamem.capi cimport CUDAMEM_MAY_WAIT, CUDAMEM_NEVER_WAIT, CUDAMEM_SYNCHRONOUS
from cudamem.driver.cuda cimport CUstream
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.transfer.pipelined cimport DOWNLOAD, UPLOAD

import os
from importlib import import_module

import numpy as np

from cudamem.adapters.client import client

cdef Client _client = client("cupy")
cdef object _ndarray = np.ndarray, _memmap = np.memmap
cdef object _cupy = None, _own_array = None, _own_get = None, _own_set = None
cdef bint _routing = False
cdef bint _false_may_copy = False  # before CuPy 14, copy=False meant only if needed
cdef str _DTYPES = "?bhilqBHILQefdFD"


cdef inline bint _is_large(object host) except -1:
    """Other subclasses may not hold their values plainly, or have hooks that CuPy calls."""
    return ((type(host) is _ndarray or type(host) is _memmap)
            and <Py_ssize_t>host.nbytes >= SMALLEST_ROUTED)


cdef bint _is_plain(object dtype) except -1:
    return dtype.isnative and dtype.char in _DTYPES and dtype.metadata is None


cdef object _stream_for(object array, object stream):
    """The stream of a copy, or None if it or the array is not plainly of the current device."""
    cuda = _cupy.cuda
    if type(array) is not _cupy.ndarray or array.data.device_id != cuda.runtime.getDevice():
        return None
    if stream is None:
        return cuda.get_current_stream()
    return stream if isinstance(stream, (cuda.Stream, cuda.ExternalStream)) else None


cdef bint _copy(object array, object host, object stream, bint upload, int waiting) except -1:
    """`array` is contiguous, and `host` has its shape. Says whether the copy was made."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef HostSide side = host_side(host if array._c_contiguous else host.T)
    cdef Routed routed = Routed(&side.layout, <uint64_t>array.data.ptr, array.data.device_id,
                                <CUstream><uintptr_t>stream.ptr, upload, waiting)
    if _client.pools is None:
        _client.bind()
    with nogil:
        status = route_copy(_client.native, routed)
    return status == 0


cdef object _upload_new(obj, dtype, copy, order, subok, ndmin, blocking):
    if not ((copy is None or copy is True or (copy is False and _false_may_copy))
            and subok is False and type(blocking) is bool
            and type(ndmin) is int and 0 <= ndmin <= obj.ndim and _is_plain(obj.dtype)
            and (order is None or (type(order) is str and order in ("K", "A", "C", "F")))):
        return None
    if order not in ("C", "F"):
        order = "F" if obj.flags.fnc else "C"
    if dtype is not None:
        if not isinstance(dtype, (np.dtype, type, str)) or not _is_plain(np.dtype(dtype)):
            return None
        if np.dtype(dtype).char != obj.dtype.char:
            obj = np.asarray(obj, dtype, order)  # as CuPy converts, warnings and all
    array = _cupy.ndarray(obj.shape, obj.dtype, order=order)
    stream = _cupy.cuda.get_current_stream()
    if not _copy(array, obj, stream, UPLOAD, CUDAMEM_NEVER_WAIT):
        del array
        return _own_array(obj, None, copy, order, False, 0, blocking)
    if blocking:
        stream.synchronize()
    return array


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, blocking=False):
    """What `cupy.array`, `asarray` and `asanyarray` call."""
    if _routing and _is_large(obj):
        made = _upload_new(obj, dtype, copy, order, subok, ndmin, blocking)
        if made is not None:
            return made
    return _own_array(obj, dtype, copy, order, subok, ndmin, blocking)


cdef bint _can_receive(object out, object array) except -1:
    return (_is_large(out) and out.flags.writeable and out.shape == array.shape
            and out.dtype == array.dtype and (out.flags.c_contiguous or out.flags.f_contiguous))


cdef object _download(object array, object stream, object order, object out, object blocking):
    stream = _stream_for(array, stream)
    if stream is None or not _is_plain(array.dtype):
        return None
    if out is not None:
        if not _can_receive(out, array):
            return None
        both_f = out.flags.f_contiguous and array._f_contiguous
        order = "C" if out.flags.c_contiguous and not both_f else "F"
    elif type(order) is not str or order not in ("A", "C", "F"):
        return None
    elif order == "A":
        order = "F" if array._f_contiguous else "C"
    _cupy._core.syncdetect._declare_synchronize()
    if not (array._c_contiguous if order == "C" else array._f_contiguous):
        with stream:
            array = (_cupy.ascontiguousarray if order == "C" else _cupy.asfortranarray)(array)
    if out is None:
        out = np.empty(array.shape, array.dtype, order)
    if _copy(array, out, stream, DOWNLOAD, CUDAMEM_SYNCHRONOUS):
        return out
    return _own_get(array, stream, order, out, blocking)


@cython.binding(True)
def get(self, stream=None, order="C", out=None, blocking=True):
    """Return a copy of the array on the host, as CuPy's own `get` does."""
    if _routing and <Py_ssize_t>self.nbytes >= SMALLEST_ROUTED:
        made = _download(self, stream, order, out, blocking)
        if made is not None:
            return made
    return _own_get(self, stream, order, out, blocking)


@cython.binding(True)
def set(self, arr, stream=None):
    """Copy a NumPy array into this one, as CuPy's own `set` does."""
    if (_routing and _is_large(arr) and arr.shape == self.shape and arr.dtype == self.dtype
            and _is_plain(arr.dtype) and (self._c_contiguous or self._f_contiguous)):
        chosen = _stream_for(self, stream)
        if chosen is not None and _copy(self, arr, chosen, UPLOAD, CUDAMEM_MAY_WAIT):
            return None
    return _own_set(self, arr, stream)


def obstacle():
    """Return why the copies of this CuPy cannot be routed, or None if they can."""
    cdef RuntimeLock _runtime = lock_runtime()
    cupy = import_module("cupy")
    version = getattr(cupy, "__version__", "of no known version")
    if version.partition(".")[0] not in ("13", "14"):
        return f"cudamem knows the copies of CuPy 13 and 14, and this is {version}"
    if os.environ.get("CUPY_ENABLE_UMP", "0") != "0":
        return "CUPY_ENABLE_UMP is set"
    return None


def route_copies(bint routing):
    """Start or stop routing. The wrappers stay in place, since others may have wrapped them."""
    global _cupy, _own_array, _own_get, _own_set, _routing, _false_may_copy
    cdef RuntimeLock _runtime = lock_runtime()
    routing = routing and obstacle() is None
    if routing and _cupy is None:
        _cupy = cupy = import_module("cupy")
        _false_may_copy = cupy.__version__.startswith("13.")
        _own_array, _own_get, _own_set = cupy._core.array, cupy.ndarray.get, cupy.ndarray.set
        get.__doc__, set.__doc__ = _own_get.__doc__, _own_set.__doc__
        cupy._core.array, cupy.ndarray.get, cupy.ndarray.set = array, get, set
    _routing = routing
