"""Getting memory back: from streams that have finished with it, and for the driver.

It also keeps the list of all arenas, so that one can ask the others, and so that an arena whose
pool is gone can outlive it until its last work is done. Nothing here needs the GIL.
"""

from posix.time cimport nanosleep, timespec

from libc.stdlib cimport free
from libcpp.mutex cimport mutex
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport (
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    CU_MEM_LOCATION_TYPE_DEVICE,
    CUDA_SUCCESS,
    CUmemAccessDesc,
)
from cudamem.memory.allocator.blocks cimport (
    PAGES,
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
from cudamem.memory.allocator.pages cimport sleep_pages, trim_pages
from cudamem.memory.allocator.slabs cimport trim_slabs
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport OURS, SyncPoint, Timeline
from cudamem.runtime.sync.release_queue cimport IF_IDLE, NO_WAIT
from cudamem.runtime.sync.timeline cimport (
    add_point,
    is_captured,
    known_finished,
    looks_idle,
    poll,
    poll_all,
    release,
    tickets_clear,
    wait_all,
    wait_unfenced,
)
from cudamem.runtime.units cimport seconds

ctypedef Arena* ArenaPointer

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
    _all.lock.lock()
    _all.arenas.insert(arena)
    _all.lock.unlock()
    return arena


cdef void arena_release(Arena* arena) noexcept nogil:
    if arena.references.fetch_sub(1) != 1:
        return
    for free_list in arena.free_lists:
        release(free_list.first)
        del free_list.second
    for chunk in arena.node_chunks:
        free(chunk)
    del arena


cdef void _unregister(Arena* arena) noexcept nogil:
    _all.lock.lock()
    cdef bint found = _all.arenas.erase(arena)
    _all.lock.unlock()
    if found:
        arena_release(arena)


cdef void arena_abandon(Arena* arena) noexcept nogil:
    """Give up an arena. It is destroyed once all its memory is free and has been returned."""
    arena.references.fetch_add(1)
    arena.abandoned.store(True)
    _tidy(arena, NO_WAIT)
    arena_release(arena)


cdef void put_away(Arena* arena, Block* block, SyncSet* points) noexcept nogil:
    """File a freed block under the work that still uses it. Empties `points`."""
    cdef Stitch* stitch = <Stitch*>block.stitch
    if block.pieces != NULL:
        tickets_clear(&stitch.points)
        for point in points[0]:
            add_point(&stitch.points, point)
    if points.empty():
        insert_free_pieces(arena, &arena.clean, block, 0)
    elif points.size() == 1:
        insert_free_pieces(arena, free_list_of(arena, points.back().timeline), block,
                           points.back().epoch)
        tickets_clear(points)
    else:
        block.points = new SyncSet()
        block.points.swap(points[0])
        arena.pending.push_back(block)


cdef void accept_returned(Arena* arena) noexcept nogil:
    cdef Block* block = arena.returned.exchange(NULL)
    cdef Block* following
    cdef SyncSet* points
    while block != NULL:
        following, points = block.next, block.points
        count_free(arena, block)
        put_away(arena, block, points)
        del points
        block = following


cdef void arena_lock(Arena* arena) noexcept nogil:
    """Take the lock, which may mean waiting: not for callers that hold the GIL."""
    arena.lock.lock()
    accept_returned(arena)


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
            tickets_clear(block.points)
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
    cdef vector[ArenaPointer] others
    if timeline.immortal or timeline.kind.load() == OURS:
        return False
    if timeline.references.load() == 1:
        return True
    _all.lock.lock()
    for other in _all.arenas:
        if other != arena and other.lock.try_lock():
            if other.free_lists.count(timeline):
                others.push_back(other)
            else:
                other.lock.unlock()
    cdef bint gone = <size_t>timeline.references.load() == others.size() + 1
    for other in others:
        other.lock.unlock()
    _all.lock.unlock()
    return gone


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
            release(free_list.timeline)
            del free_list
    return busy


cdef uint64_t collect_within(Arena* arena, FreeList* skip, double timeout) noexcept nogil:
    """Like `collect`, giving running work `timeout` seconds. The lock is dropped in pauses."""
    cdef timespec pause = timespec(0, 200_000)
    cdef uint64_t busy = collect(arena, skip)
    cdef double start = seconds(), waited = 0
    while busy and waited < timeout:
        waited = seconds() - start
        if 1e-3 < waited < timeout and timeout > 1e-2:
            arena.lock.unlock()
            nanosleep(&pause, NULL)
            arena_lock(arena)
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
    cdef SyncSet points
    _list_frees(arena, &points)
    arena.lock.unlock()
    cdef CUresult status = wait_all(&points)
    tickets_clear(&points)
    arena_lock(arena)
    return status


cdef void wait_for_unfenced_frees(Arena* arena) noexcept nogil:
    """Like `wait_for_frees`, for just the work that no event can follow."""
    cdef SyncSet points
    _list_frees(arena, &points)
    arena.lock.unlock()
    wait_unfenced(&points)
    tickets_clear(&points)
    arena_lock(arena)


cdef CUresult trim(Arena* arena, uint64_t target, bint overshoot, bint slabs_too) noexcept nogil:
    """Return clean memory to the driver until `target` bytes are reserved."""
    cdef CUresult status = trim_pages(arena, target, overshoot)
    # Waiting for the device, as freeing a slab does, would ruin a capture.
    if status == CUDA_SUCCESS and slabs_too and not any_capture_running():
        status = trim_slabs(arena, target, overshoot)
    arena.demand_high = min(arena.demand_high, arena.reserved)
    return status


cdef CUresult trim_on_request(Arena* arena, uint64_t target, bint overshoot) noexcept nogil:
    """Trim on request. Work that is about to finish gets to, but a stuck stream hangs nobody."""
    cdef bint patient = not any_capture_running()
    if patient and collect(arena, NULL):
        wait_for_unfenced_frees(arena)
    collect_within(arena, NULL, 0.25 * patient)
    return trim(arena, target, overshoot, True)


cdef inline bint _has_excess(Arena* arena) noexcept nogil:
    return not arena.segments.empty() and not (
        0 < arena.reserved <= kept_bytes(arena) and arena.discarded.empty())


cdef CUresult _shed_excess(Arena* arena, WaitPolicy policy) noexcept nogil:
    """Return what is idle above the release threshold or the limit."""
    if not _has_excess(arena):
        return CUDA_SUCCESS
    collect(arena, NULL)
    cdef bint slabs_too = (free_bytes(&arena.clean) != arena.clean.nbytes[<int>PAGES]
                           and policy != NO_WAIT)
    return trim(arena, kept_bytes(arena), True, slabs_too and (policy != IF_IDLE or looks_idle()))


cdef CUresult _tidy(Arena* arena, WaitPolicy policy) noexcept nogil:
    if not arena.lock.try_lock():
        return CUDA_SUCCESS
    accept_returned(arena)
    if arena.abandoned.load():
        arena.release_threshold = 0
    cdef CUresult status = _shed_excess(arena, policy)
    if policy > IF_IDLE and not arena.free_lists.empty():
        _forget_dead_streams(arena)
    cdef bint finished = arena.abandoned.load() and arena.segments.empty()
    arena.lock.unlock()
    if finished:
        _unregister(arena)
    return status


cdef void _forget_dead_streams(Arena* arena) noexcept nogil:
    # The default stream keeps its free list, so that where its blocks go does not depend on when
    # the program synchronises.
    cdef Timeline* keep = <Timeline*>NULL if arena.context == NULL else arena.context.legacy
    collect(arena, free_list_of(arena, keep))
    for entry in arena.stitches:
        poll_all(&entry.second.points)


cdef void _snapshot(vector[ArenaPointer]* arenas) noexcept nogil:
    _all.lock.lock()
    for arena in _all.arenas:
        arena.references.fetch_add(1)
        arenas.push_back(arena)
    _all.lock.unlock()


cdef bint any_arena_needs_trimming() noexcept nogil:
    """Whether a light `trim_arenas` has anything to do. It never waits."""
    cdef bint untidy = False
    _all.lock.lock()
    for arena in _all.arenas:
        if not untidy and arena.lock.try_lock():
            untidy = (arena.returned.load() != NULL or arena.abandoned.load()
                      or _has_excess(arena))
            arena.lock.unlock()
    _all.lock.unlock()
    return untidy


cdef CUresult trim_arenas(WaitPolicy policy) noexcept nogil:
    """Have every arena that is not in use right now shed its excess."""
    cdef vector[ArenaPointer] arenas
    cdef CUresult status, result = CUDA_SUCCESS
    _snapshot(&arenas)
    for arena in arenas:
        status = _tidy(arena, policy)
        if status != CUDA_SUCCESS:
            result = status
        arena_release(arena)
    return result


cdef bint _depends_on(Arena* arena, Context* context) noexcept nogil:
    for segment in arena.segments:
        if segment.context == context:
            return True
    return arena.context == context


cdef void stop_arenas_after_reset(Context* dead) noexcept nogil:
    """Stop the arenas that had memory in a context that was reset, and release what survived it.

    Pages do. Their addresses are kept, so that a stale pointer never reaches somebody else's data.
    """
    cdef vector[ArenaPointer] arenas
    _snapshot(&arenas)
    for arena in arenas:
        arena_lock(arena)
        if _depends_on(arena, dead):
            arena.asleep = arena.lost_to_reset = True
            arena.release_threshold = 0
            sleep_pages(arena)
        arena.lock.unlock()
        arena_release(arena)


cdef void release_other_caches(Context* context, Arena* needy) noexcept nogil:
    """Have the device's other arenas give up their caches. No arena's lock may be held."""
    cdef vector[ArenaPointer] arenas
    _snapshot(&arenas)
    for arena in arenas:
        if arena != needy and arena.context == context:
            arena_lock(arena)
            wait_for_frees(arena)
            collect(arena, NULL)
            trim(arena, 0, True, True)
            arena.lock.unlock()
        arena_release(arena)
    if relieve_driver_pools != NULL:
        relieve_driver_pools(context, needy)
