"""Allocating from one of the driver's pools, and giving back to it. None of it needs the GIL.

The driver orders a free on one stream only, whose handle must be alive. So a block is freed at once
only if it was used on a single stream of ours. Any other is pending with its sync points, until
they finish or an allocation brings a stream that already follows them.
"""

from posix.time cimport nanosleep, timespec

from libcpp.mutex cimport mutex
from libcpp.unordered_set cimport unordered_set

from cudamem.driver.cuda cimport (
    CUDA_ERROR_INVALID_HANDLE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUstreamCaptureMode,
)
from cudamem.driver.loader cimport cu, warn
from cudamem.memory.allocator cimport trimming
from cudamem.memory.allocator.arena cimport count_allocation
from cudamem.memory.allocator.blocks cimport drop_node, new_node, reserve_nodes
from cudamem.memory.allocator.trimming cimport (
    arena_lock,
    arena_release,
    count_free,
    release_other_caches,
)
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport OURS, Context
from cudamem.runtime.sync.release_queue cimport IF_IDLE, WaitPolicy, add_chore
from cudamem.runtime.sync.timeline cimport (
    Visit,
    add_point,
    enter,
    enter_relaxed,
    fence,
    is_captured,
    leave,
    leave_relaxed,
    point_now,
    poll,
    poll_all,
    refuse_if_capturing,
    relax,
    release,
    stream_synchronize,
    stream_wait,
    tickets_clear,
    unrelax,
    wait_all,
    wait_unfenced,
)
from cudamem.runtime.threads cimport in_host_function
from cudamem.runtime.units cimport MIB, seconds

cdef enum:
    MUCH = 1024 * MIB  # pending bytes that are worth tying streams together for
    MAX_FREES = 16  # streams remembered, before we look for ones that have finished

ctypedef DriverPool* DriverPoolPointer

cdef cppclass DriverPoolList:
    mutex lock
    unordered_set[DriverPoolPointer] items

cdef DriverPoolList* _all = new DriverPoolList()


cdef DriverPool* driver_pool_new(
    Arena* arena, CUmemoryPool handle, CUstream idle_stream, bint owned, bint on_host
) noexcept nogil:
    cdef DriverPool* pool = new DriverPool()
    arena.references.fetch_add(1)
    pool.arena, pool.handle, pool.owned, pool.on_host = arena, handle, owned, on_host
    pool.idle_stream = idle_stream
    pool.finished.store(False)
    pool.references.store(2)  # the caller's and the registry's
    _all.lock.lock()
    _all.items.insert(pool)
    _all.lock.unlock()
    return pool


cdef void driver_pool_release(DriverPool* pool) noexcept nogil:
    if pool.references.fetch_sub(1) == 1:
        tickets_clear(&pool.queued_frees)
        arena_release(pool.arena)
        del pool


cdef void _snapshot(vector[DriverPoolPointer]* found) noexcept nogil:
    _all.lock.lock()
    for pool in _all.items:
        pool.references.fetch_add(1)
        found.push_back(pool)
    _all.lock.unlock()


cdef void _acknowledge(Timeline* timeline) noexcept nogil:
    # The driver may hold on to a free until the host has waited for it; asking is not enough.
    # This waits for a fence that is known to have passed.
    cdef bint pushed
    timeline.lock.lock()
    cdef size_t count = timeline.fences.size()
    while count and timeline.fences[count - 1].epoch > timeline.completed.load():
        count -= 1
    if count:
        if enter(timeline.context, &pushed) == CUDA_SUCCESS:
            # One that was recorded as a synchronisation ended may stand behind later work.
            while count and cu.cuEventQuery(timeline.fences[count - 1].event) != CUDA_SUCCESS:
                count -= 1
            if count:
                cu.cuEventSynchronize(timeline.fences[count - 1].event)
        leave(pushed)
    timeline.lock.unlock()


cdef bint _settle_frees(DriverPool* pool) noexcept nogil:
    """Forget the queued frees that have finished, and say whether all have."""
    cdef size_t kept = 0
    if pool.queued_frees.empty():
        return True
    cdef CUstreamCaptureMode mode = relax()
    for point in pool.queued_frees:
        if poll(point):
            _acknowledge(point.timeline)
            release(point.timeline)
        else:
            pool.queued_frees[kept] = point
            kept += 1
    unrelax(mode)
    pool.queued_frees.resize(kept)
    return kept == 0


