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
from cudamem.memory.audit cimport seconds
from cudamem.memory.blocks cimport (
    PAGES,
    UNLIMITED,
    BlockPointer,
    LanePointer,
    Stitch,
    give,
    give_whole,
    lane_bytes,
    lane_of,
    list_all_blocks,
    unlist,
)
from cudamem.memory.pages cimport sleep_pages, trim_pages
from cudamem.memory.slabs cimport trim_slabs
from cudamem.runtime.deferred cimport NEVER, POLL
from cudamem.runtime.timeline cimport (
    OURS,
    Ticket,
    Timeline,
    is_captured,
    known_finished,
    looks_idle,
    poll,
    release,
    tickets_add,
    tickets_clear,
    tickets_poll,
    tickets_wait,
    tickets_wait_unfenced,
)
from cudamem.runtime.witness cimport any_capture_running

ctypedef Arena* ArenaPointer

cdef cppclass Registry:
    mutex lock
    unordered_set[ArenaPointer] arenas

cdef Registry* _registry = new Registry()


cdef Arena* arena_new(Context* context) noexcept nogil:
    """An empty arena for a device's primary context, or for pinned memory if that is NULL."""
    cdef Arena* arena = new Arena()
    cdef CUmemAccessDesc own
    arena.context = context
    arena.recent_lane = &arena.clean
    arena.max_size = arena.release_threshold = UNLIMITED
    arena.trace_fd = -1
    arena.references.store(1)
    if context != NULL:
        own.location.type = CU_MEM_LOCATION_TYPE_DEVICE
        own.location.id = context.ordinal
        own.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        arena.access.push_back(own)
    _registry.lock.lock()
    _registry.arenas.insert(arena)
    _registry.lock.unlock()
    return arena


cdef void arena_release(Arena* arena) noexcept nogil:
    if arena.references.fetch_sub(1) != 1:
        return
    for lane in arena.lanes:
        release(lane.first)
        del lane.second
    for chunk in arena.node_chunks:
        free(chunk)
    del arena


cdef void _unregister(Arena* arena) noexcept nogil:
    _registry.lock.lock()
    cdef bint found = _registry.arenas.erase(arena)
    _registry.lock.unlock()
    if found:
        arena_release(arena)


cdef void arena_abandon(Arena* arena) noexcept nogil:
    """Give up an arena. It is destroyed once all its memory is free and has been returned."""
    arena.references.fetch_add(1)
    arena.abandoned.store(True)
    _tidy(arena, NEVER)
    arena_release(arena)


cdef void put_away(Arena* arena, Block* block, Tickets* tickets) noexcept nogil:
    """File a freed block under the work that still uses it. Empties `tickets`."""
    cdef Stitch* stitch = <Stitch*>block.stitch
    if block.pieces != NULL:
        tickets_clear(&stitch.tickets)
        for ticket in tickets[0]:
            tickets_add(&stitch.tickets, ticket)
    if tickets.empty():
        give_whole(arena, &arena.clean, block, 0)
    elif tickets.size() == 1:
        give_whole(arena, lane_of(arena, tickets.back().timeline), block, tickets.back().epoch)
        tickets_clear(tickets)
    else:
        block.tickets = new Tickets()
        block.tickets.swap(tickets[0])
        arena.pending.push_back(block)


cdef void accept_returned(Arena* arena) noexcept nogil:
    cdef Block* block = arena.returned.exchange(NULL)
    cdef Block* following
    cdef Tickets* tickets
    while block != NULL:
        following, tickets = block.next, block.tickets
        count_free(arena, block)
        put_away(arena, block, tickets)
        del tickets
        block = following


cdef void arena_lock(Arena* arena) noexcept nogil:
    """Take the lock, which may mean waiting: not for callers that hold the GIL."""
    arena.lock.lock()
    accept_returned(arena)


cdef inline bint _finished(Ticket ticket, vector[Ticket]* busy) noexcept nogil:
    # `busy` spares the driver a question whose answer follows from an earlier no.
    for earlier in busy[0]:
        if earlier.timeline == ticket.timeline and earlier.epoch <= ticket.epoch:
            return known_finished(ticket)
    if poll(ticket):
        return True
    busy.push_back(ticket)
    return False


