"""Knowing when queued work has finished, without an event for each operation.

A timeline divides a stream's work into epochs. A sync point names an epoch, and costs no driver
call. Only when somebody must wait for one is its epoch closed with a fence, an event on the stream.
A late fence also covers later work, which is safe, and callers fence early where that would hurt.
Where a stream is unknown or may be dead, the fence is an event over its whole context. If that
could ruin a capture, the sync point stays unfinished until the host waits for the context.

Nothing here needs the GIL, and no lock is held over a wait.
"""

from libcpp.atomic cimport atomic

from cudamem.driver.capturing cimport NOT_CAPTURING, capture_state
from cudamem.driver.cuda cimport (
    CU_EVENT_DISABLE_TIMING,
    CUDA_ERROR_INVALID_HANDLE,
    CUDA_ERROR_NOT_PERMITTED,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUevent,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked, relax_capture_mode
from cudamem.driver.loader cimport cu, version
from cudamem.runtime.sync.capture_probe cimport (
    allow_context_event,
    allow_context_wait,
    any_capture_running,
    is_capture_expected,
    possible_captures,
    rule_out_captures,
)
from cudamem.runtime.sync.registry cimport (
    FOREIGN,
    OURS,
    Fence,
    context_is_alive,
    destroy_events,
    enter_context,
    release_timeline,
    retain_timeline,
    timeline_remove,
    timeline_unlist,
    timelines_of,
)
from cudamem.runtime.threads cimport (
    host_functions,
    in_host_function,
    must_not_block,
    release_gil_for_host_functions,
)


cdef extern from "cuda.h":
    const unsigned CU_MEM_ATTACH_GLOBAL

cdef enum:
    CONTEXT_EVENTS_SINCE = 12050
    RECYCLE_AT = 16  # fences outstanding before we look for finished ones
    MAX_FENCES = 1024
    EAGER_FENCES = 64
    BRIEF_POLLS = 128

cdef enum Scope:
    ON_STREAM
    OVER_CONTEXT

ctypedef CUresult (*Recorder)(Timeline*) noexcept nogil


cdef inline void _raise_to(atomic[uint64_t]* mark, uint64_t epoch) noexcept nogil:
    cdef uint64_t seen = mark.load()
    while seen < epoch and not mark.compare_exchange_weak(seen, epoch):
        pass


cdef void advance(Timeline* timeline, uint64_t epoch) noexcept nogil:
    _raise_to(&timeline.completed, epoch)


cdef void outlast(Timeline* captured, SyncPoint earlier) noexcept nogil:
    """Have a running capture finish no sooner than work that its own stream was given before."""
    cdef ScopeGuard _lock = locked(captured.lock)
    if captured.earlier == NULL:
        captured.earlier = retain_timeline(earlier.timeline)
    captured.earlier_epoch = max(captured.earlier_epoch, earlier.epoch)


cdef void end_captured(Timeline* timeline, uint64_t epoch) noexcept nogil:
    """`advance`, for a graph that will not run again. It makes no driver call."""
    _raise_to(&timeline.completed if timeline.earlier == NULL else &timeline.graph_ended_at, epoch)


cdef inline SyncPoint _earlier(Timeline* captured) noexcept nogil:
    return SyncPoint(captured.earlier, captured.earlier_epoch)


cdef void _recycle(Timeline* timeline) noexcept nogil:
    # An event is only ever recorded again on its own timeline, so a thread that still waits
    # on it waits longer than it must, never shorter.
    while not timeline.fences.empty() and (
        timeline.fences.front().epoch <= timeline.completed.load()
        or timeline.fences.size() >= MAX_FENCES
    ):
        timeline.spare_events.push_back(timeline.fences.front().event)
        timeline.fences.pop_front()


cdef bint _query(Timeline* timeline, Fence item) noexcept nogil:
    cdef ScopeGuard _relaxed = relax_capture_mode()
    if cu.cuEventQuery(item.event) != CUDA_SUCCESS:
        return False
    advance(timeline, item.epoch)
    return True


cdef CUresult _record(Timeline* timeline, Scope scope) noexcept nogil:
    cdef CUevent event
    cdef CUresult status
    cdef size_t count = timeline.fences.size()
    if timeline.spare_events.empty() and count >= RECYCLE_AT and not is_captured(timeline):
        _query(timeline, timeline.fences[count // 2])
    _recycle(timeline)
    if timeline.spare_events.empty():
        status = cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING)
        if status != CUDA_SUCCESS:
            return status
        timeline.spare_events.push_back(event)
    event = timeline.spare_events.back()

    # The epoch closes first: whoever still saw it open had queued their work already.
    timeline.unfenced.store(False)
    cdef uint64_t epoch = timeline.epoch.fetch_add(1)
    if scope == ON_STREAM:
        status = cu.cuEventRecord(event, timeline.handle.load())
    else:
        status = cu.cuCtxRecordEvent(timeline.context.handle.load(), event)
    if status == CUDA_SUCCESS:
        timeline.spare_events.pop_back()
        timeline.fences.push_back(Fence(epoch, event))
    else:
        timeline.unfenced.store(True)
    return status


cdef CUresult _record_with_handle(Timeline* timeline) noexcept nogil:
    if timeline.context_fences_only.load():
        return _record_without_handle(timeline)
    return _record(timeline, ON_STREAM)


cdef CUresult _record_without_handle(Timeline* timeline) noexcept nogil:
    if is_captured(timeline):  # its stream may be gone, so its users fence at once
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    if timeline.kind.load() == OURS:
        return capture_state(timeline.handle.load()) or _record(timeline, ON_STREAM)
    if version < CONTEXT_EVENTS_SINCE or any_capture_running():
        return CUDA_ERROR_NOT_SUPPORTED
    cdef ScopeGuard allowed = allow_context_event(timeline.context)
    return _record(timeline, OVER_CONTEXT) if allowed.active() else CUDA_ERROR_NOT_SUPPORTED


cdef CUresult _record_if_still_its_stream(Timeline* timeline) noexcept nogil:
    cdef CUstream handle = timeline.handle.load()
    cdef unsigned long long stream_id = 0
    if is_captured(timeline):
        return _record(timeline, ON_STREAM)
    if handle == NULL:
        return CUDA_ERROR_INVALID_HANDLE
    cdef CUresult status = capture_state(handle) or cu.cuStreamGetId(handle, &stream_id)
    if status == CUDA_SUCCESS and stream_id != timeline.driver_id:
        return CUDA_ERROR_INVALID_HANDLE
    return status or _record(timeline, ON_STREAM)


cdef inline CUresult _fence_locked(Timeline* timeline, Recorder record) noexcept nogil:
    cdef ContextGuard entered = enter_context(timeline.context)
    return entered.status or record(timeline)


cdef inline CUresult _fence(Timeline* timeline, Recorder record) noexcept nogil:
    """It may release the GIL meanwhile, so a caller that holds that must hold no other lock."""
    if in_host_function():
        return CUDA_ERROR_NOT_PERMITTED
    cdef ScopeGuard _gil = release_gil_for_host_functions()
    cdef ScopeGuard _lock = locked(timeline.lock)  # under which our captures begin
    return _fence_locked(timeline, record)


cdef CUresult fence(Timeline* timeline) noexcept nogil:
    """Close the open epoch. The caller is using the stream, and has checked it for capture."""
    return _fence(timeline, _record_with_handle)


cdef CUresult fence_without_handle(Timeline* timeline) noexcept nogil:
    """`fence`, for a caller that does not know the stream to be alive."""
    return _fence(timeline, _record_without_handle)


cdef CUresult fence_foreign(Timeline* timeline) noexcept nogil:
    """`fence`, on somebody else's live stream, which another thread may begin to capture."""
    return _fence(timeline, _record_if_still_its_stream)


cdef CUresult _fence_for(SyncPoint point, Fence* found) noexcept nogil:
    """The earliest fence that covers `point`, made now if need be; no event if it has finished."""
    cdef Timeline* timeline = point.timeline
    cdef size_t low = 0, high, middle
    found.event = NULL
    if not context_is_alive(timeline.context):  # its work died with it
        advance(timeline, <uint64_t>-1)
    cdef ScopeGuard _lock = locked(timeline.lock)
    if known_finished(point):
        return CUDA_SUCCESS
    if timeline.fences.empty() or timeline.fences.back().epoch < point.epoch:
        status = _fence_locked(timeline, _record_without_handle)
        if status != CUDA_SUCCESS:
            return status
    high = timeline.fences.size() - 1
    while low < high:
        middle = (low + high) // 2
        if timeline.fences[middle].epoch < point.epoch:
            low = middle + 1
        else:
            high = middle
    found[0] = timeline.fences[low]
    return CUDA_SUCCESS


cdef bint poll(SyncPoint point) noexcept nogil:
    """Whether the sync point's work has finished. It never waits, and any doubt is a no."""
    cdef Fence item
    if known_finished(point):
        return True
    if is_captured(point.timeline):
        if point.epoch > point.timeline.graph_ended_at.load() or not poll(_earlier(point.timeline)):
            return False
        advance(point.timeline, point.timeline.graph_ended_at.load())
        return True
    if must_not_block():
        return False
    if _fence_for(point, &item) != CUDA_SUCCESS:
        return False
    return item.event == NULL or _query(point.timeline, item)


cdef inline bint _is_refusal(CUresult status) noexcept nogil:
    """Whether no fence was made because it could ruin a capture, or the driver has none."""
    return status == CUDA_ERROR_NOT_SUPPORTED or status == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED


cdef bint needs_host_wait(SyncPoint point) noexcept nogil:
    """Whether running work cannot be fenced now, so that no poll or stream can follow it."""
    cdef Fence item
    return (not known_finished(point) and not is_captured(point.timeline)
            and _is_refusal(_fence_for(point, &item)))


cdef CUresult host_wait(SyncPoint point) noexcept nogil:
    """Block until the point. Captured work is not running, so only what it must outlast counts."""
    cdef Fence item
    if known_finished(point):
        return CUDA_SUCCESS
    if is_captured(point.timeline):
        return (CUDA_SUCCESS if point.epoch > point.timeline.graph_ended_at.load()
                else host_wait(_earlier(point.timeline)))
    if in_host_function():
        return CUDA_ERROR_NOT_PERMITTED
    cdef CUresult status = _fence_for(point, &item)
    if _is_refusal(status):
        return _wait_for_context(point.timeline.context, _wait_beside_captures)
    if status != CUDA_SUCCESS or item.event == NULL:
        return status
    cdef ScopeGuard _relaxed = relax_capture_mode()
    status = cu.cuEventSynchronize(item.event)
    if status == CUDA_SUCCESS:
        advance(point.timeline, item.epoch)
    return status


cdef bint _has_awaited(Timeline* waiter, SyncPoint point) noexcept nogil:
    cdef ScopeGuard _lock = locked(waiter.lock)
    return (waiter.awaited_serial.load() == point.timeline.serial
            and waiter.awaited_epoch.load() >= point.epoch)


cdef void _note_awaited(Timeline* waiter, SyncPoint point) noexcept nogil:
    cdef ScopeGuard _lock = locked(waiter.lock)
    waiter.awaited_serial.store(point.timeline.serial)
    waiter.awaited_epoch.store(point.epoch)


cdef CUresult stream_wait(Timeline* waiter, CUstream handle, SyncPoint point) noexcept nogil:
    """Order the caller's stream, whose context is current, after `point`."""
    cdef Timeline* other = point.timeline
    cdef Fence item
    cdef CUresult status
    if other == waiter or known_finished(point):
        return CUDA_SUCCESS
    if is_captured(other):
        if not is_captured(waiter) or waiter.driver_id != other.driver_id:
            return CUDA_SUCCESS
    elif is_captured(waiter):
        # A graph cannot wait for outside work, so the host does.
        return CUDA_SUCCESS if other.handle.load() == handle else host_wait(point)

    if _has_awaited(waiter, point):
        return CUDA_SUCCESS

    # Streams that depend on each other once tend to again, and a late fence costs them overlap.
    other.eager_fences.store(EAGER_FENCES)
    status = _fence_for(point, &item)
    if _is_refusal(status):
        return host_wait(point)
    if status != CUDA_SUCCESS or item.event == NULL:
        return status
    if waiter.unfenced.load():  # or its earlier sync points would inherit this wait
        fence(waiter)
    status = cu.cuStreamWaitEvent(handle, item.event, 0)
    if status == CUDA_SUCCESS:
        _note_awaited(waiter, SyncPoint(other, item.epoch))
    return status


cdef CUresult stream_synchronize(Timeline* timeline, CUstream handle) noexcept nogil:
    """Wait for the caller's stream, whose context is current."""
    cdef uint64_t epoch = close_epoch(timeline).epoch
    timeline.unfenced.store(False)
    cdef ScopeGuard _relaxed = relax_capture_mode()
    cdef CUresult status = cu.cuStreamSynchronize(handle)
    if status == CUDA_SUCCESS:
        advance(timeline, epoch)
    return status


cdef CUresult _refusal_during_capture(Context* context) noexcept nogil:
    """A capture that a device error cut short never ends, and must not hide that error."""
    cdef ContextGuard entered = enter_context(context)
    return entered.status or capture_state(NULL) or CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED


cdef CUresult _wait_beside_captures() noexcept nogil:
    """Wait for the current context by freeing memory, the one way that no capture minds.

    Other threads cannot queue work meanwhile, so this is for when there is no event to be had.
    """
    cdef CUdeviceptr address = 0
    cdef ScopeGuard _relaxed = relax_capture_mode()
    cdef CUresult status = cu.cuMemAlloc(&address, 1)
    if status == CUDA_ERROR_OUT_OF_MEMORY:  # this kind takes none until it is touched
        status = cu.cuMemAllocManaged(&address, 1, CU_MEM_ATTACH_GLOBAL)
    return status or cu.cuMemFree(address)


cdef CUresult _wait_for_context(Context* context, CUresult (*wait)() noexcept nogil) noexcept nogil:
    cdef SyncSet before
    cdef size_t index
    timelines_of(context, &before)
    for index in range(before.size()):
        before[index] = close_epoch(before[index].timeline)
    cdef ContextGuard entered = enter_context(context)
    cdef CUresult status = entered.status or wait()
    for point in before:
        if status == CUDA_SUCCESS and not is_captured(point.timeline):
            advance(point.timeline, point.epoch)
    return status


cdef CUresult context_synchronize(Context* context) noexcept nogil:
    if in_host_function():
        return CUDA_ERROR_NOT_PERMITTED
    cdef ScopeGuard allowed = allow_context_wait()
    if not allowed.active():
        return _refusal_during_capture(context)
    cdef uint64_t captures = possible_captures()
    cdef CUresult status = _wait_for_context(context, cu.cuCtxSynchronize)
    if status == CUDA_SUCCESS:
        rule_out_captures(context, captures)
    return status


cdef CUresult synchronize_all() noexcept nogil:
    """Wait for every context that cudamem has used."""
    cdef SyncSet found
    cdef CUresult status = CUDA_SUCCESS
    timelines_of(NULL, &found)
    for point in found:
        if (status == CUDA_SUCCESS and point.timeline == point.timeline.context.unknown_streams
                and not known_finished(point)):
            status = context_synchronize(point.timeline.context)
    return status


cdef void _forget(Timeline* timeline) noexcept nogil:
    cdef ScopeGuard _lock = locked(timeline.lock)
    if is_captured(timeline) and timeline.context.dead:
        retain_timeline(timeline)  # for good: the driver may yet report its graph's end
    if not is_captured(timeline) or timeline.context.dead:
        advance(timeline, <uint64_t>-1)
    destroy_events(timeline)


cdef void context_forget(Context* context) noexcept nogil:
    """Finish with a context whose work is over: one that is dead, or that its owner may destroy."""
    cdef SyncSet found
    timelines_of(context, &found)
    for point in found:
        _forget(point.timeline)
    release_timeline(context.legacy)
    # Like the Context, this stays: any timeline that outlives the context leads to it.
    timeline_remove(context.unknown_streams)


cdef void timeline_retire(Timeline* timeline) noexcept nogil:
    """Part a timeline from its stream, one of ours. A last fence covers its sync points."""
    timeline_unlist(timeline)
    cdef ScopeGuard _lock = locked(timeline.lock)
    if timeline.references.load() > 1:
        _fence_locked(timeline, _record_without_handle)
    timeline.kind.store(FOREIGN)
    timeline.handle.store(NULL)  # it will be another stream's


cdef bint _is_our_busy_stream(Timeline* timeline) noexcept nogil:
    cdef ScopeGuard _lock = locked(timeline.lock)
    if timeline.kind.load() != OURS or timeline.completed.load() == <uint64_t>-1:
        return False
    cdef ContextGuard entered = enter_context(timeline.context)
    return (entered.status != CUDA_SUCCESS or capture_state(timeline.handle.load()) != NOT_CAPTURING
            or cu.cuStreamQuery(timeline.handle.load()) == CUDA_ERROR_NOT_READY)


cdef Activity _context_activity(Context* context) noexcept nogil:
    cdef SyncSet everything
    add_point(&everything, point_now(context.unknown_streams))
    if everything.empty():
        return IDLE
    if fence_without_handle(context.unknown_streams) == CUDA_ERROR_NOT_SUPPORTED:
        return BUSY if is_capture_expected() else MAYBE_IDLE
    return IDLE if poll_all_briefly(&everything) else BUSY


cdef int _active_devices() noexcept nogil:
    """How many devices any library has opened."""
    cdef unsigned flags
    cdef int device, count = 0, active = 0, total = 0
    cu.cuDeviceGetCount(&count)
    for device in range(count):
        total += (cu.cuDevicePrimaryCtxGetState(device, &flags, &active) != CUDA_SUCCESS
                  or active != 0)
    return total


cdef Activity device_activity() noexcept nogil:
    """Whether every stream has drained: the time for driver calls that wait for them all."""
    cdef SyncSet found
    cdef Activity activity = IDLE
    cdef int opened = 0
    if host_functions.load() != 0 or any_capture_running():
        return BUSY
    cdef ScopeGuard _relaxed = relax_capture_mode()
    timelines_of(NULL, &found)
    for point in found:
        if _is_our_busy_stream(point.timeline):
            return BUSY
    for point in found:
        if activity != BUSY and point.timeline == point.timeline.context.unknown_streams:
            activity = max(activity, _context_activity(point.timeline.context))
            opened += point.timeline.context.primary == point.timeline.context
    return MAYBE_IDLE if activity == IDLE and _active_devices() > opened else activity


cdef void add_point(SyncSet* points, SyncPoint point) noexcept nogil:
    cdef size_t index
    if known_finished(point):
        return
    for index in range(points.size()):
        if points[0][index].timeline == point.timeline:
            points[0][index].epoch = max(points[0][index].epoch, point.epoch)
            return
    points.adopt(SyncPoint(retain_timeline(point.timeline), point.epoch))


cdef bint poll_all(SyncSet* points) noexcept nogil:
    """Drop the sync points that have finished, and say whether all have."""
    cdef size_t index = points.size()
    while index:
        index -= 1
        if poll(points[0][index]):
            points.erase(index)
    return points.empty()


cdef bint poll_all_briefly(SyncSet* points) noexcept nogil:
    """Like `poll_all`, allowing the microseconds that a new fence needs on an idle stream."""
    cdef int _attempt
    for _attempt in range(BRIEF_POLLS):
        if poll_all(points):
            return True
    return False


cdef CUresult wait_all(SyncSet* points) noexcept nogil:
    cdef CUresult status, result = CUDA_SUCCESS
    for point in points[0]:
        status = host_wait(point)
        if status != CUDA_SUCCESS:
            result = status
    return result


cdef void wait_unfenceable(SyncSet* points) noexcept nogil:
    """Wait for just the sync points that polling would never show to have finished."""
    for point in points[0]:
        if needs_host_wait(point):
            host_wait(point)
