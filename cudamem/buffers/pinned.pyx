"""PinnedHostBuffer."""

cimport cython
from cpython.buffer cimport (
    PyBUF_F_CONTIGUOUS,
    PyBUF_FORMAT,
    PyBUF_ND,
    PyBUF_STRIDES,
    PyBUF_WRITABLE,
)
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from libc.string cimport memset, strcpy

from cudamem.buffers.base cimport (
    allocate_from,
    blank,
    close_buffer,
    drop_hold,
    new_view,
    open_root,
    range_of,
    record_stream,
    require_open,
    root_of,
    set_layout,
    shape_of,
)
from cudamem.buffers.host cimport host_array, host_side, require_host_array
from cudamem.buffers.interop.array_interface cimport export_interface
from cudamem.buffers.interop.dlpack cimport dlpack_device, export_dlpack
from cudamem.buffers.items cimport BYTE, item_type
from cudamem.buffers.operation cimport await_libraries, host_access
from cudamem.buffers.vectorcall cimport call_directly, forward_call, single_argument
from cudamem.driver.cuda cimport (
    CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_IOMEMORY,
    CU_MEMHOSTREGISTER_PORTABLE,
    CU_MEMHOSTREGISTER_READ_ONLY,
    CUdeviceptr,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.pinned cimport the_pinned_pool
from cudamem.memory.resource cimport Resource
from cudamem.memory.unpooled cimport registered_memory, write_combined_memory
from cudamem.runtime.device cimport DeviceState, any_device, resolve_device
from cudamem.runtime.stream cimport default_stream, resolve_stream
from cudamem.runtime.sync.hazards cimport READ, WRITE
from cudamem.runtime.sync.registry cimport enter_context, retain_timeline
from cudamem.runtime.sync.release_queue cimport IF_IDLE, release_due

import numpy as np

from cudamem.buffers.flags import HostFlags
from cudamem.buffers.items import is_native
from cudamem.buffers.pickling import reduce_buffer

cdef int _PORTABLE = HostFlags.PORTABLE, _MAPPED = HostFlags.MAPPED
cdef int _WRITE_COMBINED = HostFlags.WRITE_COMBINED
cdef int _READ_ONLY = HostFlags.READ_ONLY, _IO_MEMORY = HostFlags.IO_MEMORY


cdef int _map(Buffer pin) except -1:
    cdef DeviceState device = resolve_device(None)
    cdef CUdeviceptr address = 0
    cdef ContextGuard entered = enter_context(device.context)
    cdef CUresult status = entered.status
    if pin._nbytes:
        status = status or cu.cuMemHostGetDevicePointer(&address, <void*>pin._ptr, 0)
    check(status, "mapping pinned memory")
    pin._device_ptr = address
    pin._allocation.timeline = retain_timeline(device.context.legacy)
    # Kernels may use it from now on, on the default stream unless the user records another.
    return record_stream(pin, default_stream(device))


cdef int _allocate(Buffer pin, object shape, ItemType item, int flags) except -1:
    cdef Resource pool = the_pinned_pool()
    set_layout(pin, shape, item)
    pin._on_host = True
    pin._host_flags = flags
    allocate_from(pin, write_combined_memory if flags & _WRITE_COMBINED else pool)
    open_root(pin)
    return _map(pin) if flags & _MAPPED else 0


cdef inline int _flags(bint portable, bint mapped, bint write_combined) noexcept:
    return _PORTABLE * portable | _MAPPED * mapped | _WRITE_COMBINED * write_combined


cdef PinnedHostBuffer new_pinned_bytes(object nbytes, Backing backing):
    """For memory that a fork, such as a DataLoader's, should not copy."""
    cdef PinnedHostBuffer pin = PinnedHostBuffer.__new__(PinnedHostBuffer)
    pin._allocation.backing = backing
    _allocate(pin, nbytes, BYTE, _PORTABLE)
    return pin


cdef PinnedHostBuffer new_pinned(object shape, ItemType item):
    cdef PinnedHostBuffer pin = PinnedHostBuffer.__new__(PinnedHostBuffer)
    _allocate(pin, shape, item, _PORTABLE)
    return pin


cdef object _fast_call(object cls, PyObject* const* args, size_t count, PyObject* names):
    cdef RuntimeLock _runtime = lock_runtime()
    if single_argument(count, names):
        return new_pinned(<object>args[0], BYTE)
    return forward_call(_general_call, args, count, names)


def _construct(shape, dtype="uint8", *, bint portable=True, bint mapped=False,
               bint write_combined=False):
    cdef RuntimeLock _runtime = lock_runtime()
    cdef PinnedHostBuffer pin = PinnedHostBuffer.__new__(PinnedHostBuffer)
    _allocate(pin, shape, item_type(dtype), _flags(portable, mapped, write_combined))
    return pin


cdef object _general_call = _construct


cdef object as_requested(object array, object dtype, object copy):
    """What `__array__` returns, for an array that shares a buffer's memory."""
    if copy is False and dtype is not None and np.dtype(dtype) != array.dtype:
        raise ValueError(f"cannot give {array.dtype} as {np.dtype(dtype)} without a copy")
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


cdef bytes _format(ItemType item):
    try:
        # Opaque items would be described as padding, which consumers are free to drop.
        if item.dtype.type is not np.void or item.dtype.names is not None:
            return memoryview(np.empty(0, item.dtype)).format.encode()
    except ValueError:
        pass
    raise BufferError(f"the buffer protocol has no format for {item.dtype}; use numpy(), "
                      "or a view as uint8")


@cython.no_gc_clear
cdef class PinnedHostBuffer(Buffer):
    """Uninitialised, page-locked host memory, which a GPU copies fast and in the background.

    It comes from `pinned_pool()` and every device can use it. A `mapped` buffer has a
    `device_ptr` for kernels. `write_combined` memory, which the host reads slowly, is not pooled.
    """

    def __init__(self, shape, dtype="uint8", *, bint portable=True, bint mapped=False,
                 bint write_combined=False):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._item is not None:
            raise TypeError("this PinnedHostBuffer is already initialised")
        _allocate(self, shape, item_type(dtype), _flags(portable, mapped, write_combined))

    @classmethod
    def zeros(cls, shape, dtype="uint8", *, bint portable=True, bint mapped=False,
              bint write_combined=False):
        """Return a new buffer of zero bytes."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer pin = blank(cls)
        _allocate(pin, shape, item_type(dtype), _flags(portable, mapped, write_combined))
        if pin._nbytes:
            with nogil:
                memset(<void*>pin._ptr, 0, pin._nbytes)
        return pin

    @classmethod
    def from_host(cls, array, *, bint portable=True, bint mapped=False, bint write_combined=False):
        """Return a pinned copy of a host array of any layout, or of a buffer-protocol object."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer pin = blank(cls)
        array = require_host_array(array)
        _allocate(pin, array.shape, item_type(array.dtype),
                  _flags(portable, mapped, write_combined))
        host_access(host_side(array).range(READ))
        pin.numpy()[...] = array
        return pin

    @classmethod
    def register(cls, array, *, bint read_only=False, bint mapped=False, bint io_memory=False):
        """Pin a C-contiguous array where it is, until the buffer and its views are gone.

        An array that is not writable needs `read_only`. `io_memory` is for another device's
        memory-mapped range.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer pin = blank(cls)
        source, array = array, host_array(array)
        if array is None or isinstance(source, np.generic):
            raise TypeError(f"cannot register {type(source).__name__}: it is not a host array")
        set_layout(pin, array.shape, item_type(array.dtype))
        if not (array.flags.c_contiguous and is_native(array.dtype)):
            raise ValueError("only a C-contiguous array in the machine's byte order can be "
                             "registered; use PinnedHostBuffer.from_host to pin a copy")
        if not (array.flags.writeable or read_only):
            raise ValueError("this array is read-only; register it with read_only=True")
        any_device()
        pin._allocation.address = array.__array_interface__["data"][0]
        pin._allocation.flags = (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
                                 | CU_MEMHOSTREGISTER_READ_ONLY * read_only
                                 | CU_MEMHOSTREGISTER_IOMEMORY * io_memory)
        allocate_from(pin, registered_memory)
        pin._owner = array
        pin._on_host = True
        pin._readonly = read_only
        pin._host_flags = (_PORTABLE | _MAPPED * mapped | _READ_ONLY * read_only
                           | _IO_MEMORY * io_memory)
        open_root(pin)
        if mapped:
            _map(pin)
        return pin

    @property
    def flags(self):
        """The HostFlags that the buffer was made with."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return HostFlags(root_of(self)._host_flags)

    @property
    def device_ptr(self):
        """The address by which kernels reach a mapped buffer."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer root = root_of(self)
        require_open(self)
        if not root._host_flags & _MAPPED:
            raise ValueError("this buffer has no device address; make it with mapped=True")
        root._tracked = True  # copies by address have only the hazard tracker to go by
        return root._device_ptr + (self._ptr - root._ptr) if self._nbytes else 0

    def wait(self):
        """Wait for the queued copies that read or write this buffer, and any library's kernels."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        if self._nbytes:
            await_libraries(self)
            host_access(range_of(self, WRITE))

    def numpy(self):
        """Wait for queued copies, then return an array that shares this memory and keeps it."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        raw = memoryview(new_view(self, 0, None, self._nbytes, BYTE))
        return np.frombuffer(raw, self._item.dtype).reshape(shape_of(self))

    def copy(self):
        """Return a new, writable pinned buffer with the same contents."""
        cdef RuntimeLock _runtime = lock_runtime()
        flags = self.flags
        return type(self).from_host(
            self.numpy(), portable=flags & _PORTABLE, mapped=flags & _MAPPED,
            write_combined=flags & _WRITE_COMBINED)

    def record_stream(self, stream):
        """Keep the memory, once freed, from reuse until the work then on `stream` has finished."""
        cdef RuntimeLock _runtime = lock_runtime()
        chosen = resolve_stream(stream, None)
        require_open(self)
        record_stream(root_of(self), chosen)

    def close(self, stream=None):
        """Let go of the memory, after `record_stream(stream)` if one is given. It never waits."""
        cdef RuntimeLock _runtime = lock_runtime()
        if stream is not None and self._open:
            self.record_stream(stream)
        close_buffer(self)
        release_due(IF_IDLE)

    def __array__(self, dtype=None, copy=None):
        cdef RuntimeLock _runtime = lock_runtime()
        return as_requested(self.numpy(), dtype, copy)

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Py_ssize_t axis, step
        self.wait()
        cdef tuple shape = shape_of(self)
        cdef Py_ssize_t ndim = len(shape)
        cdef bytes format = _format(self._item) if flags & PyBUF_FORMAT else b""
        if flags & PyBUF_WRITABLE and self._readonly:
            raise BufferError("this buffer is read-only")
        if flags & PyBUF_F_CONTIGUOUS == PyBUF_F_CONTIGUOUS and ndim - shape.count(1) > 1:
            raise BufferError("this buffer is in C order")
        require_open(self)
        cdef Py_ssize_t* space = <Py_ssize_t*>PyMem_Malloc(
            2 * ndim * sizeof(Py_ssize_t) + len(format) + 1)
        if space == NULL:
            raise MemoryError()
        step = view.itemsize = self._item.size
        for axis in range(ndim - 1, -1, -1):
            space[axis], space[ndim + axis] = shape[axis], step
            step *= max(space[axis], 1)
        view.obj = self
        view.buf = <void*>self._ptr if self._nbytes else <void*>space
        view.len = self._nbytes
        view.readonly = self._readonly
        view.ndim = ndim if flags & PyBUF_ND else 1
        view.shape = space if flags & PyBUF_ND and ndim else NULL
        view.strides = space + ndim if flags & PyBUF_STRIDES == PyBUF_STRIDES and ndim else NULL
        view.format = strcpy(<char*>(space + 2 * ndim), format) if format else NULL
        view.suboffsets = NULL
        view.internal = space
        root = root_of(self)
        root._holds += 1
        root._tracked = True  # the address is out
        if root._resource is write_combined_memory:
            root._allocation.context.host_views += 1

    def __releasebuffer__(self, Py_buffer* view):
        cdef RuntimeLock _runtime = lock_runtime()
        PyMem_Free(view.internal)
        root = root_of(self)
        if root._resource is write_combined_memory:
            root._allocation.context.host_views -= 1
        drop_hold(root)

    @property
    def __cuda_array_interface__(self):
        """Version 3 of the CUDA array interface, for a mapped buffer."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer root = root_of(self)
        require_open(self)
        if not root._host_flags & _MAPPED:
            raise AttributeError("only a mapped PinnedHostBuffer has __cuda_array_interface__")
        device = resolve_device(root._allocation.timeline.context.ordinal)
        return export_interface(self, default_stream(device), self.device_ptr)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Wait for queued copies, then export the memory as a CPU tensor."""
        cdef RuntimeLock _runtime = lock_runtime()
        return export_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self):
        """Return DLPack's name for the CPU."""
        cdef RuntimeLock _runtime = lock_runtime()
        return dlpack_device(self)

    def __copy__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return self.copy()

    def __reduce__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return reduce_buffer("pinned", self.numpy(), self._readonly, int(self.flags))


call_directly(PinnedHostBuffer, _fast_call)