cdef uint64_t _collect_lane(Arena* arena, Lane* lane) noexcept nogil:
    cdef vector[BlockPointer] blocks
    cdef vector[Ticket] busy
    list_all_blocks(lane, &blocks)
    for block in blocks:
        if _finished(Ticket(lane.timeline, block.epoch), &busy):
            unlist(block)
            give(arena, &arena.clean, block, 0)
    return 0 if is_captured(lane.timeline) else lane_bytes(lane)


cdef uint64_t _collect_pending(Arena* arena) noexcept nogil:
    cdef vector[Ticket] busy
    cdef uint64_t waiting = 0
    cdef size_t kept = 0
    cdef bint finished, captured
    for block in arena.pending:
        finished, captured = True, False
        for ticket in block.tickets[0]:
            if not _finished(ticket, &busy):
                finished = False
                captured = captured or is_captured(ticket.timeline)
        if finished:
            tickets_clear(block.tickets)
            del block.tickets
            give_whole(arena, &arena.clean, block, 0)
        else:
            arena.pending[kept] = block
            kept += 1
            waiting += 0 if captured else block.size
    arena.pending.resize(kept)
    return waiting


cdef bint _only_lanes_know(Arena* arena, Timeline* timeline) noexcept nogil:
    """Whether a stream is gone for good. Its lanes in several arenas must not keep each other."""
    cdef vector[ArenaPointer] others
    if timeline.immortal or timeline.reach.load() == OURS:
        return False
    if timeline.references.load() == 1:
        return True
    _registry.lock.lock()
    for other in _registry.arenas:
        if other != arena and other.lock.try_lock():
            if other.lanes.count(timeline):
                others.push_back(other)
            else:
                other.lock.unlock()
    cdef bint gone = <size_t>timeline.references.load() == others.size() + 1
    for other in others:
        other.lock.unlock()
    _registry.lock.unlock()
    return gone


cdef uint64_t collect(Arena* arena, Lane* skip) noexcept nogil:
    """Move finished blocks to the clean lane, and return the bytes that running work still uses."""
    cdef vector[LanePointer] lanes
    cdef uint64_t busy = _collect_pending(arena)
    for entry in arena.lanes:
        if entry.second != skip:
            lanes.push_back(entry.second)
    for lane in lanes:
        busy += _collect_lane(arena, lane)
        if lane_bytes(lane) == 0 and _only_lanes_know(arena, lane.timeline):
            arena.recent_lane = &arena.clean
            arena.lanes.erase(lane.timeline)
            release(lane.timeline)
            del lane
    return busy


cdef uint64_t collect_within(Arena* arena, Lane* skip, double patience) noexcept nogil:
    """Like `collect`, giving running work `patience` seconds. The lock is dropped in pauses."""
    cdef timespec pause = timespec(0, 200_000)
    cdef uint64_t busy = collect(arena, skip)
    cdef double start = seconds(), waited = 0
    while busy and waited < patience:
        waited = seconds() - start
        if 1e-3 < waited < patience and patience > 1e-2:
            arena.lock.unlock()
            nanosleep(&pause, NULL)
            arena_lock(arena)
        busy = collect(arena, skip)
    return busy


cdef void _list_frees(Arena* arena, Tickets* tickets) noexcept nogil:
    cdef vector[BlockPointer] blocks
    for block in arena.pending:
        for ticket in block.tickets[0]:
            tickets_add(tickets, ticket)
    for entry in arena.lanes:
        blocks.clear()
        list_all_blocks(entry.second, &blocks)
        for block in blocks:
            tickets_add(tickets, Ticket(entry.first, block.epoch))


cdef CUresult wait_for_frees(Arena* arena) noexcept nogil:
    """Wait for the work on every freed block, with the lock dropped meanwhile."""
    cdef Tickets tickets
    _list_frees(arena, &tickets)
    arena.lock.unlock()
    cdef CUresult status = tickets_wait(&tickets)
    tickets_clear(&tickets)
    arena_lock(arena)
    return status


cdef void wait_for_unfenced_frees(Arena* arena) noexcept nogil:
    """Like `wait_for_frees`, for just the work that no event can follow."""
    cdef Tickets tickets
    _list_frees(arena, &tickets)
    arena.lock.unlock()
    tickets_wait_unfenced(&tickets)
    tickets_clear(&tickets)
    arena_lock(arena)


