"""Lending pool memory by address, to code that has no buffers. None of it needs the GIL."""

from cython.operator cimport dereference
from libc.stdint cimport UINT64_MAX

from cudamem.capi cimport CUDAMEM_LASTING_STREAMS, CUDAMEM_SLABS, CUDAMEM_UNKNOWN_STREAMS
from cudamem.driver.cuda cimport (
    CU_STREAM_PER_THREAD,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_INITIALIZED,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUcontext,
    CUdevice,
)
from cudamem.driver.loader cimport cu, forked
from cudamem.memory.allocator.arena cimport (
    Request,
    allocate,
    allocate_cached,
    free_after,
    free_after_all,
)
from cudamem.memory.allocator.blocks cimport UNLIMITED, WHOLE_SLABS
from cudamem.memory.allocator.trimming cimport arena_lock, arena_release, trim_on_request
from cudamem.runtime.device cimport open_context
from cudamem.runtime.sync.capture cimport add_running_captures, latest_capture, timeline_of_handle
from cudamem.runtime.sync.capture_probe cimport any_capture_running, capture_is_running
from cudamem.runtime.sync.registry cimport FOREIGN, Context, SyncPoint
from cudamem.runtime.sync.timeline cimport (
    add_point,
    fence_foreign,
    is_captured,
    point_now,
    release,
    tickets_clear,
)


cdef void client_bind(
    NativeClient* native, int device, Arena* arena, Backing backing
) noexcept nogil:
    """Take a device's new blocks from `arena`. Those that are live go back where they came from."""
    arena.references.fetch_add(1)
    native.lock.lock()
    while native.devices.size() <= <size_t>device:
        native.devices.push_back(DeviceUsage(NULL, backing, 0, 0, 0, 0, UNLIMITED))
    cdef Arena* former = native.devices[device].arena
    native.devices[device].arena = arena
    native.devices[device].backing = WHOLE_SLABS if native.flags & CUDAMEM_SLABS else backing
    native.lock.unlock()
    if former != NULL:
        arena_release(former)


cdef CUresult client_device(NativeClient* native, int* device) noexcept nogil:
    """Check an ordinal, or turn -1 into the current one."""
    cdef CUcontext current = NULL
    cdef CUdevice found = 0
    cdef CUresult status = CUDA_SUCCESS
    if forked:
        return CUDA_ERROR_NOT_INITIALIZED
    if device[0] == -1:
        if native.devices.size() > 1:
            status = cu.cuCtxGetCurrent(&current)
        if current != NULL:
            status = cu.cuCtxGetDevice(&found)
        device[0] = found
    return status if <size_t>device[0] < native.devices.size() else CUDA_ERROR_INVALID_VALUE


cdef inline Arena* _arena_of(NativeClient* native, int device) noexcept nogil:
    """A new reference to the device's arena. The client's lock is held."""
    cdef Arena* arena = native.devices[device].arena
    arena.references.fetch_add(1)
    return arena


cdef CUresult _take(
    NativeClient* native, Arena* arena, Request* request, CUstream stream, bint patient,
    Block** block
) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    if arena.context.handle == NULL:
        status = open_context(arena.context) if patient else CUDA_ERROR_NOT_READY
    if status == CUDA_SUCCESS and not native.flags & CUDAMEM_UNKNOWN_STREAMS:
        status = timeline_of_handle(arena.context, stream, &request.timeline)
    if status != CUDA_SUCCESS:
        return status
    block[0] = allocate_cached(arena, request)
    if block[0] == NULL:
        status = allocate(arena, request, block) if patient else CUDA_ERROR_NOT_READY
    return status


cdef inline void _move(Lent* source, Lent* target) noexcept nogil:
    target.block, target.arena, target.home = source.block, source.arena, source.home
    target.latest_capture, target.former = source.latest_capture, source.former
    target.recorded.swap(source.recorded)


cdef inline Lent* _new_entry(NativeClient* native, uint64_t address) noexcept nogil:
    cdef Lent* lent = &native.lent[address]
    cdef Lent* former
    if lent.block != NULL:
        former = new Lent()
        _move(lent, former)
        lent.former = former
    return lent


cdef inline bint _remove_entry(
    NativeClient* native, uint64_t address, Lent* removed
) noexcept nogil:
    """A free cannot say which block at an address it means, so the living one goes last."""
    found = native.lent.find(address)
    if found == native.lent.end():
        return False
    cdef Lent* entry = &dereference(found).second
    cdef Lent* former = entry.former
    if former == NULL:
        _move(entry, removed)
        native.lent.erase(found)
    else:
        _move(former, removed)
        entry.former = former.former
        del former
    return True


