"""Where freed blocks go: into their arena's lists, to the clean list, and back to the driver.

It also makes and lists the arenas, so that one can ask the others for memory, and so that an arena
outlives its pool until its last work is done. Nothing here needs the GIL.
"""

from posix.time cimport nanosleep, timespec

from libc.stdlib cimport free
from libcpp.mutex cimport mutex
from libcpp.unordered_set cimport unordered_set
from libcpp.utility cimport move

from cudamem.driver.cuda cimport (
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    CU_MEM_LOCATION_TYPE_DEVICE,
    CUDA_SUCCESS,
    CUmemAccessDesc,
)
from cudamem.driver.guards cimport locked, try_locked
from cudamem.memory.allocator.allocation cimport PAGES
from cudamem.memory.allocator.blocks cimport (
    UNLIMITED,
    BlockPointer,
    FreeListPointer,
    Stitch,
    free_bytes,
    free_list_of,
    insert_free,
    insert_free_pieces,
    list_all_blocks,
    unlist,
)
from cudamem.memory.allocator.pages cimport close_pages, trim_pages
from cudamem.memory.allocator.remapping cimport unmap_stitches
from cudamem.memory.allocator.slabs cimport trim_slabs
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport OURS, SyncPoint, Timeline, release_timeline
from cudamem.runtime.sync.release_queue cimport IF_IDLE, NO_WAIT, SYNCHRONIZED
from cudamem.runtime.sync.timeline cimport (
    BUSY,
    add_point,
    device_activity,
    is_captured,
    known_finished,
    poll,
    poll_all,
    wait_all,
    wait_unfenceable,
)
from cudamem.runtime.units cimport seconds


cdef cppclass ArenaList:
    mutex lock
    unordered_set[ArenaPointer] arenas

cdef ArenaList* _all = new ArenaList()


cdef Arena* arena_new(Context* context) noexcept nogil:
    """An empty arena for a device's primary context, or for pinned memory if that is NULL."""
    cdef Arena* arena = new Arena()
    cdef CUmemAccessDesc own
    arena.context = context
    arena.recent_list = &arena.clean
    arena.max_size = arena.release_threshold = UNLIMITED
    arena.trace_fd = -1
    arena.references.store(1)
    if context != NULL:
        own.location.type = CU_MEM_LOCATION_TYPE_DEVICE
        own.location.id = context.ordinal
        own.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        arena.access.push_back(own)
    cdef ScopeGuard _lock = locked(_all.lock)
    _all.arenas.insert(arena)
    return arena


cdef void arena_release(Arena* arena) noexcept nogil:
    if arena.references.fetch_sub(1) != 1:
        return
    for entry in arena.free_lists:
        release_timeline(entry.first)
        del entry.second
    for chunk in arena.node_chunks:
        free(chunk)
    del arena


cdef bint _unregister(Arena* arena) noexcept nogil:
    cdef ScopeGuard _lock = locked(_all.lock)
    return _all.arenas.erase(arena)


cdef void arena_abandon(Arena* arena) noexcept nogil:
    """Give up an arena. It is destroyed once all its memory is free and has been returned."""
    arena.references.fetch_add(1)
    arena.abandoned.store(True)
    _trim_excess(arena, NO_WAIT)
    arena_release(arena)


cdef void put_away(Arena* arena, Block* block, SyncSet* points) noexcept nogil:
    """File a freed block under the work that still uses it. Empties `points`."""
    cdef Stitch* stitch = <Stitch*>block.stitch
    if block.pieces != NULL:
        stitch.points.clear()
        for point in points[0]:
            add_point(&stitch.points, point)
    if points.empty():
        insert_free_pieces(arena, &arena.clean, block, 0)
    elif points.size() == 1:
        insert_free_pieces(arena, free_list_of(arena, points.back().timeline), block,
                           points.back().epoch)
        points.clear()
    else:
        block.points = new SyncSet()
        block.points.swap(points[0])
        arena.pending.push_back(block)


