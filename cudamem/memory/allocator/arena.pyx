"""The allocator's policy. It is callable from any thread, and never needs the GIL.

The fast path is best fit in the stream's own free list: no driver call, no heap allocation, and a
lock that it only tries. Everything else starts at `allocate`.
"""

from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUDA_ERROR_ILLEGAL_STATE, CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, try_locked
from cudamem.memory.allocator.allocation cimport PAGES, SHARED_SLABS, SLABS, WHOLE_SLABS
from cudamem.memory.allocator.blocks cimport (
    BlockPointer,
    FreeList,
    FreeListPointer,
    block_size,
    free_bytes,
    free_list_of,
    insert_free,
    insert_free_pieces,
    list_blocks,
    move_blocks,
    reserve_nodes,
    room_to_grow,
    take_front,
)
from cudamem.memory.allocator.observers cimport observe
from cudamem.memory.allocator.pages cimport grow_pages
from cudamem.memory.allocator.remapping cimport stitch
from cudamem.memory.allocator.slabs cimport grow_slabs, trim_slabs
from cudamem.memory.allocator.trimming cimport (
    accept_contended_frees,
    collect,
    collect_within,
    count_free,
    kept_bytes,
    lock_arena,
    put_away,
    trim,
    trim_arenas,
    trim_on_request,
    trim_without_waiting,
    wait_for_frees,
    wait_for_unfenceable_frees,
)
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport OURS, enter_context
from cudamem.runtime.sync.release_queue cimport NO_WAIT
from cudamem.runtime.sync.timeline cimport (
    BUSY,
    add_point,
    device_activity,
    is_captured,
    known_finished,
    needs_host_wait,
    outlast,
    point_now,
    stream_wait,
)
from cudamem.runtime.units cimport HUGE_PAGE, MIB

# A fence on an idle stream still takes a few microseconds to pass. Growing takes far longer.
cdef double _GRACE = 40e-6
# Bounds on the freed bytes that may wait for other streams before the pool stops growing.
cdef uint64_t _LEAST_BUSY = 64 * MIB, _MOST_BUSY = 1024 * MIB
cdef uint64_t _LARGEST_BATCH = 32 * MIB