cdef CUresult _unlock(DriverPool* pool) noexcept nogil:
    """Drop the lock, first finishing with a retired pool that has nothing left."""
    cdef CUresult status = CUDA_SUCCESS
    cdef CUstreamCaptureMode mode
    # The driver offers to put off destroying a pool that is in use. Driver 580 is not to be
    # trusted with that: after doing so for a live block, it can crash on a later pool.
    cdef bint over = (pool.retired and pool.arena.allocations == pool.arena.held_outside == 0
                      and not in_host_function() and _settle_frees(pool))
    if over and pool.handle != NULL:
        mode = relax()
        status = cu.cuMemPoolDestroy(pool.handle)
        unrelax(mode)
        pool.handle = NULL
    pool.arena.lock.unlock()
    if over:
        _all.lock.lock()
        over = _all.items.erase(pool)
        _all.lock.unlock()
    if over:
        pool.finished.store(True)
        driver_pool_release(pool)
    return status


cdef CUresult driver_pool_retire(DriverPool* pool) noexcept nogil:
    """Let go of a borrowed handle now, and destroy an owned one once its last free is over."""
    cdef uint64_t nothing = 0
    cdef CUstreamCaptureMode mode = relax()
    arena_lock(pool.arena)
    pool.retired = True
    if not pool.owned:
        pool.handle = NULL
    elif pool.handle != NULL and not in_host_function():  # else the cache stays until the end
        cu.cuMemPoolSetAttribute(pool.handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &nothing)
    unrelax(mode)
    return _unlock(pool)


cdef void _note_free(DriverPool* pool, Timeline* timeline) noexcept nogil:
    if pool.queued_frees.size() >= MAX_FREES:
        _settle_frees(pool)
    add_point(&pool.queued_frees, point_now(timeline))


cdef void _forget_pending(DriverPool* pool, Block* block) noexcept nogil:
    tickets_clear(block.points)
    del block.points
    pool.arena.held_outside -= block.size
    drop_node(pool.arena, block)


cdef bint _free_in_order(Timeline* timeline, uint64_t address) noexcept nogil:
    cdef bint pushed = False
    cdef CUstreamCaptureMode mode = relax()
    timeline.lock.lock()  # keeps the stream from being destroyed
    cdef bint queued = (
        timeline.kind.load() == OURS and enter(timeline.context, &pushed) == CUDA_SUCCESS
        and refuse_if_capturing(timeline.handle.load()) == CUDA_SUCCESS
        and cu.cuMemFreeAsync(address, timeline.handle.load()) == CUDA_SUCCESS)
    leave(pushed)
    timeline.lock.unlock()
    unrelax(mode)
    return queued


cdef CUresult driver_pool_free(DriverPool* pool, Block* block, SyncSet* points) noexcept nogil:
    """Free a block that is in use until `points` finish. Empties them, and waits for none."""
    cdef bint queued = (points.size() == 1
                        and _free_in_order(points.back().timeline, block.address))
    if not queued:
        poll_all(points)  # fences them now, or they would come to cover later work
    arena_lock(pool.arena)
    count_free(pool.arena, block)
    if queued:
        _note_free(pool, points.back().timeline)
        tickets_clear(points)
        drop_node(pool.arena, block)
    else:
        block.points = new SyncSet()
        block.points.swap(points[0])
        pool.pending_frees.push_back(block)
        pool.arena.held_outside += block.size
    return _unlock(pool)


cdef CUresult _free_now(DriverPool* pool, uint64_t address) noexcept nogil:
    cdef bint pushed
    cdef CUresult status = enter(pool.arena.context, &pushed)
    if pool.arena.context.dead:  # cuMemFree needs no stream, but leaves the pool's counts wrong
        status = cu.cuMemFree(address)
    elif status == CUDA_SUCCESS:
        status = cu.cuMemFreeAsync(address, pool.idle_stream)
        if status == CUDA_SUCCESS:  # the block is the driver's whatever comes of this
            cu.cuStreamSynchronize(pool.idle_stream)
    leave(pushed)
    return status


cdef CUresult _free_finished(DriverPool* pool) noexcept nogil:
    """Free the pending blocks whose work is over."""
    cdef CUresult status = CUDA_SUCCESS
    cdef size_t kept = 0
    cdef bint allowed = not any_capture_running()
    for block in pool.pending_frees:
        if poll_all(block.points) and allowed and status == CUDA_SUCCESS:
            status = _free_now(pool, block.address)
            if status == CUDA_SUCCESS:
                _forget_pending(pool, block)
                continue
        pool.pending_frees[kept] = block
        kept += 1
    pool.pending_frees.resize(kept)
    return status


cdef bint _can_follow(QueueingStream* queue, Block* block, bint by_waiting) noexcept nogil:
    for point in block.points[0]:
        if point.timeline != queue.timeline and (
                not by_waiting or is_captured(point.timeline)):
            return False
    return True


