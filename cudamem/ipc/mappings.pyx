"""Memory that is mapped from elsewhere, and buffers over it.

Another process's memory is mapped in one of the three ways that CUDA has.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy
from libcpp.map cimport map

from cudamem.buffers.base cimport record_stream, set_layout
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.interop.dlpack cimport finish_import, stream_on
from cudamem.buffers.items cimport item_type
from cudamem.driver.cuda cimport (
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    CU_MEM_LOCATION_TYPE_DEVICE,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUipcMemHandle,
    CUmemAccessDesc,
    CUmemGenericAllocationHandle,
    CUmemoryPool,
    CUmemPoolPtrExportData,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu, warn
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.device cimport device_by_ordinal
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.registry cimport Context, context_is_alive, enter_relaxed
from cudamem.runtime.sync.release_queue cimport (
    DEVICE_IDLE,
    IF_IDLE,
    NOTHING_MORE,
    Release,
    defer,
    release_due,
)

import threading


@cython.final
@cython.internal
cdef class Callback(Release):
    """Calls what it keeps."""

    cdef bint run(self) except -1:
        self.keep()
        return True


@cython.final
@cython.no_gc  # the collector would finalise it before a buffer in a cycle had let go of it
cdef class KeepAlive:
    """A buffer's owner. It keeps `held`, and calls `release` when it dies.

    If it `waits_for_device`, the release is put off until a call finds the device idle.
    """

    cdef readonly object held
    cdef object release
    cdef bint waits_for_device
    cdef object __weakref__

    def __cinit__(self, held, release=None, bint waits_for_device=False):
        cdef RuntimeLock _runtime = lock_runtime()
        self.held, self.release, self.waits_for_device = held, release, waits_for_device

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Callback item
        if self.release is not None:
            item = Callback.__new__(Callback)
            item.keep = self.release
            item.condition = DEVICE_IDLE if self.waits_for_device else NOTHING_MORE
            defer(item, NULL)


def release_finished():
    """Release what is no longer in use, without waiting."""
    cdef RuntimeLock _runtime = lock_runtime()
    release_due(IF_IDLE)


def stream_for(int ordinal, stream):
    """Return the Stream that a `stream=` argument means for memory on a device."""
    cdef RuntimeLock _runtime = lock_runtime()
    return stream_on(ordinal, stream, strict=True)


def borrow(KeepAlive keep_alive not None, uint64_t address, shape, dtype, Stream stream not None):
    """Return a buffer that holds `keep_alive` until all the work on it has finished."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef DeviceBuffer buf = DeviceBuffer.__new__(DeviceBuffer)
    set_layout(buf, shape, item_type(dtype))
    buf._ptr = address
    finish_import(buf, stream, keep_alive)
    record_stream(buf, stream)  # the user may launch kernels on it
    return buf


cdef extern from "cuda.h":
    enum:
        CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS

# The driver does not count imports of a pool or of its pointers: the first release ends them all.
cdef dict _imported = {}  # the handle or address of each, and the number of its users
cdef object _counting = threading.RLock()


def context_key(int ordinal):
    """Return a number for the context that memory on this device is mapped in."""
    cdef RuntimeLock _runtime = lock_runtime()
    return <uintptr_t>device_by_ordinal(ordinal).context


