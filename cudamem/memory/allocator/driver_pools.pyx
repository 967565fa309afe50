"""Allocating from one of the driver's pools, and giving back to it. None of it needs the GIL.

The driver orders a free on one stream only, whose handle must be alive. So a block is freed at once
only if it was used on a single stream of ours. Any other stays pending with its sync points, until
they finish or an allocation brings a stream that already follows them.
"""

from posix.time cimport nanosleep, timespec

from libcpp.mutex cimport mutex
from libcpp.unordered_set cimport unordered_set

from cudamem.driver.capturing cimport NOT_CAPTURING, capture_state
from cudamem.driver.cuda cimport (
    CUDA_ERROR_INVALID_HANDLE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUdeviceptr,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked, relax_capture_mode
from cudamem.driver.loader cimport cu
from cudamem.memory.allocator.arena cimport arena_shortage, count_allocation
from cudamem.memory.allocator.blocks cimport UNLIMITED, drop_node, new_node, reserve_nodes
from cudamem.memory.allocator.trimming cimport arena_release, count_free, lock_arena, unlock_arena
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport OURS, enter_context, enter_relaxed
from cudamem.runtime.sync.release_queue cimport SYNCHRONIZED
from cudamem.runtime.sync.timeline cimport (
    add_point,
    context_synchronize,
    fence,
    is_captured,
    point_now,
    poll,
    poll_all,
    stream_synchronize,
    stream_wait,
    wait_all,
    wait_unfenceable,
)
from cudamem.runtime.threads cimport in_host_function
from cudamem.runtime.units cimport MIB, seconds

cdef enum:
    MUCH = 1024 * MIB  # pending bytes that are worth tying streams together for
    FEW_PENDING = 16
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
    pool.references.store(2)  # the caller's and the pool list's
    cdef ScopeGuard _lock = locked(_all.lock)
    _all.items.insert(pool)
    return pool


cdef void driver_pool_release(DriverPool* pool) noexcept nogil:
    if pool.references.fetch_sub(1) == 1:
        arena_release(pool.arena)
        del pool


cdef void _list_pools(vector[DriverPoolPointer]* found) noexcept nogil:
    cdef ScopeGuard _lock = locked(_all.lock)
    for pool in _all.items:
        pool.references.fetch_add(1)
        found.push_back(pool)


cdef void _acknowledge(Timeline* timeline) noexcept nogil:
    # The driver may hold on to a free until the host has waited for it; asking is not enough.
    # This waits for a fence that is known to have passed.
    cdef ScopeGuard _lock = locked(timeline.lock)
    cdef size_t count = timeline.fences.size()
    while count and timeline.fences[count - 1].epoch > timeline.completed.load():
        count -= 1
    if count == 0:
        return
    cdef ContextGuard entered = enter_relaxed(timeline.context)
    if entered.status != CUDA_SUCCESS:
        return
    # One that was recorded as a synchronisation ended may stand behind later work.
    while count and cu.cuEventQuery(timeline.fences[count - 1].event) != CUDA_SUCCESS:
        count -= 1
    if count:
        cu.cuEventSynchronize(timeline.fences[count - 1].event)


cdef bint _settle_frees(DriverPool* pool) noexcept nogil:
    """Forget the queued frees that have finished, and say whether all have."""
    cdef size_t index = pool.queued_frees.size()
    while index:
        index -= 1
        if poll(pool.queued_frees[index]):
            _acknowledge(pool.queued_frees[index].timeline)
            pool.queued_frees.erase(index)
    return pool.queued_frees.empty()


cdef bint _unregister(DriverPool* pool) noexcept nogil:
    cdef ScopeGuard _lock = locked(_all.lock)
    return _all.items.erase(pool)


cdef CUresult _finish_if_unused(DriverPool* pool) noexcept nogil:
    """Destroy a retired pool that has nothing left. The caller holds the lock and a reference."""
    # The driver offers to put off destroying a pool that is in use. Driver 580 is not to be
    # trusted with that: after doing so for a live block, it can crash on a later pool.
    if not (pool.retired and pool.arena.allocations == pool.arena.held_outside == 0
            and not in_host_function() and _settle_frees(pool)):
        return CUDA_SUCCESS
    cdef ScopeGuard _relaxed = relax_capture_mode()
    cdef CUresult status = CUDA_SUCCESS if pool.handle == NULL else cu.cuMemPoolDestroy(pool.handle)
    pool.handle = NULL
    if _unregister(pool):
        pool.finished.store(True)
        driver_pool_release(pool)
    return status


cdef CUresult driver_pool_retire(DriverPool* pool) noexcept nogil:
    """Let go of a borrowed handle now, and destroy an owned one once its last free is over."""
    cdef uint64_t nothing = 0
    cdef ScopeGuard _relaxed = relax_capture_mode()
    cdef ScopeGuard _lock = lock_arena(pool.arena)
    pool.retired = True
    if not pool.owned:
        pool.handle = NULL
    elif pool.handle != NULL and not in_host_function():  # else the cache stays until the end
        cu.cuMemPoolSetAttribute(pool.handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &nothing)
    return _finish_if_unused(pool)


cdef void _note_free(DriverPool* pool, Timeline* timeline) noexcept nogil:
    if pool.queued_frees.size() >= MAX_FREES:
        _settle_frees(pool)
    add_point(&pool.queued_frees, point_now(timeline))


cdef void _forget_pending(DriverPool* pool, Block* block) noexcept nogil:
    del block.points
    pool.arena.held_outside -= block.size
    drop_node(pool.arena, block)


cdef bint _free_in_order(Timeline* timeline, uint64_t address) noexcept nogil:
    cdef ScopeGuard _lock = locked(timeline.lock)  # keeps the stream from being destroyed
    if timeline.kind.load() != OURS:
        return False
    cdef ContextGuard entered = enter_relaxed(timeline.context)
    return (entered.status or capture_state(timeline.handle.load())
            or cu.cuMemFreeAsync(address, timeline.handle.load())) == CUDA_SUCCESS


cdef CUresult driver_pool_free(DriverPool* pool, Block* block, SyncSet* points) noexcept nogil:
    """Free a block that is in use until `points` finish. Empties them, and waits for none."""
    cdef bint queued = (points.size() == 1
                        and _free_in_order(points.back().timeline, block.address))
    if not queued:
        poll_all(points)  # fences them now, or they would come to cover later work
    cdef ScopeGuard _lock = lock_arena(pool.arena)
    count_free(pool.arena, block)
    if queued:
        _note_free(pool, points.back().timeline)
        points.clear()
        drop_node(pool.arena, block)
    else:
        block.points = new SyncSet()
        block.points.swap(points[0])
        pool.pending_frees.push_back(block)
        pool.arena.held_outside += block.size
    return _finish_if_unused(pool)


cdef CUresult _free_now(DriverPool* pool, uint64_t address) noexcept nogil:
    cdef ContextGuard entered = enter_context(pool.arena.context)
    if pool.arena.context.dead:  # cuMemFree needs no stream, but leaves the pool's counts wrong
        return cu.cuMemFree(address)
    cdef CUresult status = entered.status or cu.cuMemFreeAsync(address, pool.idle_stream)
    if status == CUDA_SUCCESS:  # the block is the driver's whatever comes of this
        cu.cuStreamSynchronize(pool.idle_stream)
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
    pool.unfinished = kept
    return status


cdef bint _can_follow(QueueingStream* queue, Block* block, bint by_waiting) noexcept nogil:
    for point in block.points[0]:
        if point.timeline != queue.timeline and (
                not by_waiting or is_captured(point.timeline)):
            return False
    return True


cdef bint _free_behind(DriverPool* pool, QueueingStream* queue, Block* block) noexcept nogil:
    cdef ScopeGuard _unlocked = unlock_arena(pool.arena)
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
        if _free_behind(pool, queue, block):
            _note_free(pool, queue.timeline)
            _forget_pending(pool, block)
        else:
            pool.pending_frees.push_back(block)
    pool.survivors = pool.pending_frees.size()


cdef CUresult _ask_driver(
    DriverPool* pool, uint64_t nbytes, CUstream stream, CUdeviceptr* address
) noexcept nogil:
    cdef CUmemoryPool handle = pool.handle
    cdef ScopeGuard _unlocked = unlock_arena(pool.arena)
    return cu.cuMemAllocFromPoolAsync(address, nbytes, handle, stream)


cdef CUresult _try_to_allocate(
    PoolRequest* wanted, QueueingStream* queue, Shortage* shortage, bint pressed
) noexcept nogil:
    cdef DriverPool* pool = wanted.pool
    cdef Arena* arena = pool.arena
    cdef uint64_t nbytes = wanted.request.nbytes
    cdef CUdeviceptr address = 0
    cdef CUresult status = CUDA_ERROR_OUT_OF_MEMORY
    cdef ScopeGuard _lock = lock_arena(arena)
    if pressed or arena.held_outside > MUCH:
        _hand_back(pool, queue, <uint64_t>-1 if pressed else nbytes)
    elif pool.pending_frees.size() > 2 * pool.survivors:
        _hand_back(pool, queue, 0)
    if pool.retired:
        return CUDA_ERROR_INVALID_HANDLE
    arena.at_limit = arena.used + arena.held_outside + nbytes > arena.max_size
    if not arena.at_limit and reserve_nodes(arena, 1):
        wanted.block = new_node(arena)
        arena.held_outside += nbytes  # now, so that threads cannot pass the limit together
        status = _ask_driver(pool, nbytes, queue.handle, &address)
        arena.held_outside -= nbytes
        if (arena.observed or status != CUDA_SUCCESS) and pool.handle != NULL:
            cu.cuMemPoolGetAttribute(pool.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                                     &arena.reserved)
        if status == CUDA_SUCCESS:
            wanted.block.address, wanted.block.size = address, nbytes
            count_allocation(arena, wanted.block, &wanted.request)
            return CUDA_SUCCESS
        arena.at_limit = arena.reserved + nbytes > arena.max_size
        drop_node(arena, wanted.block)
    if pool.on_host:
        shortage.hopeless = nbytes > arena.max_size
    else:
        shortage[0] = arena_shortage(arena, nbytes)
    return status


cdef bint _fits_the_limit(Arena* arena, uint64_t nbytes) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    return arena.used + nbytes <= arena.max_size


cdef CUresult _allocate_on(
    PoolRequest* wanted, QueueingStream* queue, Shortage* shortage
) noexcept nogil:
    """Allocate on a stream whose context is current, waiting only when all else fails."""
    cdef DriverPool* pool = wanted.pool
    if not pool.on_host and wanted.request.nbytes > pool.arena.context.total_memory:
        shortage.hopeless = True
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef CUresult status = _try_to_allocate(wanted, queue, shortage, pressed=False)
    if status == CUDA_ERROR_OUT_OF_MEMORY and _fits_the_limit(pool.arena, wanted.request.nbytes):
        status = _try_to_allocate(wanted, queue, shortage, pressed=True)
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            _give_up_cache(pool)
            status = _try_to_allocate(wanted, queue, shortage, pressed=True)
    if status == CUDA_SUCCESS:
        # Other streams must follow the allocation, but not the work that comes after it.
        wanted.block.epoch = point_now(queue.timeline).epoch
        fence(queue.timeline)
    return status


cdef CUresult _allocate_and_wait(PoolRequest* wanted, Shortage* shortage) noexcept nogil:
    cdef SyncSet work
    cdef QueueingStream* queue = &wanted.spare
    cdef ContextGuard entered = enter_context(queue.timeline.context)
    cdef CUresult status = entered.status or _allocate_on(wanted, queue, shortage)
    if status != CUDA_SUCCESS:
        return status
    wanted.block.epoch = 0
    status = stream_synchronize(queue.timeline, queue.handle)
    if status != CUDA_SUCCESS:
        add_point(&work, point_now(queue.timeline))
        driver_pool_free(wanted.pool, wanted.block, &work)
    return status


cdef CUresult driver_pool_allocate(void* pool_request, Shortage* shortage) noexcept nogil:
    """An `Attempt` at a PoolRequest. During a capture, it is made on `spare` and waited for.

    A captured allocation would be the graph's, and would exist only from a replay to a free.
    """
    cdef PoolRequest* wanted = <PoolRequest*>pool_request
    cdef ContextGuard entered = enter_relaxed(wanted.queue.timeline.context)
    if entered.status == CUDA_SUCCESS and capture_state(wanted.queue.handle) != NOT_CAPTURING:
        return _allocate_and_wait(wanted, shortage)
    return entered.status or _allocate_on(wanted, &wanted.queue, shortage)


cdef void _outstanding(DriverPool* pool, SyncSet* points) noexcept nogil:
    """Add sync points for the running work that dropped blocks wait for."""
    cdef ScopeGuard _lock = lock_arena(pool.arena)
    for point in pool.queued_frees:
        add_point(points, point)
    for block in pool.pending_frees:
        for point in block.points[0]:
            if not is_captured(point.timeline):
                add_point(points, point)


cdef CUresult _trim_now(DriverPool* pool, uint64_t target) noexcept nogil:
    cdef Context* context = pool.arena.context
    # Its blocks survive a reset, and can be freed once the device is in use again.
    while context.successor != NULL and context.successor.handle.load() != NULL:
        context = context.successor
    cdef ContextGuard entered = enter_relaxed(context)
    cdef ScopeGuard _lock = lock_arena(pool.arena)
    for point in pool.queued_frees:
        _acknowledge(point.timeline)
    cdef CUresult status = entered.status or _free_finished(pool)
    if status == CUDA_SUCCESS and pool.handle != NULL:
        status = cu.cuMemPoolTrimTo(pool.handle, target)
    cdef CUresult ended = _finish_if_unused(pool)
    return status or ended


cdef CUresult driver_pool_trim(DriverPool* pool, uint64_t target) noexcept nogil:
    """Trim on request. Work that is about to finish gets to, but a stuck stream hangs nobody."""
    cdef SyncSet points
    cdef timespec pause = timespec(0, 200_000)
    cdef bint patient = not any_capture_running()
    cdef double deadline = seconds() + 0.25 * patient
    _outstanding(pool, &points)
    if patient:
        wait_unfenceable(&points)
    while not poll_all(&points) and seconds() < deadline:
        nanosleep(&pause, NULL)
    return _trim_now(pool, target)


cdef void _give_up_cache(DriverPool* pool) noexcept nogil:
    cdef SyncSet points
    _outstanding(pool, &points)
    wait_all(&points)
    _trim_now(pool, 0)


cdef bint _has_memory(CUmemoryPool handle) noexcept nogil:
    cdef uint64_t reserved = 0
    cu.cuMemPoolGetAttribute(handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved)
    return reserved != 0


cdef void _empty_default_pool(Context* context) noexcept nogil:
    """Take back what other libraries, such as JAX, have freed with cuMemFreeAsync.

    The driver keeps that until the host has waited for the free, and we do not know its stream.
    """
    cdef CUmemoryPool handle = NULL
    cdef ContextGuard entered = enter_relaxed(context)
    if (entered.status or cu.cuDeviceGetDefaultMemPool(&handle, context.device)
            or not _has_memory(handle)):
        return
    cu.cuMemPoolTrimTo(handle, 0)
    if _has_memory(handle) and context_synchronize(context) == CUDA_SUCCESS:
        cu.cuMemPoolTrimTo(handle, 0)


cdef void empty_driver_pool_caches(Context* context, Arena* needy) noexcept nogil:
    """Have the device's other driver pools give up their caches, its default one included."""
    cdef vector[DriverPoolPointer] pools
    _list_pools(&pools)
    for pool in pools:
        if pool.arena != needy and pool.arena.context == context and not pool.on_host:
            _give_up_cache(pool)
        driver_pool_release(pool)
    if not in_host_function():
        _empty_default_pool(context)


cdef bint _pending_is_worth_a_look(DriverPool* pool, WaitPolicy policy) noexcept nogil:
    """A look at every synchronisation would take quadratic time beside a busy stream."""
    cdef size_t count = pool.pending_frees.size()
    return (policy >= SYNCHRONIZED or count <= FEW_PENDING or count > 2 * pool.unfinished
            or poll_all(pool.pending_frees.front().points))


cdef bint _needs_trimming(DriverPool* pool, WaitPolicy policy, uint64_t* keep) noexcept nogil:
    cdef uint64_t reserved = 0
    cdef ScopeGuard _relaxed = relax_capture_mode()
    cdef ScopeGuard _lock = lock_arena(pool.arena)
    if policy >= SYNCHRONIZED:
        _settle_frees(pool)
    keep[0] = UNLIMITED
    if not _pending_is_worth_a_look(pool, policy):
        return False
    pool.survivors = 0
    if not pool.pending_frees.empty() and pool.handle != NULL:
        # The driver applies its threshold as it synchronises, which is too early for these blocks.
        cu.cuMemPoolGetAttribute(pool.handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, keep)
    if pool.arena.max_size < keep[0] and pool.handle != NULL:
        keep[0] = pool.arena.max_size
        cu.cuMemPoolGetAttribute(pool.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved)
    return (not pool.pending_frees.empty() or pool.retired
            or reserved >= STEP + min(keep[0], reserved))


cdef bint any_driver_pool() noexcept nogil:
    cdef ScopeGuard _lock = locked(_all.lock)
    return not _all.items.empty()


cdef CUresult trim_driver_pools(WaitPolicy policy) noexcept nogil:
    """Give the driver the blocks whose work is over, and have it keep to each pool's limits."""
    cdef vector[DriverPoolPointer] pools
    cdef CUresult status = CUDA_SUCCESS
    cdef uint64_t keep
    _list_pools(&pools)
    for pool in pools:
        if _needs_trimming(pool, policy, &keep):
            status = _trim_now(pool, keep) or status
        driver_pool_release(pool)
    return status