cdef bint _free_behind(QueueingStream* queue, Block* block) noexcept nogil:
    for point in block.points[0]:
        if stream_wait(queue.timeline, queue.handle, point) != CUDA_SUCCESS:
            return False
    return cu.cuMemFreeAsync(block.address, queue.handle) == CUDA_SUCCESS


cdef void _hand_back(DriverPool* pool, QueueingStream* queue, uint64_t wanted) noexcept nogil:
    """Give the driver what pending blocks it can have, and wait for `wanted` bytes more of them.

    The lock is held, and dropped around the calls that queue work.
    """
    cdef vector[BlockPointer] chosen
    cdef size_t kept = 0
    _free_finished(pool)  # a block that this fails on is tried again just below
    for block in pool.pending_frees:  # oldest first
        if _can_follow(queue, block, wanted and queue.may_wait):
            chosen.push_back(block)
            wanted -= min(wanted, block.size)
        else:
            pool.pending_frees[kept] = block
            kept += 1
    pool.pending_frees.resize(kept)
    for block in chosen:
        pool.arena.lock.unlock()
        queued = _free_behind(queue, block)
        arena_lock(pool.arena)
        if queued:
            _note_free(pool, queue.timeline)
            _forget_pending(pool, block)
        else:
            pool.pending_frees.push_back(block)
    pool.survivors = pool.pending_frees.size()


cdef CUresult _try_to_allocate(
    DriverPool* pool, Request* request, QueueingStream* queue, bint pressed, Block** found
) noexcept nogil:
    cdef Arena* arena = pool.arena
    cdef CUdeviceptr address = 0
    cdef CUresult status = CUDA_ERROR_OUT_OF_MEMORY
    arena_lock(arena)
    if pressed or arena.held_outside > MUCH:
        _hand_back(pool, queue, <uint64_t>-1 if pressed else request.nbytes)
    elif pool.pending_frees.size() > 2 * pool.survivors:
        _hand_back(pool, queue, 0)
    arena.at_limit = arena.used + arena.held_outside + request.nbytes > arena.max_size
    if pool.retired or arena.at_limit or not reserve_nodes(arena, 1):
        arena.lock.unlock()
        return CUDA_ERROR_INVALID_HANDLE if pool.retired else status
    cdef CUmemoryPool handle = pool.handle
    cdef Block* block = new_node(arena)
    arena.held_outside += request.nbytes  # now, so that threads cannot pass the limit together
    arena.lock.unlock()

    status = cu.cuMemAllocFromPoolAsync(&address, request.nbytes, handle, queue.handle)

    arena_lock(arena)
    arena.held_outside -= request.nbytes
    if (arena.observed or status != CUDA_SUCCESS) and pool.handle != NULL:
        cu.cuMemPoolGetAttribute(handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &arena.reserved)
    if status == CUDA_SUCCESS:
        block.address, block.size = address, request.nbytes
        count_allocation(arena, block, request)
        found[0] = block
    else:
        arena.at_limit = arena.reserved + request.nbytes > arena.max_size
        drop_node(arena, block)
    arena.lock.unlock()
    return status


cdef CUresult _allocate_on(
    DriverPool* pool, Request* request, QueueingStream* queue, Block** found
) noexcept nogil:
    """Allocate on a stream whose context is current, waiting only when all else fails."""
    cdef Arena* arena = pool.arena
    if not pool.on_host and request.nbytes > arena.context.total_memory:
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef CUresult status = _try_to_allocate(pool, request, queue, False, found)
    if status == CUDA_ERROR_OUT_OF_MEMORY and arena.used + request.nbytes <= arena.max_size:
        status = _try_to_allocate(pool, request, queue, True, found)
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            _give_up_cache(pool)
            status = _try_to_allocate(pool, request, queue, True, found)
    if status == CUDA_ERROR_OUT_OF_MEMORY and not (arena.at_limit or pool.on_host):
        release_other_caches(arena.context, arena)
        status = _try_to_allocate(pool, request, queue, True, found)
    if status == CUDA_SUCCESS:
        # Other streams must follow the allocation, but not the work that comes after it.
        found[0].epoch = point_now(queue.timeline).epoch
        fence(queue.timeline, True)
    return status


