"""What the exporter does to a buffer: finish its work, hold it, and have the driver export it."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset
from libcpp.vector cimport vector

from cudamem.buffers.base cimport (
    Buffer,
    drop_hold,
    find_library_work,
    find_recorded_work,
    is_pooled,
    new_view,
    require_open,
    root_of,
)
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.items cimport ItemType, item_type, parse_shape
from cudamem.buffers.operation cimport choose_stream, order_stream_after
from cudamem.driver.cuda cimport (
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    CU_MEMORYTYPE_HOST,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
    CU_POINTER_ATTRIBUTE_IS_MANAGED,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUipcMemHandle,
    CUmemoryPool,
    CUmemPoolPtrExportData,
    CUpointer_attribute,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard
from cudamem.driver.loader cimport check, cu, forked, require_driver
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.blocks cimport Arena, Page
from cudamem.memory.allocator.remapping cimport page_under
from cudamem.memory.allocator.trimming cimport ArenaPointer, arena_release, list_arenas, lock_arena
from cudamem.memory.pool_base cimport Pool
from cudamem.runtime.device cimport device_by_ordinal
from cudamem.runtime.stream cimport Stream, reopened
from cudamem.runtime.sync.hazards cimport WRITE
from cudamem.runtime.sync.registry cimport Context, SyncSet, enter_context, enter_relaxed
from cudamem.runtime.sync.timeline cimport wait_all

from cudamem.driver.errors import CudaError, NotSupportedError
from cudamem.ipc.wire import Description, Kind, close_all

cdef str _COPY_FIRST = "share its copy() instead"


cdef struct Exported:
    uint64_t start
    uint64_t size
    int descriptor


cdef int _require_held(Buffer root) except -1:
    require_driver()
    # A root that is closed but holds on, with no consumer to do so for, is being detached.
    if root is None or root._holds == 0 or (
            root._holding and not root._open and root._interface is None):
        raise ValueError("the buffer behind this handle is gone; its exporter must keep it, or a "
                         "view of it, until the handle has been opened")
    return 0


def locate(DeviceBuffer buf not None):
    """Return the buffer's root, its offset in that, and its address."""
    cdef RuntimeLock _runtime = lock_runtime()
    require_driver()
    require_open(buf)
    cdef Buffer root = root_of(buf)
    return root, buf._ptr - root._ptr if buf._nbytes else 0, buf._ptr


def finish_work(DeviceBuffer buf not None):
    """Wait for the work on the buffer, and on every stream that may be using it."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef Stream stream = choose_stream(buf, None), usable = reopened(stream)
    cdef SyncSet points
    cdef CUresult status
    if usable.is_capturing:
        raise CudaError("ipc_handle waits for the buffer's stream, which is being captured",
                        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                        "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
    order_stream_after(buf, stream, WRITE)
    usable.synchronize()
    find_recorded_work(root_of(buf), &points)
    find_library_work(root_of(buf), &points)
    with nogil:
        status = wait_all(&points)
    check(status, "waiting for a buffer's queued work")


def view_of(DeviceBuffer root, uint64_t offset, shape, dtype):
    """Return a view of a root buffer, which may be closed while other views hold its memory."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef uint64_t nbytes = 0
    cdef ItemType item = item_type(dtype)
    cdef tuple dims = parse_shape(shape, item.size, &nbytes)
    _require_held(root)
    cdef bint closed = not root._open
    root._holds += 1
    root._open = True
    try:
        return new_view(root, offset, dims, nbytes, item)
    finally:
        if closed:
            root._open = False
        drop_hold(root)