cdef void accept_contended_frees(Arena* arena) noexcept nogil:
    cdef Block* block = arena.contended_frees.exchange(NULL)
    cdef Block* following
    cdef SyncSet* points
    while block != NULL:
        following, points = block.next, block.points
        count_free(arena, block)
        put_away(arena, block, points)
        del points
        block = following


cdef ScopeGuard lock_arena(Arena* arena) noexcept nogil:
    """Take the lock, which may mean waiting: not for callers that hold the GIL."""
    cdef ScopeGuard lock = locked(arena.lock)
    accept_contended_frees(arena)
    return move(lock)


cdef void _lock_again(void* arena) noexcept nogil:
    (<Arena*>arena).lock.lock()
    accept_contended_frees(<Arena*>arena)


cdef ScopeGuard unlock_arena(Arena* arena) noexcept nogil:
    """Drop the lock for the length of a wait."""
    arena.lock.unlock()
    return ScopeGuard(_lock_again, arena)


cdef inline bint _finished(SyncPoint point, vector[SyncPoint]* busy) noexcept nogil:
    # `busy` spares the driver a question whose answer follows from an earlier no.
    for earlier in busy[0]:
        if earlier.timeline == point.timeline and earlier.epoch <= point.epoch:
            return known_finished(point)
    if poll(point):
        return True
    busy.push_back(point)
    return False


cdef uint64_t _collect_list(Arena* arena, FreeList* free_list) noexcept nogil:
    cdef vector[BlockPointer] blocks
    cdef vector[SyncPoint] busy
    list_all_blocks(free_list, &blocks)
    for block in blocks:
        if _finished(SyncPoint(free_list.timeline, block.epoch), &busy):
            unlist(block)
            insert_free(arena, &arena.clean, block, 0)
    return 0 if is_captured(free_list.timeline) else free_bytes(free_list)


cdef uint64_t _collect_pending(Arena* arena) noexcept nogil:
    cdef vector[SyncPoint] busy
    cdef uint64_t waiting = 0
    cdef size_t kept = 0
    cdef bint finished, captured
    for block in arena.pending:
        finished, captured = True, False
        for point in block.points[0]:
            if not _finished(point, &busy):
                finished = False
                captured = captured or is_captured(point.timeline)
        if finished:
            del block.points
            insert_free_pieces(arena, &arena.clean, block, 0)
        else:
            arena.pending[kept] = block
            kept += 1
            waiting += 0 if captured else block.size
    arena.pending.resize(kept)
    return waiting


cdef bint _only_free_lists_know(Arena* arena, Timeline* timeline) noexcept nogil:
    """Whether a stream is gone for good. Its lists in several arenas must not keep each other."""
    cdef long lists = 1
    if timeline.immortal or timeline.kind.load() == OURS:
        return False
    if timeline.references.load() == 1:
        return True
    cdef ScopeGuard _lock = locked(_all.lock)
    cdef vector[ScopeGuard] others  # which stay locked, so that the count stays true
    cdef ScopeGuard lock
    for other in _all.arenas:
        if other != arena:
            lock = try_locked(other.lock)
            if lock.active() and other.free_lists.count(timeline):
                others.push_back(move(lock))
                lists += 1
    return timeline.references.load() == lists


cdef uint64_t collect(Arena* arena, FreeList* skip) noexcept nogil:
    """Move finished blocks to the clean list, and return the bytes that running work uses."""
    cdef vector[FreeListPointer] free_lists
    cdef uint64_t busy = _collect_pending(arena)
    for entry in arena.free_lists:
        if entry.second != skip:
            free_lists.push_back(entry.second)
    for free_list in free_lists:
        busy += _collect_list(arena, free_list)
        if free_bytes(free_list) == 0 and _only_free_lists_know(arena, free_list.timeline):
            arena.recent_list = &arena.clean
            arena.free_lists.erase(free_list.timeline)
            release_timeline(free_list.timeline)
            del free_list
    return busy