cdef CUresult driver_pool_allocate(
    DriverPool* pool, Request* request, QueueingStream* queue, QueueingStream* spare, Block** found
) noexcept nogil:
    """Allocate for `queue`. During a capture, that is done on `spare` and waited for.

    A captured allocation would be the graph's, and would exist only from a replay to a free.
    """
    cdef SyncSet points
    cdef bint pushed
    cdef CUstreamCaptureMode mode = relax()
    cdef CUresult status = enter(queue.timeline.context, &pushed)
    if status == CUDA_SUCCESS and refuse_if_capturing(queue.handle) != CUDA_SUCCESS:
        leave(pushed)
        queue = spare
        status = enter(spare.timeline.context, &pushed)
    if status == CUDA_SUCCESS:
        status = _allocate_on(pool, request, queue, found)
    if status == CUDA_SUCCESS and queue == spare:
        found[0].epoch = 0
        status = stream_synchronize(spare.timeline, spare.handle)
        if status != CUDA_SUCCESS:
            add_point(&points, point_now(spare.timeline))
            driver_pool_free(pool, found[0], &points)
    leave(pushed)
    unrelax(mode)
    return status


cdef void _outstanding(DriverPool* pool, SyncSet* points) noexcept nogil:
    """Add sync points for the running work that dropped blocks wait for."""
    arena_lock(pool.arena)
    for point in pool.queued_frees:
        add_point(points, point)
    for block in pool.pending_frees:
        for point in block.points[0]:
            if not is_captured(point.timeline):
                add_point(points, point)
    pool.arena.lock.unlock()


cdef CUresult _trim_now(DriverPool* pool, uint64_t target) noexcept nogil:
    cdef Visit visit
    cdef Context* context = pool.arena.context
    # Its blocks survive a reset, and can be freed once the device is in use again.
    while context.successor != NULL and context.successor.handle != NULL:
        context = context.successor
    cdef CUresult status = enter_relaxed(context, &visit)
    arena_lock(pool.arena)
    for point in pool.queued_frees:
        _acknowledge(point.timeline)
    if status == CUDA_SUCCESS:
        status = _free_finished(pool)
    if status == CUDA_SUCCESS and pool.handle != NULL:
        status = cu.cuMemPoolTrimTo(pool.handle, target)
    cdef CUresult ended = _unlock(pool)
    leave_relaxed(visit)
    return ended if status == CUDA_SUCCESS else status


cdef CUresult driver_pool_trim(DriverPool* pool, uint64_t target) noexcept nogil:
    """Trim on request. Work that is about to finish gets to, but a stuck stream hangs nobody."""
    cdef SyncSet points
    cdef timespec pause = timespec(0, 200_000)
    cdef bint patient = not any_capture_running()
    cdef double deadline = seconds() + 0.25 * patient
    _outstanding(pool, &points)
    if patient:
        wait_unfenced(&points)
    while not poll_all(&points) and seconds() < deadline:
        nanosleep(&pause, NULL)
    tickets_clear(&points)
    return _trim_now(pool, target)


cdef void _give_up_cache(DriverPool* pool) noexcept nogil:
    cdef SyncSet points
    _outstanding(pool, &points)
    wait_all(&points)
    tickets_clear(&points)
    _trim_now(pool, 0)


cdef void _relieve(Context* context, Arena* needy) noexcept nogil:
    cdef vector[DriverPoolPointer] pools
    _snapshot(&pools)
    for pool in pools:
        if pool.arena != needy and pool.arena.context == context and not pool.on_host:
            _give_up_cache(pool)
        driver_pool_release(pool)


cdef CUresult _tidy(DriverPool* pool, WaitPolicy policy) noexcept nogil:
    cdef uint64_t keep = <uint64_t>-1, reserved = 0
    cdef CUstreamCaptureMode mode = relax()
    arena_lock(pool.arena)
    if policy > IF_IDLE:
        _settle_frees(pool)
    cdef bint pending_frees = not pool.pending_frees.empty()
    # The driver applies its threshold as it synchronises, which is too early for pending blocks.
    if pending_frees and pool.handle != NULL:
        cu.cuMemPoolGetAttribute(pool.handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep)
    if pool.arena.max_size < keep and pool.handle != NULL:
        keep = pool.arena.max_size
        cu.cuMemPoolGetAttribute(pool.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved)
    cdef bint due = pending_frees or pool.retired or reserved >= STEP + min(keep, reserved)
    pool.survivors = 0
    pool.arena.lock.unlock()
    unrelax(mode)
    return _trim_now(pool, keep) if due else CUDA_SUCCESS


cdef void _tidy_all(WaitPolicy policy) noexcept:
    cdef vector[DriverPoolPointer] pools
    cdef CUresult status
    _snapshot(&pools)
    for pool in pools:
        with nogil:
            status = _tidy(pool, policy)
            driver_pool_release(pool)
        warn(status, "returning memory to the driver")


trimming.relieve_driver_pools = _relieve
add_chore(_tidy_all)
