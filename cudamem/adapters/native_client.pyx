"""Pool memory by address, for code that has no buffers. None of it needs the GIL."""

from cython.operator cimport dereference
from libcpp.utility cimport move

from cudamem.capi cimport CUDAMEM_LASTING_STREAMS, CUDAMEM_SLABS, CUDAMEM_UNKNOWN_STREAMS
from cudamem.driver.capturing cimport capture_state
from cudamem.driver.cuda cimport (
    CU_STREAM_LEGACY,
    CU_STREAM_PER_THREAD,
    CUDA_ERROR_INVALID_CONTEXT,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_INITIALIZED,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUcontext,
    CUdevice,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked
from cudamem.driver.loader cimport cu, forked
from cudamem.memory.allocator.allocation cimport (
    SLABS,
    WHOLE_SLABS,
    add_recorded_stream,
    add_stream_work,
    forget_users,
    has_other_users,
)
from cudamem.memory.allocator.arena cimport (
    Request,
    allocate,
    allocate_cached,
    free_after,
    free_after_all,
)
from cudamem.memory.allocator.blocks cimport UNLIMITED, Block, resident_bytes
from cudamem.memory.allocator.trimming cimport arena_release, list_arenas, lock_and_trim, lock_arena
from cudamem.memory.pool_scope cimport ScopedArena, open_scopes, scoped_arena
from cudamem.runtime.device cimport open_context
from cudamem.runtime.sync.capture cimport add_running_captures, latest_capture, timeline_of_handle
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport (
    FOREIGN,
    SyncSet,
    enter_context,
    release_timeline,
    retain_timeline,
    timeline_new,
    timeline_of_stream,
)
from cudamem.runtime.sync.timeline cimport is_captured, point_now


cdef void client_bind(
    NativeClient* native, int device, Arena* arena, Backing backing
) noexcept nogil:
    """Take a device's new blocks from `arena`. Those that are live go back where they came from."""
    arena.references.fetch_add(1)
    cdef ScopeGuard _lock = locked(native.lock)
    while native.devices.size() <= <size_t>device:
        native.devices.push_back(
            DeviceUsage(Source(NULL, backing, False), 0, 0, 0, 0, UNLIMITED, NULL))
    cdef Source* source = &native.devices[device].source
    if source.arena != NULL:
        arena_release(source.arena)
    source.arena = arena
    source.backing = WHOLE_SLABS if native.flags & CUDAMEM_SLABS else backing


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


cdef CUresult client_context(NativeClient* native, int device, Context** found) noexcept nogil:
    """A valid device's context, which it opens if need be."""
    if forked:  # a child drops tensors too, and another thread may have held a lock
        return CUDA_ERROR_NOT_INITIALIZED
    cdef ScopeGuard lock = locked(native.lock)
    found[0] = native.devices[device].source.arena.context
    lock.reset()
    return open_context(found[0]) if found[0].handle.load() == NULL else CUDA_SUCCESS


cdef inline Source _source_locked(NativeClient* native, int device) noexcept nogil:
    cdef Source source = native.devices[device].source
    cdef ScopedArena chosen
    if open_scopes.load():
        chosen = scoped_arena(device)
        if chosen.arena != NULL:
            if native.flags & CUDAMEM_SLABS:
                chosen.backing = WHOLE_SLABS
            elif not (chosen.open_to_peers or native.names_peers):
                chosen.backing = SLABS
            return Source(chosen.arena, chosen.backing, True)
    source.arena.references.fetch_add(1)
    return source


cdef Source client_source(NativeClient* native, int device) noexcept nogil:
    """Where the calling thread's blocks come from, with a new reference to the arena."""
    cdef ScopeGuard _lock = locked(native.lock)
    return _source_locked(native, device)


cdef void list_shared_arenas(int device, vector[ArenaPointer]* found) noexcept nogil:
    """Append a new reference to each arena of a device that libraries may have allocated from."""
    cdef vector[ArenaPointer] arenas
    if not forked:  # or another thread may have held their locks
        list_arenas(&arenas)
    for arena in arenas:
        if arena.shared.load() and arena.context.ordinal == device and not arena.lost_to_reset:
            found.push_back(arena)
        else:
            arena_release(arena)


cdef inline bint _reserve(ClientRequest* wanted, int device, Source* source) noexcept nogil:
    """Count the bytes first, so that threads cannot pass the limit together.

    False at the client's limit. Otherwise `source` has a new reference to its arena.
    """
    cdef ScopeGuard _lock = locked(wanted.client.lock)
    cdef DeviceUsage* usage = &wanted.client.devices[device]
    if wanted.nbytes > <uint64_t>1 << 62 or usage.used + wanted.nbytes > usage.limit:
        return False
    usage.used += wanted.nbytes
    if wanted.segment_source == NULL:
        source[0] = _source_locked(wanted.client, device)
    else:
        source[0] = wanted.segment_source[0]
        source.arena.references.fetch_add(1)
    return True


cdef void _cancel_reservation(ClientRequest* wanted, int device) noexcept nogil:
    cdef ScopeGuard _lock = locked(wanted.client.lock)
    wanted.client.devices[device].used -= wanted.nbytes


cdef inline Timeline* _own_default_timeline(NativeClient* native, Context* context) noexcept nogil:
    cdef ScopeGuard _lock = locked(native.lock)
    cdef Timeline** kept = &native.devices[context.ordinal].default_stream
    if kept[0] == NULL or kept[0].context != context:  # as after a reset
        release_timeline(kept[0])
        kept[0] = timeline_new(context, CU_STREAM_LEGACY, FOREIGN, 0)
        kept[0].context_fences_only.store(True)
    return retain_timeline(kept[0])


cdef inline CUresult _own_timeline(
    NativeClient* native, Context* context, CUstream stream, Timeline** found
) noexcept nogil:
    """Like `timeline_of_handle`, but a second one for the stream, fenced only over the context.

    PyTorch reuses a block only on the stream that made it, and programs rely on that: they may drop
    a tensor that another stream still reads, and only then make the first stream wait. So before
    such a block goes anywhere else, all the context's work must have passed its free.
    """
    cdef unsigned long long stream_id = 0
    if stream == NULL or stream == CU_STREAM_LEGACY:
        found[0] = _own_default_timeline(native, context)
        return CUDA_SUCCESS
    cdef ContextGuard entered = enter_context(context)
    if entered.status or capture_state(stream) or cu.cuStreamGetId(stream, &stream_id):
        return timeline_of_handle(context, stream, found)
    found[0] = timeline_of_stream(stream, ~stream_id)
    if found[0] == NULL:
        return CUDA_ERROR_INVALID_CONTEXT
    found[0].context_fences_only.store(True)
    return CUDA_SUCCESS


cdef inline CUresult _take_block(
    ClientRequest* wanted, Arena* arena, Request* request, Shortage* shortage, Block** block
) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    if arena.context.handle.load() == NULL:
        status = CUDA_ERROR_NOT_READY if shortage == NULL else open_context(arena.context)
    if wanted.client.flags & CUDAMEM_UNKNOWN_STREAMS or wanted.segment_source != NULL:
        pass
    elif wanted.client.owns_timelines:
        status = status or _own_timeline(
            wanted.client, arena.context, wanted.stream, &request.timeline)
    else:
        status = status or timeline_of_handle(arena.context, wanted.stream, &request.timeline)
    if status != CUDA_SUCCESS:
        return status
    block[0] = allocate_cached(arena, request)
    if block[0] != NULL:
        return CUDA_SUCCESS
    if shortage == NULL:
        return CUDA_ERROR_NOT_READY
    return allocate(arena, request, block, shortage)


cdef inline void _add_entry(
    ClientRequest* wanted, Arena* arena, Block* block, Timeline* timeline
) noexcept nogil:
    """It takes over the references to `arena` and `timeline`."""
    cdef NativeClient* native = wanted.client
    cdef SyncSet captures
    cdef ClientAllocation* former
    if timeline == NULL:
        timeline = retain_timeline(arena.context.unknown_streams)
        if wanted.segment_source == NULL:  # any running capture may be on its stream
            add_running_captures(arena.context, NULL, 0, &captures)
    cdef ScopeGuard _lock = locked(native.lock)
    cdef ClientAllocation* entry = &native.live[block.address]
    if entry.arena != NULL:
        former = new ClientAllocation()
        former[0] = move(entry[0])
        entry.former = former
    entry.arena, entry.latest_capture = arena, latest_capture()
    entry.lasting_streams = native.flags & CUDAMEM_LASTING_STREAMS
    entry.allocation.block, entry.allocation.nbytes = block, block.requested
    entry.allocation.timeline, entry.allocation.on_allocation_stream = timeline, True
    entry.allocation.recorded.swap(captures)
    cdef DeviceUsage* usage = &native.devices[arena.context.ordinal]
    usage.used_high = max(usage.used_high, usage.used)
    usage.allocations += 1
    usage.total_allocations += 1


cdef inline bint _remove_entry(
    NativeClient* native, uint64_t address, ClientAllocation* removed
) noexcept nogil:
    """After a reset, old and new allocations can share an address. The old ones go first."""
    cdef ScopeGuard _lock = locked(native.lock)
    found = native.live.find(address)
    if found == native.live.end():
        return False
    cdef ClientAllocation* entry = &dereference(found).second
    cdef ClientAllocation* former = entry.former
    if former == NULL:
        removed[0] = move(entry[0])
        native.live.erase(found)
    else:
        removed[0] = move(former[0])
        entry.former = former.former
        del former
    cdef DeviceUsage* usage = &native.devices[removed.arena.context.ordinal]
    usage.used -= removed.allocation.nbytes
    usage.allocations -= 1
    return True


cdef inline CUresult _allocate(ClientRequest* wanted, Shortage* shortage) noexcept nogil:
    cdef Block* block = NULL
    cdef Source source
    cdef int device = wanted.device
    cdef CUresult status = client_device(wanted.client, &device)
    wanted.address[0] = 0
    if status != CUDA_SUCCESS or wanted.nbytes == 0:
        return status
    if not _reserve(wanted, device, &source):
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef Arena* arena = source.arena
    cdef Request request = Request(wanted.nbytes, NULL, arena.context, source.backing,
                                   wanted.client.owner_id)
    status = _take_block(wanted, arena, &request, shortage, &block)
    if status == CUDA_SUCCESS:
        wanted.address[0] = block.address
        _add_entry(wanted, arena, block, request.timeline)
    else:
        _cancel_reservation(wanted, device)
        release_timeline(request.timeline)
        arena_release(arena)
    return status


cdef CUresult client_allocate_cached(ClientRequest* wanted) noexcept nogil:
    """It gives NOT_READY rather than do anything slow."""
    return _allocate(wanted, NULL)


cdef CUresult client_attempt(void* wanted, Shortage* shortage) noexcept nogil:
    """An `Attempt` at a ClientRequest."""
    shortage.device = NULL  # until the pool has been asked
    return _allocate(<ClientRequest*>wanted, shortage)


cdef Timeline* _follow_stream(void* holder, Timeline* known) noexcept nogil:
    """The clients' `FollowStream`. A fence on the allocation stream would cost every free."""
    cdef ClientAllocation* entry = <ClientAllocation*>holder
    if (entry.lasting_streams and known != entry.allocation.timeline
            and known.kind.load() == FOREIGN and known.handle.load() != NULL
            and known.handle.load() != CU_STREAM_PER_THREAD):
        return retain_timeline(known)
    return NULL


cdef void _free_after_users(ClientAllocation* entry) noexcept nogil:
    cdef SyncSet users
    add_stream_work(&entry.allocation, _follow_stream, entry, &users)
    # A graph begun since may have taken its address.
    add_running_captures(entry.arena.context, NULL, entry.latest_capture, &users)
    free_after_all(entry.arena, <Block*>entry.allocation.block, &users)


cdef CUresult client_free(NativeClient* native, uint64_t address) noexcept nogil:
    cdef ClientAllocation entry
    if address == 0 or forked:
        return CUDA_SUCCESS
    if not _remove_entry(native, address, &entry):
        return CUDA_ERROR_INVALID_VALUE
    cdef Timeline* timeline = entry.allocation.timeline
    if is_captured(timeline) or has_other_users(&entry.allocation) or any_capture_running():
        _free_after_users(&entry)
    else:
        free_after(entry.arena, <Block*>entry.allocation.block, point_now(timeline))
    forget_users(&entry.allocation)
    arena_release(entry.arena)
    return CUDA_SUCCESS


cdef Context* _context_of(NativeClient* native, uint64_t address) noexcept nogil:
    cdef ScopeGuard _lock = locked(native.lock)
    if not native.live.count(address):
        return NULL
    return native.live[address].arena.context


cdef inline bint _is_same_stream(Timeline* a, Timeline* b) noexcept nogil:
    return (a.context == b.context and a.handle.load() == b.handle.load() != CU_STREAM_PER_THREAD
            and not is_captured(a) and not is_captured(b))


cdef CUresult _record(NativeClient* native, uint64_t address, Timeline* timeline) noexcept nogil:
    cdef ScopeGuard _lock = locked(native.lock)
    if not native.live.count(address):
        return CUDA_ERROR_INVALID_VALUE
    cdef Timeline* own = native.live[address].allocation.timeline
    if own != timeline and not (native.owns_timelines and _is_same_stream(own, timeline)):
        add_recorded_stream(&native.live[address].allocation, timeline)
    return CUDA_SUCCESS


cdef CUresult client_record(NativeClient* native, uint64_t address, CUstream stream) noexcept nogil:
    if address == 0 or forked:
        return CUDA_SUCCESS
    cdef Context* context = _context_of(native, address)
    if context == NULL:
        return CUDA_ERROR_INVALID_VALUE
    return client_record_in(native, address, context, stream)


cdef CUresult client_record_in(
    NativeClient* native, uint64_t address, Context* context, CUstream stream
) noexcept nogil:
    """For a stream of `context`, which may be another device's than the block's."""
    cdef Timeline* timeline = NULL
    cdef CUresult status = timeline_of_handle(context, stream, &timeline)
    if status == CUDA_SUCCESS:
        status = _record(native, address, timeline)
        release_timeline(timeline)
    return status


cdef DeviceUsage _usage(NativeClient* native, int device, bint reset) noexcept nogil:
    """A copy, with the calling thread's source and a new reference to its arena."""
    cdef ScopeGuard _lock = locked(native.lock)
    if reset:
        native.devices[device].used_high = native.devices[device].used
    cdef DeviceUsage usage = native.devices[device]
    usage.source = _source_locked(native, device)
    return usage


cdef cudamem_stats _read_stats(DeviceUsage* usage) noexcept nogil:
    cdef Arena* arena = usage.source.arena
    cdef ScopeGuard _lock = lock_arena(arena)
    return cudamem_stats(
        usage.used, usage.used_high, usage.allocations, usage.total_allocations, usage.limit,
        arena.used, resident_bytes(arena), arena.reserved_high, arena.max_size)


cdef void _reset_reserved_high(Arena* arena) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    arena.reserved_high = arena.reserved


cdef CUresult client_stats(
    NativeClient* native, int device, cudamem_stats* stats, bint reset
) noexcept nogil:
    cdef vector[ArenaPointer] arenas
    cdef CUresult status = client_device(native, &device)
    if status != CUDA_SUCCESS:
        return status
    if reset:
        list_shared_arenas(device, &arenas)
    for arena in arenas:
        _reset_reserved_high(arena)
        arena_release(arena)
    cdef DeviceUsage usage = _usage(native, device, reset)
    stats[0] = _read_stats(&usage)
    arena_release(usage.source.arena)
    return CUDA_SUCCESS


cdef CUresult client_limit(NativeClient* native, int device, uint64_t nbytes) noexcept nogil:
    cdef CUresult status = client_device(native, &device)
    if status != CUDA_SUCCESS:
        return status
    cdef ScopeGuard _lock = locked(native.lock)
    native.devices[device].limit = nbytes
    return CUDA_SUCCESS


cdef CUresult client_trim(NativeClient* native, int device) noexcept nogil:
    cdef vector[ArenaPointer] arenas
    cdef CUresult status = client_device(native, &device)
    if status == CUDA_SUCCESS:
        list_shared_arenas(device, &arenas)
    for arena in arenas:
        status = status or lock_and_trim(arena, 0, overshoot=True)
        arena_release(arena)
    return status