cdef CUresult trim(Arena* arena, uint64_t target, bint overshoot, bint slabs_too) noexcept nogil:
    """Return clean memory to the driver until `target` bytes are reserved."""
    cdef CUresult status = trim_pages(arena, target, overshoot)
    # Waiting for the device, as freeing a slab does, would ruin a capture.
    if status == CUDA_SUCCESS and slabs_too and not any_capture_running():
        status = trim_slabs(arena, target, overshoot)
    arena.demand_high = min(arena.demand_high, arena.reserved)
    return status


cdef CUresult trim_patiently(Arena* arena, uint64_t target, bint overshoot) noexcept nogil:
    """Trim on request. Work that is about to finish gets to, but a stuck stream hangs nobody."""
    cdef bint patient = not any_capture_running()
    if patient and collect(arena, NULL):
        wait_for_unfenced_frees(arena)
    collect_within(arena, NULL, 0.25 * patient)
    return trim(arena, target, overshoot, True)


cdef inline bint _has_excess(Arena* arena) noexcept nogil:
    return not arena.spans.empty() and not (
        0 < arena.reserved <= kept_bytes(arena) and arena.discarded.empty())


cdef CUresult _shed_excess(Arena* arena, Patience patience) noexcept nogil:
    """Return what is idle above the release threshold or the limit."""
    if not _has_excess(arena):
        return CUDA_SUCCESS
    collect(arena, NULL)
    cdef bint slabs_too = (lane_bytes(&arena.clean) != arena.clean.nbytes[<int>PAGES]
                           and patience != NEVER)
    return trim(arena, kept_bytes(arena), True, slabs_too and (patience != POLL or looks_idle()))


cdef CUresult _tidy(Arena* arena, Patience patience) noexcept nogil:
    if not arena.lock.try_lock():
        return CUDA_SUCCESS
    accept_returned(arena)
    if arena.abandoned.load():
        arena.release_threshold = 0
    cdef CUresult status = _shed_excess(arena, patience)
    if patience > POLL and not arena.lanes.empty():
        _forget_dead_streams(arena)
    cdef bint finished = arena.abandoned.load() and arena.spans.empty()
    arena.lock.unlock()
    if finished:
        _unregister(arena)
    return status


cdef void _forget_dead_streams(Arena* arena) noexcept nogil:
    # The default stream keeps its lane, so that where its blocks go does not depend on when
    # the program synchronises.
    cdef Timeline* keep = <Timeline*>NULL if arena.context == NULL else arena.context.legacy
    collect(arena, lane_of(arena, keep))
    for entry in arena.stitches:
        tickets_poll(&entry.second.tickets)


cdef void _snapshot(vector[ArenaPointer]* arenas) noexcept nogil:
    _registry.lock.lock()
    for arena in _registry.arenas:
        arena.references.fetch_add(1)
        arenas.push_back(arena)
    _registry.lock.unlock()


cdef bint any_arena_untidy() noexcept nogil:
    """Whether a light `tidy_arenas` has anything to do. It never waits."""
    cdef bint untidy = False
    _registry.lock.lock()
    for arena in _registry.arenas:
        if not untidy and arena.lock.try_lock():
            untidy = (arena.returned.load() != NULL or arena.abandoned.load()
                      or _has_excess(arena))
            arena.lock.unlock()
    _registry.lock.unlock()
    return untidy


cdef CUresult tidy_arenas(Patience patience) noexcept nogil:
    """Have every arena that is not in use right now shed its excess."""
    cdef vector[ArenaPointer] arenas
    cdef CUresult status, result = CUDA_SUCCESS
    _snapshot(&arenas)
    for arena in arenas:
        status = _tidy(arena, patience)
        if status != CUDA_SUCCESS:
            result = status
        arena_release(arena)
    return result


cdef bint _depends_on(Arena* arena, Context* context) noexcept nogil:
    for span in arena.spans:
        if span.context == context:
            return True
    return arena.context == context


cdef void bury_arenas(Context* dead) noexcept nogil:
    """Stop the arenas that had memory in a context that was reset, and release what survived it.

    Pages do. Their addresses are kept, so that a stale pointer never reaches somebody else's data.
    """
    cdef vector[ArenaPointer] arenas
    _snapshot(&arenas)
    for arena in arenas:
        arena_lock(arena)
        if _depends_on(arena, dead):
            arena.asleep = arena.buried = True
            arena.release_threshold = 0
            sleep_pages(arena)
        arena.lock.unlock()
        arena_release(arena)


cdef void relieve(Context* context, Arena* needy) noexcept nogil:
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