cdef class Mapping:
    """What lies at `base` here is at the description's base in the exporter.

    It is made empty. `release` must follow, even if `open` fails.
    """

    cdef Context* context
    cdef readonly CUdeviceptr base
    cdef object hold  # on the exporter's memory

    def __cinit__(self, int ordinal, hold):
        cdef RuntimeLock _runtime = lock_runtime()
        self.context = device_by_ordinal(ordinal).context
        self.hold = hold

    cdef CUresult attach(self) noexcept nogil:
        return CUDA_SUCCESS

    cdef CUresult detach(self) noexcept nogil:
        return CUDA_SUCCESS

    cdef bint outlasts_reset(self) noexcept nogil:
        return False

    cdef CUresult call(self, bint attaching) noexcept:
        cdef ContextGuard entered = enter_relaxed(self.context)
        if entered.status != CUDA_SUCCESS and not (self.outlasts_reset() and self.context.dead):
            return entered.status
        with nogil:
            return self.attach() if attaching else self.detach()

    cdef int unmap(self) except -1:
        if self.base:
            warn(self.call(attaching=False), "unmapping shared memory")
            self.base = 0
        return 0

    def release(self):
        """Unmap the memory, and only then let the exporter reuse it."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.unmap()
        self.hold = None


cdef CUresult _first_failure(CUresult earlier, CUresult later) noexcept nogil:
    return later if earlier == CUDA_SUCCESS else earlier


@cython.final
cdef class PageMapping(Mapping):
    """Addresses for all of a root buffer, with pages only under the slices that were opened."""

    cdef uint64_t size
    cdef map[uint64_t, uint64_t] pages  # sizes by offset

    waits_for_device = False

    cdef bint outlasts_reset(self) noexcept nogil:
        return True

    def open(self, description, descriptors, exporter):
        """Reserve the addresses."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.size = description.size
        action = f"reserving {self.size} bytes of address space for shared memory".encode()
        check(self.call(attaching=True), action)

    cdef CUresult attach(self) noexcept nogil:
        cdef CUdeviceptr base = 0
        cdef CUresult status = cu.cuMemAddressReserve(&base, self.size, 0, 0, 0)
        if status == CUDA_SUCCESS:
            self.base = base
        return status

    cdef CUresult detach(self) noexcept nogil:
        cdef CUresult status = CUDA_SUCCESS
        for page in self.pages:
            status = _first_failure(status, cu.cuMemUnmap(self.base + page.first, page.second))
        self.pages.clear()
        return _first_failure(status, cu.cuMemAddressFree(self.base, self.size))

    def mapped_until(self, uint64_t offset):
        """Return the first offset, from this one on, that has no page."""
        cdef RuntimeLock _runtime = lock_runtime()
        for page in self.pages:
            if page.first <= offset < page.first + page.second:
                offset = page.first + page.second
        return offset

    def add(self, uint64_t offset, uint64_t size, int descriptor):
        """Map a page unless it is there. One thread at a time; the descriptor stays open."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUmemGenericAllocationHandle handle = 0
        cdef CUmemAccessDesc access
        cdef CUdeviceptr address = self.base + offset
        cdef ContextGuard entered
        cdef bint mapped = False
        cdef CUresult status
        if self.base == 0 or offset > self.size or size > self.size - offset:
            raise ValueError("this page lies outside the shared buffer")
        if self.pages.count(offset):
            return
        access.location.type = CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self.context.ordinal
        access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with nogil:
            entered = enter_relaxed(self.context)
            status = entered.status or cu.cuMemImportFromShareableHandle(
                &handle, <void*><uintptr_t>descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
            if status == CUDA_SUCCESS:
                status = cu.cuMemMap(address, size, 0, handle, 0)
                mapped = status == CUDA_SUCCESS
                if mapped:
                    status = cu.cuMemSetAccess(address, size, &access, 1)
                status = _first_failure(status, cu.cuMemRelease(handle))  # the mapping keeps it
                if mapped and status != CUDA_SUCCESS:
                    cu.cuMemUnmap(address, size)
        check(status, "mapping shared memory")
        self.pages[offset] = size


@cython.final
cdef class AllocationMapping(Mapping):
    """A whole cuMemAlloc allocation, through legacy IPC. The driver counts its users."""

    cdef CUipcMemHandle handle

    waits_for_device = True

    def open(self, description, descriptors, exporter):
        """Map the allocation."""
        cdef RuntimeLock _runtime = lock_runtime()
        _read_blob(&self.handle, sizeof(self.handle), description.blob)
        check(self.call(attaching=True), "opening shared memory")

    cdef CUresult attach(self) noexcept nogil:
        cdef CUdeviceptr base = 0
        cdef CUresult status = cu.cuIpcOpenMemHandle(
            &base, self.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        if status == CUDA_SUCCESS:
            self.base = base
        return status

    cdef CUresult detach(self) noexcept nogil:
        return cu.cuIpcCloseMemHandle(self.base)


@cython.final
cdef class PoolMapping(Mapping):
    """An allocation from one of the driver's pools."""

    cdef CUmemPoolPtrExportData data
    cdef int descriptor
    cdef CUmemoryPool pool
    cdef tuple pool_key
    cdef tuple base_key

    waits_for_device = True

    def open(self, description, descriptors, exporter):
        """Import the pool and the allocation, unless other mappings have. `exporter` names it."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUresult status = CUDA_SUCCESS
        _read_blob(&self.data, sizeof(self.data), description.blob)
        self.descriptor, = descriptors
        self.pool_key = (exporter, <uintptr_t>self.context, description.pool)
        self.base_key = (*self.pool_key, description.base)
        with _counting:
            self.pool = <CUmemoryPool><uintptr_t>_known(self.pool_key)
            self.base = _known(self.base_key)
            status = self.call(attaching=True)
            _count(self.pool_key, <uintptr_t>self.pool)
            _count(self.base_key, self.base)
        check(status, "opening shared memory")

    cdef CUresult attach(self) noexcept nogil:
        cdef CUmemoryPool pool = self.pool
        cdef CUdeviceptr base = self.base
        cdef CUresult status = CUDA_SUCCESS
        if pool == NULL:
            status = cu.cuMemPoolImportFromShareableHandle(
                &pool, <void*><uintptr_t>self.descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                0)
        if status == CUDA_SUCCESS:
            self.pool = pool
            if base == 0:
                status = cu.cuMemPoolImportPointer(&base, pool, &self.data)
        if status == CUDA_SUCCESS:
            self.base = base
        return status

    cdef CUresult detach(self) noexcept nogil:
        cdef CUresult status = cu.cuMemFree(self.base) if self.base else CUDA_SUCCESS
        if self.pool != NULL:
            status = _first_failure(status, cu.cuMemPoolDestroy(self.pool))
        return status

    cdef int unmap(self) except -1:
        cdef CUresult status = CUDA_SUCCESS
        if self.pool == NULL:
            return 0
        if not context_is_alive(self.context):  # the import outlasts it, and freeing needs one
            self.context = device_by_ordinal(self.context.ordinal).context
        with _counting:
            if self.base and _still_used(self.base_key):
                self.base = 0
            if _still_used(self.pool_key):
                self.pool = NULL
            status = self.call(attaching=False)
            self.base = 0
            self.pool = NULL
        warn(status, "unmapping shared memory")
        return 0


cdef int _read_blob(void* target, size_t size, bytes blob) except -1:
    if <size_t>len(blob) != size:
        raise ValueError(f"the driver's name for shared memory has {size} bytes, not {len(blob)}")
    memcpy(target, <char*>blob, size)
    return 0


cdef uint64_t _known(tuple key) except? 0:
    return _imported[key][0] if key in _imported else 0


cdef int _count(tuple key, uint64_t value) except -1:
    if value:
        _imported.setdefault(key, [value, 0])[1] += 1
    return 0


cdef bint _still_used(tuple key) except -1:
    """Count one user less, and say whether any is left."""
    _imported[key][1] -= 1
    if _imported[key][1] == 0:
        del _imported[key]
    return key in _imported