@cython.final
@cython.no_gc
cdef class Lease:
    """A hold on a root buffer for another process. It raises if the memory cannot be shared."""

    cdef Buffer root
    cdef Arena* arena  # if it lies in a pool's pages
    cdef CUmemoryPool pool  # if it is from one of the driver's
    cdef Context* context
    cdef uint64_t base
    cdef uint64_t size

    def __cinit__(self, DeviceBuffer root):
        cdef RuntimeLock _runtime = lock_runtime()
        _require_held(root)
        root._holds += 1
        self.root = root
        if not self.find_pages():
            self.find_allocation()

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.end_hold()

    cdef void end_hold(self) noexcept:
        cdef Buffer root = self.root
        cdef Arena* arena = self.arena
        self.root = None
        self.arena = NULL
        if arena != NULL and not forked:
            arena.page_holds.fetch_sub(1)
            arena_release(arena)
        if root is not None:
            drop_hold(root)

    cdef bint look_in(self, Arena* arena, bint* asleep, bint* shareable) noexcept nogil:
        """Hold the arena's pages, if the memory lies in them."""
        cdef uint64_t low = self.root._ptr, high = low + self.root._nbytes - 1, last_start = 0
        cdef ScopeGuard _lock = lock_arena(arena)
        cdef Page* first = page_under(arena, low, &self.base)
        cdef Page* last = page_under(arena, high, &last_start)
        if first == NULL or last == NULL:
            return False
        self.arena, self.context = arena, arena.context
        self.size = last_start + last.size - self.base
        asleep[0], shareable[0] = arena.asleep, first.shareable and last.shareable
        arena.page_holds.fetch_add(1)
        return True

    cdef bint find_pages(self) except -1:
        cdef vector[ArenaPointer] arenas
        cdef Arena* own = (<Pool>self.root._pool)._arena if is_pooled(self.root) else NULL
        cdef bint asleep = False, shareable = False
        with nogil:
            list_arenas(&arenas)
            for arena in arenas:
                if not (self.arena == NULL and (own == NULL or arena == own)
                        and self.look_in(arena, &asleep, &shareable)):
                    arena_release(arena)
        if asleep:
            raise RuntimeError("this memory's pool is asleep; call its wake() first")
        if self.arena != NULL and not shareable:
            raise NotSupportedError("this system cannot export pages as file descriptors; take "
                                    "buffers to share from a MemPool with backing='slabs'")
        return self.arena != NULL

    cdef int find_allocation(self) except -1:
        cdef unsigned kind = 0, managed = 0, plain = 0
        cdef int ordinal = 0
        cdef CUpointer_attribute[7] asked = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE]
        cdef void* answers[7]
        answers[0], answers[1], answers[2], answers[3] = &kind, &managed, &plain, &ordinal
        answers[4], answers[5], answers[6] = &self.pool, &self.base, &self.size
        self.context = self.root._stream._device.context
        cdef ContextGuard entered = enter_context(self.context)
        cdef CUresult status = (entered.status
                                or cu.cuPointerGetAttributes(7, asked, answers, self.root._ptr))
        check(status, "looking up an address")
        if managed:
            raise NotSupportedError("CUDA cannot share managed memory between processes; "
                                    "copy it into a DeviceBuffer, and share that")
        if kind == CU_MEMORYTYPE_HOST:
            raise NotSupportedError(f"this buffer lies in host memory; {_COPY_FIRST}")
        if kind == 0 or self.root._ptr + self.root._nbytes > self.base + self.size:
            raise NotSupportedError(f"this buffer is not inside one GPU allocation; {_COPY_FIRST}")
        if not plain and self.pool == NULL:
            raise NotSupportedError("this memory was mapped by another library or API, which "
                                    f"alone can export it; {_COPY_FIRST}")
        if ordinal != self.context.ordinal or is_pooled(self.root):
            self.context = device_by_ordinal(ordinal).context
        return 0

    cdef int require_live(self) except -1:
        if self.root is None:
            raise ValueError("this lease is closed")
        return 0

    @property
    def ordinal(self):
        """The device that the memory is on."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.context.ordinal

    def describe(self):
        """Return a Description, and the descriptors that go with it, for the caller to close."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUipcMemHandle handle
        cdef CUmemPoolPtrExportData data
        cdef int descriptor = -1
        cdef ContextGuard entered
        cdef bint refused = False
        cdef CUresult status
        self.require_live()
        place = self.base, self.size, self.root._ptr - self.base, <uintptr_t>self.pool
        if self.arena != NULL:
            return Description(Kind.PAGES, *place, b""), []
        memset(&handle, 0, sizeof(handle))
        memset(&data, 0, sizeof(data))
        with nogil:
            entered = enter_relaxed(self.context)
            status = entered.status
            if status == CUDA_SUCCESS and self.pool == NULL:
                status = cu.cuIpcGetMemHandle(&handle, self.base)
            elif status == CUDA_SUCCESS:
                status = cu.cuMemPoolExportToShareableHandle(
                    &descriptor, self.pool, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)
                refused = status == CUDA_ERROR_INVALID_VALUE or status == CUDA_ERROR_NOT_SUPPORTED
                if status == CUDA_SUCCESS:
                    status = cu.cuMemPoolExportPointer(&data, self.base)
                else:
                    descriptor = -1
        descriptors = [] if descriptor < 0 else [descriptor]
        if refused:
            raise NotSupportedError(
                "this memory is from a driver pool that cannot be exported; take it from "
                "DriverMemPool(handle_type='posix_file_descriptor'), or from a MemPool")
        if status != CUDA_SUCCESS:
            close_all(descriptors)
            check(status, "exporting memory")
        if self.pool == NULL:
            return Description(Kind.ALLOCATION, *place, (<char*>&handle)[:sizeof(handle)]), []
        return Description(Kind.DRIVER_POOL, *place, (<char*>&data)[:sizeof(data)]), descriptors

    def export_pages(self, uint64_t start, uint64_t end, size_t limit):
        """Export up to `limit` pages under the root's bytes from `start` to `end`.

        Returns each one's offset in the run and its size, and descriptors for the caller to close.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef vector[Exported] pages
        cdef CUresult status
        self.require_live()
        if self.arena == NULL or end > self.root._nbytes:
            raise ValueError("there are no such pages")
        start, end = self.root._ptr + start, self.root._ptr + end
        with nogil:
            status = _export_pages(self.arena, start, end, limit, &pages)
        descriptors = [page.descriptor for page in pages]
        if status != CUDA_SUCCESS:
            close_all(descriptors)
            check(status, "exporting pages")
        return [(page.start - self.base, page.size) for page in pages], descriptors

    def close(self):
        """End the hold."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.end_hold()


cdef CUresult _export_pages(
    Arena* arena, uint64_t address, uint64_t end, size_t limit, vector[Exported]* pages
) noexcept nogil:
    cdef Exported exported
    cdef Page* page
    cdef ContextGuard entered = enter_relaxed(arena.context)
    cdef ScopeGuard _lock = lock_arena(arena)
    cdef CUresult status = entered.status
    while status == CUDA_SUCCESS and address < end and pages.size() < limit:
        page = page_under(arena, address, &exported.start)
        if page == NULL or not page.created:  # only a raw address can be so wrong
            status = CUDA_ERROR_INVALID_VALUE
            break
        status = cu.cuMemExportToShareableHandle(
            &exported.descriptor, page.handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)
        if status == CUDA_SUCCESS:
            exported.size = page.size
            pages.push_back(exported)
            address = exported.start + page.size
    return status
