"""CuPy's device and pinned allocators. CuPy itself is imported only by `install`."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport intptr_t, uint64_t

from cudamem.adapters.client cimport Client, ClientMemory
from cudamem.adapters.native_client cimport client_device, client_record
from cudamem.buffers.items cimport BYTE
from cudamem.buffers.pinned cimport new_pinned
from cudamem.driver.cuda cimport CUstream
from cudamem.driver.loader cimport check, forked

from importlib import import_module

from cudamem.adapters.client import client
from cudamem.driver.errors import OutOfMemoryError

ctypedef intptr_t (*StreamGetter)(int device) except? -1

cdef extern from "Python.h":
    bint Py_IsInitialized()

cdef Client _client = client("cupy")
cdef object _cuda = None  # cupy.cuda
cdef object _MemoryPointer = None, _UnownedMemory = None
cdef StreamGetter _stream_getter = NULL
cdef tuple _former = None


cdef inline CUstream _current_stream(int device) except? NULL:
    if _stream_getter != NULL:
        return <CUstream>_stream_getter(device)
    return <CUstream><intptr_t>_cuda.get_current_stream(device).ptr


@cython.final
@cython.internal
cdef class Memory(ClientMemory):
    def __dealloc__(self):
        # CuPy never says where an array was used, but the stream that it is dropped on is likely.
        if self.ptr and not forked and Py_IsInitialized():
            client_record(self.native, self.ptr, _current_stream(self.device))


def allocate(uint64_t size):
    """Return a CuPy MemoryPointer to `size` bytes, usable on CuPy's current stream."""
    cdef Memory memory = Memory.__new__(Memory)
    cdef int device = -1
    if _cuda is None:
        raise RuntimeError("call cudamem.install('cupy') first")
    if _client.pools is None:
        _client.bind()
    check(client_device(_client.native, &device), "choosing a device")
    try:
        _client.allocate_into(memory, size, device, _current_stream(device))
    except OutOfMemoryError as error:
        pool = _client.pool(device)
        raise _cuda.memory.OutOfMemoryError(
            size, pool.stats().reserved_current, pool.max_size or 0) from error
    return _MemoryPointer(_UnownedMemory(memory.ptr, size, memory, device), 0)


def allocate_pinned(uint64_t size):
    """Return a CuPy PinnedMemoryPointer to `size` bytes of the pinned pool."""
    if _cuda is None:
        raise RuntimeError("call cudamem.install('cupy') first")
    try:
        return _cuda.PinnedMemoryPointer(new_pinned(size, BYTE), 0)
    except OutOfMemoryError as error:
        # The one error on which CuPy falls back to a pageable copy.
        raise _cuda.runtime.CUDARuntimeError(2) from error


def install(pool):
    """Make CuPy allocate from `pool`, or from the default pools."""
    global _cuda, _MemoryPointer, _UnownedMemory, _stream_getter, _former
    _cuda = import_module("cupy.cuda")
    _MemoryPointer, _UnownedMemory = _cuda.MemoryPointer, _cuda.UnownedMemory
    # Private to CuPy, so checked by its signature; the public way costs an object a call.
    exports = getattr(import_module("cupy_backends.cuda.stream"), "__pyx_capi__", {})
    if PyCapsule_IsValid(exports.get("get_stream_ptr"), "intptr_t (int)"):
        _stream_getter = <StreamGetter>PyCapsule_GetPointer(exports["get_stream_ptr"],
                                                            "intptr_t (int)")
    _client.use(pool)
    cupy = import_module("cupy")
    former = (_cuda.get_allocator(), cupy.get_default_pinned_memory_pool().malloc)
    _cuda.set_allocator(allocate)
    _former = _former or former
    _cuda.set_pinned_memory_allocator(allocate_pinned)


def uninstall():
    """Give CuPy back the device allocator that it had, and its own pinned pool."""
    global _former
    if _former is not None:
        _cuda.set_allocator(_former[0])
        _cuda.set_pinned_memory_allocator(_former[1])
        _former = None
        _client.use(None)