cdef inline Block* _fit(
    Arena* arena, FreeList* free_list, Backing backing, uint64_t size
) noexcept nogil:
    cdef Block* block = free_list.index[<int>backing].best_fit(size)
    if block == NULL:
        block = arena.clean.index[<int>backing].best_fit(size)
    if block == NULL or (backing == WHOLE_SLABS and block.size > size + size // 8):
        return NULL
    return take_front(arena, block, block.size if backing == WHOLE_SLABS else size)


cdef inline void _count(Arena* arena, Block* block, Request* request) noexcept nogil:
    block.requested = request.nbytes
    block.owner_id = request.owner_id
    arena.total_allocations += 1
    block.serial = arena.total_allocations
    arena.allocations += 1
    arena.used += request.nbytes
    arena.handed_out += block.size
    arena.used_by_owner[request.owner_id] += request.nbytes
    arena.used_high = max(arena.used_high, arena.used)
    arena.demand_high = max(arena.demand_high, arena.used)
    if arena.observed:
        observe(arena, block, allocated=True)


cdef void count_allocation(Arena* arena, Block* block, Request* request) noexcept nogil:
    """Count a block that was found some other way. The lock is held."""
    _count(arena, block, request)


cdef Block* allocate_cached(Arena* arena, Request* request) noexcept nogil:
    """A block that is there for the taking, or NULL. It never waits."""
    cdef ScopeGuard lock = try_locked(arena.lock)
    if not lock.active():
        return NULL
    if arena.contended_frees.load() != NULL:
        accept_contended_frees(arena)
    if arena.spare == NULL or arena.used + request.nbytes > arena.max_size or arena.asleep:
        return NULL
    cdef Block* block = _fit(arena, free_list_of(arena, request.timeline), request.backing,
                             block_size(arena, request.nbytes))
    if block != NULL:
        _count(arena, block, request)
    return block


cdef inline bint _can_queue(Request* request) noexcept nogil:
    """Whether the requester can be made to wait for other streams without the host waiting."""
    return request.timeline != NULL and not is_captured(request.timeline)


cdef inline FreeList* _list_to_grow(Arena* arena, Request* request) noexcept nogil:
    # What a capture's free list merges with is lost to everyone else for as long as the graph
    # lives.
    return free_list_of(arena, request.timeline) if _can_queue(request) else &arena.clean


cdef CUresult _place(Arena* arena, Request* request, Block** found) noexcept nogil:
    """Serve the request from memory that the pool has and its stream may use."""
    cdef uint64_t size = block_size(arena, request.nbytes)
    cdef FreeList* free_list = _list_to_grow(arena, request)
    if not reserve_nodes(arena, 1):
        return CUDA_ERROR_OUT_OF_MEMORY
    found[0] = _fit(arena, free_list_of(arena, request.timeline), request.backing, size)
    if found[0] == NULL and free_list != &arena.clean:
        move_blocks(arena, &arena.clean, free_list, request.backing, 0)
        found[0] = _fit(arena, free_list, request.backing, size)
    if found[0] == NULL and request.backing == PAGES:
        return stitch(arena, free_list, size, found)
    return CUDA_SUCCESS


cdef CUresult _grow(Arena* arena, Request* request, Block** found) noexcept nogil:
    cdef uint64_t size = block_size(arena, request.nbytes)
    cdef CUresult status = _place(arena, request, found)
    # Slabs that sizes have outgrown cannot be unpinned while the GPU works, so leave room to grow.
    if request.backing == SHARED_SLABS and arena.reserved > 2 * arena.demand_high + 32 * MIB:
        size = max(size, min(2 * size, room_to_grow(arena) // HUGE_PAGE * HUGE_PAGE))
    while status == CUDA_SUCCESS and found[0] == NULL:
        if request.backing == PAGES:
            status = grow_pages(arena, _list_to_grow(arena, request), size)
        else:
            status = grow_slabs(arena, request.context, _list_to_grow(arena, request),
                                request.backing, size)
        status = status or _place(arena, request, found)
    return status


cdef bint _queue_behind(Request* request, SyncPoint point) noexcept nogil:
    # Either would make the host wait while it holds the arena's lock.
    if is_captured(point.timeline) or needs_host_wait(point):
        return known_finished(point)
    return stream_wait(request.timeline, request.timeline.handle.load(), point) == CUDA_SUCCESS


cdef bint _take_over_pending(Arena* arena, Request* request, Block* block) noexcept nogil:
    if block.backing != request.backing:
        return False
    for point in block.points[0]:
        if not _queue_behind(request, point):
            return False
    del block.points
    insert_free_pieces(arena, free_list_of(arena, request.timeline), block,
                       point_now(request.timeline).epoch)
    return True


cdef bint _take_over_list(Arena* arena, Request* request, FreeList* free_list) noexcept nogil:
    cdef vector[BlockPointer] blocks
    cdef uint64_t epoch = 0
    list_blocks(free_list, request.backing, 0, &blocks)
    for block in blocks:
        epoch = max(epoch, block.epoch)
    if blocks.empty() or not _queue_behind(request, SyncPoint(free_list.timeline, epoch)):
        return False
    move_blocks(arena, free_list, free_list_of(arena, request.timeline), request.backing,
                point_now(request.timeline).epoch)
    return True


cdef CUresult _take_over(Arena* arena, Request* request, Block** found) noexcept nogil:
    """Take blocks that other streams still use, making the requester's stream wait for them."""
    cdef vector[FreeListPointer] free_lists
    cdef size_t kept = 0
    cdef ContextGuard entered = enter_context(request.timeline.context)
    cdef CUresult status = entered.status
    for block in arena.pending:  # oldest first
        if (status == CUDA_SUCCESS and found[0] == NULL
                and _take_over_pending(arena, request, block)):
            status = _place(arena, request, found)
        else:
            arena.pending[kept] = block
            kept += 1
    arena.pending.resize(kept)
    for entry in arena.free_lists:
        if entry.first != request.timeline:
            free_lists.push_back(entry.second)
    for free_list in free_lists:
        if (status == CUDA_SUCCESS and found[0] == NULL
                and _take_over_list(arena, request, free_list)):
            status = _place(arena, request, found)
    return status


cdef Block* _from_before_capture(Arena* arena, Request* request) noexcept nogil:
    """A block that a capturing stream freed earlier, as when warming up.

    That work cannot be fenced now, and only replays on the same stream are sure to follow it.
    So this is for a pool that has no other way, and a stream whose handle cannot be a dead one's.
    """
    cdef uint64_t size = block_size(arena, request.nbytes)
    cdef Block* block
    if not is_captured(request.timeline) or not reserve_nodes(arena, 1):
        return NULL
    for entry in arena.free_lists:
        if (entry.first.handle.load() == request.timeline.handle.load()
                and entry.first.kind.load() == OURS):
            block = _fit(arena, entry.second, request.backing, size)
            if block != NULL:
                outlast(request.timeline, SyncPoint(entry.first, block.epoch))
                block.epoch = 0
                return block
    return NULL


cdef inline FreeList* _unknown_streams_list(Arena* arena) noexcept nogil:
    return free_list_of(arena, arena.context.unknown_streams)


cdef bint _worth_taking_over(Arena* arena, Request* request, uint64_t busy) noexcept nogil:
    # Taking blocks over ties streams together, so it waits until much is at stake. What a stream
    # frees for itself is bounded by its own peak, and it will want that again. Blocks that passed
    # between streams pile up as far as the host runs ahead, so they get room for double buffering
    # only.
    cdef uint64_t cross_stream = free_bytes(_unknown_streams_list(arena)), allowance = _MOST_BUSY
    cdef uint64_t demand = max(arena.demand_high, arena.used + request.nbytes)
    for block in arena.pending:
        cross_stream += block.size
    if busy <= _MOST_BUSY:
        busy = min(busy, cross_stream)
        allowance = max(_LEAST_BUSY, min(2 * request.nbytes, _MOST_BUSY))
    return busy > allowance and arena.reserved + request.nbytes > demand + allowance


cdef bint _batch_is_filling(Arena* arena, Request* request, int batches) noexcept nogil:
    """Whether the whole slabs freed on unknown streams still total less than `batches` batches.

    One fence over the whole context serves a batch, and passes while the next one gathers.
    """
    return (request.backing == WHOLE_SLABS and request.nbytes < 2 * _LARGEST_BATCH
            and _unknown_streams_list(arena).nbytes[<int>WHOLE_SLABS]
            < batches * min(32 * request.nbytes, _LARGEST_BATCH))


cdef CUresult _trim_and_grow(Arena* arena, Request* request, Block** found) noexcept nogil:
    """Return every idle page and slab to the driver, and grow again by just what is needed."""
    collect(arena, NULL)
    cdef CUresult status = trim(arena, 0, overshoot=True)
    return _grow(arena, request, found) if status == CUDA_SUCCESS else status


cdef CUresult _take_busy(Arena* arena, Request* request, Block** found) noexcept nogil:
    """Serve the request from memory that other streams still use, by waiting for them."""
    cdef CUresult status
    # With no stream to hold back, the host waits, or it would run ahead and fill the device.
    if _can_queue(request):
        status = _take_over(arena, request, found)
        if status != CUDA_SUCCESS or found[0] != NULL or not collect(
                arena, free_list_of(arena, request.timeline)):
            return status
        wait_for_unfenceable_frees(arena)
    elif request.timeline == NULL:
        wait_for_frees(arena)
    else:
        return CUDA_SUCCESS
    collect(arena, NULL)
    return CUDA_ERROR_ILLEGAL_STATE if arena.asleep else _place(arena, request, found)


cdef void _shed_slabs(Arena* arena, Backing wanted) noexcept nogil:
    # Slabs cannot be rearranged, so ones that fit nothing any more would pile up.
    if (wanted not in (PAGES, WHOLE_SLABS) and arena.reserved > 2 * arena.demand_high + 256 * MIB
            and device_activity() != BUSY):
        collect(arena, NULL)
        trim_slabs(arena, 0, overshoot=True)
    elif wanted == WHOLE_SLABS and not any_capture_running() and (
            arena.clean.nbytes[<int>WHOLE_SLABS] > arena.demand_high // 4 + 256 * MIB):
        trim_slabs(arena, arena.reserved - arena.clean.nbytes[<int>WHOLE_SLABS] // 2,
                   overshoot=True)


cdef CUresult _grow_or_take_over(
    Arena* arena, Request* request, bint any_busy, Block** found
) noexcept nogil:
    cdef CUresult status = _grow(arena, request, found)
    if status == CUDA_ERROR_OUT_OF_MEMORY and any_busy and _can_queue(request):
        status = _take_over(arena, request, found)
        if status == CUDA_SUCCESS and found[0] == NULL:
            status = _grow(arena, request, found)
    elif status == CUDA_ERROR_OUT_OF_MEMORY and request.timeline != NULL:
        found[0] = _from_before_capture(arena, request)
        status = status if found[0] == NULL else CUDA_SUCCESS
    return status


cdef CUresult _reuse_or_grow(Arena* arena, Request* request, Block** found) noexcept nogil:
    """Collect finished blocks and try again; take over busy ones if many have piled up; else grow.

    A request for a whole slab grows first, while a batch of them is filling.
    """
    if _batch_is_filling(arena, request, 1) and _grow(arena, request, found) == CUDA_SUCCESS:
        return CUDA_SUCCESS
    cdef FreeList* own = free_list_of(arena, request.timeline)
    cdef uint64_t busy = collect(arena, own)
    if _batch_is_filling(arena, request, 2) and _grow(arena, request, found) == CUDA_SUCCESS:
        return CUDA_SUCCESS
    cdef CUresult status = _place(arena, request, found)
    if status == CUDA_SUCCESS and found[0] == NULL and busy:
        busy = collect_within(arena, own, _GRACE)
        status = _place(arena, request, found)
    if (status == CUDA_SUCCESS and found[0] == NULL and busy and arena.context != NULL
            and _worth_taking_over(arena, request, busy)):
        status = _take_busy(arena, request, found)
    elif (status == CUDA_SUCCESS and found[0] == NULL and arena.context == NULL
          and busy >= max(2 * request.nbytes, 64 * MIB)):  # pinned memory is never taken over
        wait_for_unfenceable_frees(arena)
        collect(arena, NULL)
        status = _place(arena, request, found)
    if status != CUDA_SUCCESS or found[0] != NULL:
        return status
    _shed_slabs(arena, request.backing)
    return _grow_or_take_over(arena, request, busy != 0, found)


cdef inline bint _range_is_short(Arena* arena) noexcept nogil:
    """Whether the pages' addresses can run out before the device or the limit does."""
    return arena.page_segment != NULL and arena.page_segment.size < min(
        <uint64_t>arena.context.total_memory, arena.max_size)


cdef CUresult _last_resorts(Arena* arena, Request* request, Block** found) noexcept nogil:
    cdef Request as_slab = request[0]
    wait_for_frees(arena)
    if arena.asleep:
        return CUDA_ERROR_ILLEGAL_STATE
    collect(arena, free_list_of(arena, request.timeline))
    cdef CUresult status = _grow(arena, request, found)
    if status == CUDA_ERROR_OUT_OF_MEMORY and (
            request.backing != PAGES or arena.reserved != arena.page_bytes
            or _range_is_short(arena)):
        status = _trim_and_grow(arena, request, found)
    if status != CUDA_ERROR_OUT_OF_MEMORY:
        return status
    # Only a slab can go past the range, or use the end of a limit that is no whole number of pages.
    if request.backing == PAGES and (_range_is_short(arena) or (
            arena.context.total_memory > arena.max_size and arena.max_size % (2 * MIB))):
        as_slab.backing = SLABS
        status = _grow(arena, &as_slab, found)
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            status = _trim_and_grow(arena, &as_slab, found)
    return status


cdef CUresult allocate(
    Arena* arena, Request* request, Block** found, Shortage* shortage
) noexcept nogil:
    """Find or make a block, waiting only when all else fails. ILLEGAL_STATE means asleep."""
    cdef CUresult status = CUDA_ERROR_OUT_OF_MEMORY
    found[0] = NULL
    trim_arenas(NO_WAIT)
    cdef ScopeGuard _lock = lock_arena(arena)
    if arena.asleep:
        return CUDA_ERROR_ILLEGAL_STATE
    arena.at_limit = arena.used + request.nbytes > arena.max_size
    if not arena.at_limit and (
            arena.context == NULL or request.nbytes <= arena.context.total_memory):
        status = _reuse_or_grow(arena, request, found)
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            status = _last_resorts(arena, request, found)
    if status == CUDA_SUCCESS:
        _count(arena, found[0], request)
    else:
        shortage[0] = arena_shortage(arena, request.nbytes)
    return status


cdef CUresult hold_outside(Arena* arena, uint64_t nbytes, Shortage* shortage) noexcept nogil:
    """Count memory that is in no block against the limit, trimming the cache to make room."""
    cdef ScopeGuard _lock = lock_arena(arena)
    if nbytes > room_to_grow(arena):
        trim_on_request(arena, 0, overshoot=True)
    if nbytes > room_to_grow(arena):
        shortage[0] = arena_shortage(arena, nbytes)
        return CUDA_ERROR_OUT_OF_MEMORY
    arena.held_outside += nbytes
    return CUDA_SUCCESS


cdef inline void _trim_after_free(Arena* arena, uint64_t size) noexcept nogil:
    if arena.reserved > kept_bytes(arena) and (size >= MIB or arena.allocations == 0):
        collect(arena, NULL)
        trim_without_waiting(arena, kept_bytes(arena))


cdef void free_after_all(Arena* arena, Block* block, SyncSet* points) noexcept nogil:
    """Free a block that is in use until all `points` finish. Empties them, and never waits."""
    cdef uint64_t size = block.size
    cdef ScopeGuard lock = try_locked(arena.lock)
    if lock.active():
        count_free(arena, block)
        put_away(arena, block, points)
        _trim_after_free(arena, size)
        return
    # The lock's holder may be waiting for the GPU, so leave the block for the next one.
    block.points = new SyncSet()
    block.points.swap(points[0])
    block.next = arena.contended_frees.load()
    while not arena.contended_frees.compare_exchange_weak(block.next, block):
        pass


cdef void _free_slowly(Arena* arena, Block* block, SyncPoint point) noexcept nogil:
    cdef SyncSet points
    if point.timeline != NULL:
        add_point(&points, point)
    free_after_all(arena, block, &points)


cdef void free_after(Arena* arena, Block* block, SyncPoint point) noexcept nogil:
    """The fast form of `free_after_all`. A sync point without a timeline stands for none."""
    cdef uint64_t size = block.size
    cdef ScopeGuard lock
    if block.pieces == NULL:
        lock = try_locked(arena.lock)
    if not lock.active():
        _free_slowly(arena, block, point)
        return
    count_free(arena, block)
    insert_free(arena, free_list_of(arena, point.timeline), block, point.epoch)
    _trim_after_free(arena, size)