cdef CUresult client_allocate(
    NativeClient* native, uint64_t* address, uint64_t nbytes, int device, CUstream stream,
    bint patient
) noexcept nogil:
    cdef Block* block = NULL
    cdef SyncSet captures
    cdef CUresult status = client_device(native, &device)
    address[0] = 0
    if status != CUDA_SUCCESS or nbytes == 0:
        return status
    native.lock.lock()
    cdef DeviceUsage* usage = &native.devices[device]
    if nbytes > <uint64_t>1 << 62 or usage.used + nbytes > usage.limit:
        native.lock.unlock()
        return CUDA_ERROR_OUT_OF_MEMORY
    usage.used += nbytes  # now, so that threads cannot pass the limit together
    cdef Arena* arena = _arena_of(native, device)
    cdef Request request = Request(nbytes, NULL, arena.context, usage.backing, native.owner)
    native.lock.unlock()

    status = _take(native, arena, &request, stream, patient, &block)
    if status == CUDA_SUCCESS and request.timeline == NULL:  # any of them may be its stream's
        add_running_captures(arena.context, NULL, 0, &captures)

    native.lock.lock()
    usage = &native.devices[device]
    if status == CUDA_SUCCESS:
        address[0] = block.address
        lent = _new_entry(native, block.address)
        lent.block, lent.arena, lent.home = block, arena, request.timeline
        lent.latest_capture = latest_capture()
        lent.recorded.swap(captures)
        usage.used_high = max(usage.used_high, usage.used)
        usage.allocations += 1
        usage.total_allocations += 1
    else:
        usage.used -= nbytes
    native.lock.unlock()
    if status != CUDA_SUCCESS:
        release(request.timeline)
        arena_release(arena)
    return status


cdef void _add_use(Timeline* timeline, bint fence_now, SyncSet* points) noexcept nogil:
    cdef Timeline* current = NULL
    add_point(points, point_now(timeline))
    if is_captured(timeline):
        # What a graph made is read between replays, on streams that nobody names.
        if not capture_is_running(timeline.driver_id):
            add_point(points, point_now(timeline.context.unknown_streams))
    elif (fence_now and timeline.kind.load() == FOREIGN
          and timeline.handle.load() != CU_STREAM_PER_THREAD
          and fence_foreign(timeline) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED):
        # Meet the capture, or the fence that this sync point gets later would ruin it.
        timeline_of_handle(timeline.context, timeline.handle.load(), &current)
        release(current)


cdef void _return_in_use(NativeClient* native, Lent* lent, Timeline* user) noexcept nogil:
    cdef SyncSet points
    _add_use(user, False, &points)
    for point in lent.recorded:
        _add_use(point.timeline, native.flags & CUDAMEM_LASTING_STREAMS, &points)
    # A graph begun since may have taken its address.
    add_running_captures(lent.arena.context, NULL, lent.latest_capture, &points)
    tickets_clear(&lent.recorded)
    free_after_all(lent.arena, lent.block, &points)


cdef CUresult client_free(NativeClient* native, uint64_t address) noexcept nogil:
    cdef Lent lent
    if address == 0 or forked:
        return CUDA_SUCCESS
    native.lock.lock()
    if not _remove_entry(native, address, &lent):
        native.lock.unlock()
        return CUDA_ERROR_INVALID_VALUE
    cdef DeviceUsage* usage = &native.devices[lent.arena.context.ordinal]
    usage.used -= lent.block.requested
    usage.allocations -= 1
    native.lock.unlock()

    cdef Timeline* user = lent.arena.context.unknown_streams if lent.home == NULL else lent.home
    if not is_captured(user) and lent.recorded.empty() and not any_capture_running():
        free_after(lent.arena, lent.block, point_now(user))
    else:
        _return_in_use(native, &lent, user)
    release(lent.home)
    arena_release(lent.arena)
    return CUDA_SUCCESS


cdef CUresult client_record(NativeClient* native, uint64_t address, CUstream stream) noexcept nogil:
    cdef Timeline* timeline = NULL
    cdef Context* context = NULL
    if address == 0 or forked:
        return CUDA_SUCCESS
    native.lock.lock()
    if native.lent.count(address):
        context = native.lent[address].arena.context
    native.lock.unlock()
    if context == NULL:
        return CUDA_ERROR_INVALID_VALUE
    cdef CUresult status = timeline_of_handle(context, stream, &timeline)
    if status != CUDA_SUCCESS:
        return status
    native.lock.lock()
    if native.lent.count(address) and native.lent[address].home != timeline:
        add_point(&native.lent[address].recorded, SyncPoint(timeline, UINT64_MAX))
    native.lock.unlock()
    release(timeline)
    return CUDA_SUCCESS


cdef CUresult client_stats(
    NativeClient* native, int device, cudamem_stats* stats, bint reset
) noexcept nogil:
    cdef CUresult status = client_device(native, &device)
    if status != CUDA_SUCCESS:
        return status
    native.lock.lock()
    if reset:
        native.devices[device].used_high = native.devices[device].used
    cdef DeviceUsage usage = native.devices[device]
    cdef Arena* arena = _arena_of(native, device)
    native.lock.unlock()
    arena_lock(arena)
    if reset:
        arena.reserved_high = arena.reserved
    stats[0] = cudamem_stats(
        usage.used, usage.used_high, usage.allocations, usage.total_allocations, usage.limit,
        arena.used, arena.reserved - (arena.page_bytes if arena.asleep else 0), arena.reserved_high,
        arena.max_size)
    arena.lock.unlock()
    arena_release(arena)
    return CUDA_SUCCESS


cdef CUresult client_limit(NativeClient* native, int device, uint64_t nbytes) noexcept nogil:
    cdef CUresult status = client_device(native, &device)
    if status == CUDA_SUCCESS:
        native.lock.lock()
        native.devices[device].limit = nbytes
        native.lock.unlock()
    return status


cdef CUresult client_trim(NativeClient* native, int device) noexcept nogil:
    cdef CUresult status = client_device(native, &device)
    if status != CUDA_SUCCESS:
        return status
    native.lock.lock()
    cdef Arena* arena = _arena_of(native, device)
    native.lock.unlock()
    arena_lock(arena)
    status = trim_on_request(arena, 0, True)
    arena.lock.unlock()
    arena_release(arena)
    return status