cdef void _pause_unlocked(Arena* arena) noexcept nogil:
    cdef timespec nap = timespec(0, 200_000)
    cdef ScopeGuard _unlocked = unlock_arena(arena)
    nanosleep(&nap, NULL)


cdef uint64_t collect_within(Arena* arena, FreeList* skip, double timeout) noexcept nogil:
    """Like `collect`, giving running work `timeout` seconds. The lock is dropped in pauses."""
    cdef uint64_t busy = collect(arena, skip)
    cdef double start = seconds(), waited = 0
    while busy and waited < timeout:
        waited = seconds() - start
        if 1e-3 < waited < timeout and timeout > 1e-2:
            _pause_unlocked(arena)
        busy = collect(arena, skip)
    return busy


cdef void _list_frees(Arena* arena, SyncSet* points) noexcept nogil:
    cdef vector[BlockPointer] blocks
    for block in arena.pending:
        for point in block.points[0]:
            add_point(points, point)
    for entry in arena.free_lists:
        blocks.clear()
        list_all_blocks(entry.second, &blocks)
        for block in blocks:
            add_point(points, SyncPoint(entry.first, block.epoch))


cdef CUresult wait_for_frees(Arena* arena) noexcept nogil:
    """Wait for the work on every freed block, with the lock dropped meanwhile."""
    cdef ScopeGuard _unlocked
    cdef SyncSet work
    _list_frees(arena, &work)
    _unlocked = unlock_arena(arena)
    return wait_all(&work)


cdef void wait_for_unfenceable_frees(Arena* arena) noexcept nogil:
    """Like `wait_for_frees`, for just the work that no event can follow."""
    cdef ScopeGuard _unlocked
    cdef SyncSet work
    _list_frees(arena, &work)
    _unlocked = unlock_arena(arena)
    wait_unfenceable(&work)


cdef CUresult trim(Arena* arena, uint64_t target, bint overshoot) noexcept nogil:
    """Return clean memory to the driver until `target` bytes are reserved."""
    cdef CUresult status = trim_pages(arena, target, overshoot)
    # Waiting for the device, as freeing a slab does, would ruin a capture.
    if status == CUDA_SUCCESS and not any_capture_running():
        status = trim_slabs(arena, target, overshoot)
    arena.demand_high = min(arena.demand_high, arena.reserved)
    return status


cdef CUresult trim_without_waiting(Arena* arena, uint64_t target) noexcept nogil:
    """Like `trim`, for pages alone."""
    cdef CUresult status = trim_pages(arena, target, overshoot=True)
    arena.demand_high = min(arena.demand_high, arena.reserved)
    return status


cdef CUresult trim_on_request(Arena* arena, uint64_t target, bint overshoot) noexcept nogil:
    """Trim on request. Work that is about to finish gets to, but a stuck stream hangs nobody."""
    cdef bint patient = not any_capture_running()
    if patient and collect(arena, NULL):
        wait_for_unfenceable_frees(arena)
    collect_within(arena, NULL, 0.25 * patient)
    return trim(arena, target, overshoot)


cdef CUresult lock_and_trim(Arena* arena, uint64_t target, bint overshoot) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    if target != 0 and arena.reserved <= target:
        return CUDA_SUCCESS
    return trim_on_request(arena, target, overshoot)


cdef inline bint _has_excess(Arena* arena) noexcept nogil:
    return not arena.segments.empty() and not (
        0 < arena.reserved <= kept_bytes(arena) and arena.discarded.empty())


cdef CUresult _shed_excess(Arena* arena, WaitPolicy policy) noexcept nogil:
    """Return what is idle above the release threshold or the limit."""
    if not _has_excess(arena):
        return CUDA_SUCCESS
    collect(arena, NULL)
    if (free_bytes(&arena.clean) == arena.clean.nbytes[<int>PAGES] or policy == NO_WAIT
            or (policy == IF_IDLE and device_activity() == BUSY)):
        return trim_without_waiting(arena, kept_bytes(arena))
    return trim(arena, kept_bytes(arena), overshoot=True)


