"""Which contexts and timelines are alive. timeline.pyx explains timelines."""

from libcpp.unordered_map cimport unordered_map
from libcpp.unordered_set cimport unordered_set

from cudamem.driver.cuda cimport CUDA_ERROR_CONTEXT_IS_DESTROYED, CUDA_ERROR_NOT_PERMITTED, CUresult
from cudamem.driver.guards cimport ScopeGuard, locked, push_context
from cudamem.driver.loader cimport forked
from cudamem.runtime.threads cimport in_host_function

ctypedef Timeline* TimelinePointer

cdef cppclass TimelineTable:
    mutex lock
    uint64_t serials
    unordered_set[TimelinePointer] timelines
    unordered_map[uint64_t, TimelinePointer] by_stream_id

# Never destroyed: other threads may still be running at exit.
cdef TimelineTable* _table = new TimelineTable()
reset_count = 1
resetting = new mutex()


cdef void context_died(Context* context) noexcept nogil:
    global reset_count, check_for_reset
    context.driver_id = <uint64_t>-1
    context.dead = check_for_reset = True
    reset_count += 1


cdef bint context_is_alive(Context* context) noexcept nogil:
    """Ask this before using an old handle: any library may reset a primary context at any time."""
    cdef unsigned long long driver_id = 0
    cdef CUresult status
    if not context.dead and context.handle.load() != NULL and context.primary == context:
        status = cu.cuCtxGetId(context.handle.load(), &driver_id)
        if status == CUDA_ERROR_CONTEXT_IS_DESTROYED or (
                status == CUDA_SUCCESS and driver_id != context.driver_id):
            context_died(context)
    return not context.dead


cdef ContextGuard switch_context(Context* context) noexcept nogil:
    """The rest of `enter_context`, for a context that does not seem to be current."""
    cdef CUcontext current = NULL
    if not context_is_alive(context):
        return ContextGuard(CUDA_ERROR_CONTEXT_IS_DESTROYED)
    cdef CUresult status = cu.cuCtxGetCurrent(&current)
    if status != CUDA_SUCCESS or current == context.handle.load():
        return ContextGuard(status)
    if in_host_function():  # whose thread never has a context, so it always gets this far
        return ContextGuard(CUDA_ERROR_NOT_PERMITTED)
    # No context at all already means device 0, so that one can stay.
    if current == NULL and context.ordinal == 0 and context.primary == context:
        return ContextGuard(cu.cuCtxSetCurrent(context.handle.load()))
    return push_context(context.handle.load())


cdef Timeline* _create(
    Context* context, CUstream handle, TimelineKind kind, uint64_t driver_id
) noexcept nogil:
    cdef Timeline* timeline = new Timeline()
    _table.serials += 1
    timeline.serial = _table.serials
    timeline.context = context
    timeline.handle.store(handle)
    timeline.kind.store(kind)
    timeline.driver_id = driver_id
    timeline.references.store(1)
    timeline.destroy = _destroy
    timeline.epoch.store(1)
    _table.timelines.insert(timeline)
    if kind != CAPTURED and driver_id:
        _table.by_stream_id[driver_id] = timeline
    return timeline


cdef Timeline* timeline_new(
    Context* context, CUstream handle, TimelineKind kind, uint64_t driver_id
) noexcept nogil:
    cdef ScopeGuard _lock = locked(_table.lock)
    return _create(context, handle, kind, driver_id)


cdef bint _retain_if_alive(Timeline* timeline) noexcept nogil:
    cdef long count = timeline.references.load()
    if timeline.immortal:
        return True
    while count != 0:
        if timeline.references.compare_exchange_weak(count, count + 1):
            return True
    return False


cdef Context* _context_of_stream(CUstream handle) noexcept nogil:
    cdef CUcontext found = NULL
    if cu.cuStreamGetCtx(handle, &found) == CUDA_SUCCESS:
        for timeline in _table.timelines:
            if (timeline.context.handle.load() == found
                    and timeline.completed.load() != <uint64_t>-1
                    and context_is_alive(timeline.context)):
                return timeline.context
    return NULL


cdef Context* context_of_stream(CUstream handle) noexcept nogil:
    """The context of a live stream; NULL if cudamem has not opened or borrowed it."""
    cdef ScopeGuard _lock = locked(_table.lock)
    return _context_of_stream(handle)


cdef Timeline* timeline_of_stream(CUstream handle, uint64_t driver_id) noexcept nogil:
    """A new reference to the one timeline of a live stream; NULL like `context_of_stream`."""
    cdef ScopeGuard _lock = locked(_table.lock)
    if _table.by_stream_id.count(driver_id) and _retain_if_alive(_table.by_stream_id[driver_id]):
        return _table.by_stream_id[driver_id]
    cdef Context* context = _context_of_stream(handle)
    if context == NULL:
        return NULL
    return _create(context, handle, FOREIGN, driver_id)


cdef void timelines_of(Context* context, SyncSet* found) noexcept nogil:
    """Add the open epoch of each timeline in `context`, or in all contexts if it is NULL."""
    cdef ScopeGuard _lock = locked(_table.lock)
    for timeline in _table.timelines:
        if (context == NULL or timeline.context == context) and _retain_if_alive(timeline):
            found.adopt(SyncPoint(timeline, timeline.epoch.load()))


cdef void destroy_events(Timeline* timeline) noexcept nogil:
    if context_is_alive(timeline.context):
        for item in timeline.fences:
            cu.cuEventDestroy(item.event)
        for event in timeline.spare_events:
            cu.cuEventDestroy(event)
    timeline.fences.clear()
    timeline.spare_events.clear()


cdef void timeline_unlist(Timeline* timeline) noexcept nogil:
    """From now on, the stream's id leads to another timeline."""
    cdef ScopeGuard _lock = locked(_table.lock)
    if (_table.by_stream_id.count(timeline.driver_id)
            and _table.by_stream_id[timeline.driver_id] == timeline):
        _table.by_stream_id.erase(timeline.driver_id)


cdef void timeline_remove(Timeline* timeline) noexcept nogil:
    """Take it out of the table, so that `timelines_of` no longer finds it."""
    cdef ScopeGuard _lock = locked(_table.lock)
    _table.timelines.erase(timeline)


cdef void _destroy(Timeline* timeline) noexcept nogil:
    if forked:  # a thread that did not survive may hold the lock
        return
    timeline_unlist(timeline)
    timeline_remove(timeline)
    destroy_events(timeline)
    release_timeline(timeline.earlier)
    del timeline