cdef CUresult _trim_excess(Arena* arena, WaitPolicy policy) noexcept nogil:
    """The caller holds a reference."""
    cdef ScopeGuard lock = try_locked(arena.lock)
    if not lock.active():
        return CUDA_SUCCESS
    accept_contended_frees(arena)
    if arena.abandoned.load():
        arena.release_threshold = 0
    cdef CUresult status = _shed_excess(arena, policy)
    if policy >= SYNCHRONIZED and not arena.free_lists.empty():
        _forget_dead_streams(arena)
    # Any reference but the list's and the caller's may be a client's, which can still allocate.
    if (arena.abandoned.load() and arena.segments.empty() and arena.references.load() == 2
            and _unregister(arena)):
        arena_release(arena)
    return status


cdef void _forget_dead_streams(Arena* arena) noexcept nogil:
    # The default stream keeps its free list, so that where its blocks go does not depend on when
    # the program synchronises.
    cdef Timeline* keep = <Timeline*>NULL if arena.context == NULL else arena.context.legacy
    collect(arena, free_list_of(arena, keep))
    for entry in arena.stitches:
        poll_all(&entry.second.points)


cdef void list_arenas(vector[ArenaPointer]* found) noexcept nogil:
    """Append a new reference to every arena."""
    cdef ScopeGuard _lock = locked(_all.lock)
    for arena in _all.arenas:
        arena.references.fetch_add(1)
        found.push_back(arena)


cdef bint _needs_trimming(Arena* arena) noexcept nogil:
    cdef ScopeGuard lock = try_locked(arena.lock)
    return lock.active() and (
        arena.contended_frees.load() != NULL or arena.abandoned.load() or _has_excess(arena))


cdef bint any_arena_needs_trimming() noexcept nogil:
    """Whether `trim_arenas` has anything to do short of a synchronisation. It never waits."""
    cdef ScopeGuard _lock = locked(_all.lock)
    for arena in _all.arenas:
        if _needs_trimming(arena):
            return True
    return False


cdef CUresult trim_arenas(WaitPolicy policy) noexcept nogil:
    """Have every arena that is not in use right now shed its excess."""
    cdef vector[ArenaPointer] arenas
    cdef CUresult status, result = CUDA_SUCCESS
    list_arenas(&arenas)
    for arena in arenas:
        status = _trim_excess(arena, policy)
        if status != CUDA_SUCCESS:
            result = status
        arena_release(arena)
    return result


cdef bint _depends_on(Arena* arena, Context* context) noexcept nogil:
    for segment in arena.segments:
        if segment.context == context:
            return True
    return arena.context == context


cdef void _stop_if_dependent(Arena* arena, Context* dead) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    if _depends_on(arena, dead):
        arena.asleep = arena.lost_to_reset = True
        arena.release_threshold = 0
        if unmap_stitches(arena) == CUDA_SUCCESS:
            close_pages(arena, 0, UNLIMITED)


cdef void stop_arenas_after_reset(Context* dead) noexcept nogil:
    """Stop the arenas that had memory in a context that was reset, and release what survived it.

    Pages do. Their addresses are kept, so that a stale pointer never reaches somebody else's data.
    """
    cdef vector[ArenaPointer] arenas
    list_arenas(&arenas)
    for arena in arenas:
        _stop_if_dependent(arena, dead)
        arena_release(arena)


cdef void _empty_cache(Arena* arena) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    wait_for_frees(arena)
    collect(arena, NULL)
    trim(arena, 0, overshoot=True)


cdef void empty_arena_caches(Context* context, Arena* needy) noexcept nogil:
    """Have the device's other arenas give up their caches. No arena's lock may be held."""
    cdef vector[ArenaPointer] arenas
    list_arenas(&arenas)
    for arena in arenas:
        if arena != needy and arena.context == context:
            _empty_cache(arena)
        arena_release(arena)
