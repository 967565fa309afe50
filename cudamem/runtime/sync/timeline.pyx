"""Knowing when queued work has finished, without an event for each operation.

A timeline divides a stream's work into epochs. A sync point names an epoch and is free to take.
Only when somebody must wait for a sync point is its epoch closed with a fence, an event on the
stream. A late fence also covers later work, which is safe, and the callers fence early where it
would hurt. Where a stream is unknown or may be dead, the fence is an event over its whole context.
If that could ruin a capture, the sync point stays unfinished until the host waits for the context.

Nothing here needs the GIL. Locks nest as registry, then timeline, and neither is held over a wait.
"""

from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport (
    CU_EVENT_DISABLE_TIMING,
    CU_STREAM_CAPTURE_STATUS_NONE,
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_INVALID_HANDLE,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUdeviceptr,
    CUevent,
    CUstreamCaptureStatus,
)
from cudamem.driver.loader cimport version
from cudamem.runtime.sync.capture_probe cimport (
    any_capture_running,
    begin_context_event,
    begin_context_wait,
    end_context_event,
    end_context_wait,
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
    timeline_unlist,
    timelines_of,
)
from cudamem.runtime.threads cimport (
    host_functions,
    in_host_function,
    must_not_block,
    step_aside,
    step_back,
)


cdef extern from "cuda.h":
    const unsigned CU_MEM_ATTACH_GLOBAL

cdef enum:
    CONTEXT_EVENTS_SINCE = 12050
    RECYCLE_AT = 16  # fences outstanding before we look for finished ones
    MAX_FENCES = 1024
    EAGER_FENCES = 64
    SETTLING_POLLS = 128


cdef CUresult switch_to(Context* context, bint* pushed) noexcept nogil:
    """The rest of `enter`, for a context that does not seem to be current."""
    cdef CUcontext current = NULL
    if not context_is_alive(context):
        return CUDA_ERROR_CONTEXT_IS_DESTROYED
    cdef CUresult status = cu.cuCtxGetCurrent(&current)
    if status != CUDA_SUCCESS or current == context.handle:
        return status
    if in_host_function():  # whose thread never has a context, so it always gets this far
        return CUDA_ERROR_NOT_PERMITTED
    # No context at all already means device 0, so that one can stay.
    if current == NULL and context.ordinal == 0 and context.primary == context:
        return cu.cuCtxSetCurrent(context.handle)
    status = cu.cuCtxPushCurrent(context.handle)
    pushed[0] = status == CUDA_SUCCESS
    return status


cdef inline void _raise_to(atomic[uint64_t]* mark, uint64_t epoch) noexcept nogil:
    cdef uint64_t seen = mark.load()
    while seen < epoch and not mark.compare_exchange_weak(seen, epoch):
        pass


cdef void advance(Timeline* timeline, uint64_t epoch) noexcept nogil:
    _raise_to(&timeline.completed, epoch)


cdef void outlast(Timeline* captured, SyncPoint earlier) noexcept nogil:
    """Have a running capture finish no sooner than work that its own stream was given before."""
    captured.lock.lock()
    if captured.earlier == NULL:
        captured.earlier = earlier.timeline
        earlier.timeline.references.fetch_add(1)
    captured.earlier_epoch = max(captured.earlier_epoch, earlier.epoch)
    captured.lock.unlock()


cdef void end_captured(Timeline* timeline, uint64_t epoch) noexcept nogil:
    """`advance`, for a graph that will not run again. It makes no driver call."""
    _raise_to(&timeline.completed if timeline.earlier == NULL else &timeline.retired, epoch)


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
    cdef CUstreamCaptureMode mode = relax()
    cdef bint finished = cu.cuEventQuery(item.event) == CUDA_SUCCESS
    unrelax(mode)
    if finished:
        advance(timeline, item.epoch)
    return finished


cdef CUresult refuse_if_capturing(CUstream handle) noexcept nogil:
    cdef CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE
    cdef CUresult status = cu.cuStreamIsCapturing(handle, &capture)
    if status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or capture != CU_STREAM_CAPTURE_STATUS_NONE:
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    return status


cdef CUresult _record(Timeline* timeline, bint on_stream) noexcept nogil:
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
    if on_stream:
        status = cu.cuEventRecord(event, timeline.handle.load())
    else:
        status = cu.cuCtxRecordEvent(timeline.context.handle, event)
    if status == CUDA_SUCCESS:
        timeline.spare_events.pop_back()
        timeline.fences.push_back(Fence(epoch, event))
    else:
        timeline.unfenced.store(True)
    return status


cdef CUresult _record_without_handle(Timeline* timeline) noexcept nogil:
    """Fence for a call that did not bring the stream's handle."""
    cdef CUresult status
    if is_captured(timeline):  # its stream may be gone, so its users fence at once
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    if timeline.kind.load() == OURS:
        status = refuse_if_capturing(timeline.handle.load())
        return _record(timeline, True) if status == CUDA_SUCCESS else status
    if (version < CONTEXT_EVENTS_SINCE or any_capture_running()
            or not begin_context_event(timeline.context)):
        return CUDA_ERROR_NOT_SUPPORTED
    status = _record(timeline, False)
    end_context_event()
    return status


cdef CUresult _fence_locked(Timeline* timeline, bint caller_has_handle) noexcept nogil:
    cdef bint pushed
    cdef CUresult status = enter(timeline.context, &pushed)
    if status == CUDA_SUCCESS:
        status = _record(timeline, True) if caller_has_handle else _record_without_handle(timeline)
    leave(pushed)
    return status


cdef CUresult _fence(Timeline* timeline, bint caller_has_handle) noexcept nogil:
    timeline.lock.lock()
    cdef CUresult status = _fence_locked(timeline, caller_has_handle)
    timeline.lock.unlock()
    return status


cdef CUresult fence(Timeline* timeline, bint caller_has_handle) noexcept nogil:
    """Close the open epoch. If it has the handle, the caller has checked it for capture.

    It may release the GIL meanwhile, so a caller that holds that must hold no other lock.
    """
    if host_functions.load() == 0:
        return _fence(timeline, caller_has_handle)
    if in_host_function():
        return CUDA_ERROR_NOT_PERMITTED
    state = step_aside()
    cdef CUresult status = _fence(timeline, caller_has_handle)
    step_back(state)
    return status


cdef CUresult _record_if_still_its_stream(Timeline* timeline) noexcept nogil:
    cdef CUstream handle = timeline.handle.load()
    cdef unsigned long long stream_id = 0
    if is_captured(timeline):
        return _record(timeline, True)
    cdef CUresult status = CUDA_ERROR_INVALID_HANDLE
    if handle != NULL:  # the capture check comes first: asking for the id would ruin one
        status = refuse_if_capturing(handle)
    if status == CUDA_SUCCESS:
        status = cu.cuStreamGetId(handle, &stream_id)
    if status != CUDA_SUCCESS:
        return status
    return _record(timeline, True) if stream_id == timeline.driver_id else CUDA_ERROR_INVALID_HANDLE


cdef CUresult fence_foreign(Timeline* timeline) noexcept nogil:
    """`fence`, on somebody else's live stream, which another thread may begin to capture."""
    cdef bint pushed
    if in_host_function():
        return CUDA_ERROR_NOT_PERMITTED
    state = step_aside()
    timeline.lock.lock()  # under which captures begin
    cdef CUresult status = enter(timeline.context, &pushed)
    if status == CUDA_SUCCESS:
        status = _record_if_still_its_stream(timeline)
    leave(pushed)
    timeline.lock.unlock()
    step_back(state)
    return status


cdef CUresult _fence_for(SyncPoint point, Fence* found) noexcept nogil:
    """The earliest fence that covers `point`, made now if need be; no event if it has finished."""
    cdef Timeline* timeline = point.timeline
    cdef CUresult status = CUDA_SUCCESS
    cdef size_t low = 0, high, middle
    found.event = NULL
    if not context_is_alive(timeline.context):  # its work died with it
        advance(timeline, <uint64_t>-1)
    timeline.lock.lock()
    if not known_finished(point):
        if timeline.fences.empty() or timeline.fences.back().epoch < point.epoch:
            status = _fence_locked(timeline, False)
        if status == CUDA_SUCCESS:
            high = timeline.fences.size() - 1
            while low < high:
                middle = (low + high) // 2
                if timeline.fences[middle].epoch < point.epoch:
                    low = middle + 1
                else:
                    high = middle
            found[0] = timeline.fences[low]
    timeline.lock.unlock()
    return status


cdef bint poll(SyncPoint point) noexcept nogil:
    """Whether the sync point's work has finished. It never waits, and any doubt is a no."""
    cdef Fence item
    if known_finished(point):
        return True
    if is_captured(point.timeline):
        if point.epoch > point.timeline.retired.load() or not poll(_earlier(point.timeline)):
            return False
        advance(point.timeline, point.timeline.retired.load())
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
        return (CUDA_SUCCESS if point.epoch > point.timeline.retired.load()
                else host_wait(_earlier(point.timeline)))
    if in_host_function():
        return CUDA_ERROR_NOT_PERMITTED
    cdef CUresult status = _fence_for(point, &item)
    if _is_refusal(status):
        return _wait_for_context(point.timeline.context, _wait_beside_captures)
    if status != CUDA_SUCCESS or item.event == NULL:
        return status
    cdef CUstreamCaptureMode mode = relax()
    status = cu.cuEventSynchronize(item.event)
    unrelax(mode)
    if status == CUDA_SUCCESS:
        advance(point.timeline, item.epoch)
    return status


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

    waiter.lock.lock()
    cdef bint waited = (waiter.awaited_serial.load() == other.serial
                        and waiter.awaited_epoch.load() >= point.epoch)
    waiter.lock.unlock()
    if waited:
        return CUDA_SUCCESS

    # Streams that depend on each other once tend to again, and a late fence costs them overlap.
    other.eager_fences.store(EAGER_FENCES)
    status = _fence_for(point, &item)
    if _is_refusal(status):
        return host_wait(point)
    if status != CUDA_SUCCESS or item.event == NULL:
        return status
    if waiter.unfenced.load():  # or its earlier sync points would inherit this wait
        _fence(waiter, True)
    status = cu.cuStreamWaitEvent(handle, item.event, 0)
    if status == CUDA_SUCCESS:
        waiter.lock.lock()
        waiter.awaited_serial.store(other.serial)
        waiter.awaited_epoch.store(item.epoch)
        waiter.lock.unlock()
    return status


cdef CUresult stream_synchronize(Timeline* timeline, CUstream handle) noexcept nogil:
    """Wait for the caller's stream, whose context is current."""
    cdef uint64_t epoch = close_epoch(timeline).epoch
    timeline.unfenced.store(False)
    cdef CUstreamCaptureMode mode = relax()
    cdef CUresult status = cu.cuStreamSynchronize(handle)
    unrelax(mode)
    if status == CUDA_SUCCESS:
        advance(timeline, epoch)
    return status


cdef CUresult _refusal_during_capture(Context* context) noexcept nogil:
    """A capture that a device error cut short never ends, and must not hide that error."""
    cdef bint pushed
    cdef CUresult status = enter(context, &pushed)
    if status == CUDA_SUCCESS:
        status = refuse_if_capturing(NULL)
    leave(pushed)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED if status == CUDA_SUCCESS else status


cdef CUresult _wait_beside_captures() noexcept nogil:
    """Wait for the current context by freeing memory, the one way that no capture minds.

    Other threads cannot queue work meanwhile, so this is for when there is no event to be had.
    """
    cdef CUdeviceptr address = 0
    cdef CUstreamCaptureMode mode = relax()
    cdef CUresult status = cu.cuMemAlloc(&address, 1)
    if status == CUDA_ERROR_OUT_OF_MEMORY:  # this kind takes none until it is touched
        status = cu.cuMemAllocManaged(&address, 1, CU_MEM_ATTACH_GLOBAL)
    if status == CUDA_SUCCESS:
        status = cu.cuMemFree(address)
    unrelax(mode)
    return status


cdef CUresult _wait_for_context(Context* context, CUresult (*wait)() noexcept nogil) noexcept nogil:
    cdef SyncSet before
    cdef bint pushed
    cdef size_t index
    timelines_of(context, &before)
    for index in range(before.size()):
        before[index] = close_epoch(before[index].timeline)
    cdef CUresult status = enter(context, &pushed)
    if status == CUDA_SUCCESS:
        status = wait()
    leave(pushed)
    if status == CUDA_SUCCESS:
        for point in before:
            if not is_captured(point.timeline):
                advance(point.timeline, point.epoch)
    tickets_clear(&before)
    return status


cdef CUresult context_synchronize(Context* context) noexcept nogil:
    if in_host_function():
        return CUDA_ERROR_NOT_PERMITTED
    if not begin_context_wait():
        return _refusal_during_capture(context)
    cdef uint64_t captures = possible_captures()
    cdef CUresult status = _wait_for_context(context, cu.cuCtxSynchronize)
    end_context_wait()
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
    tickets_clear(&found)
    return status


cdef void context_forget(Context* context) noexcept nogil:
    """Finish with a context whose work is over: one that is dead, or that its owner may destroy."""
    cdef SyncSet found
    timelines_of(context, &found)
    for point in found:
        point.timeline.lock.lock()
        if is_captured(point.timeline) and context.dead:
            retain(point.timeline)  # for good: the driver may yet report its graph's end
        if not is_captured(point.timeline) or context.dead:
            advance(point.timeline, <uint64_t>-1)
        destroy_events(point.timeline)
        point.timeline.lock.unlock()
    tickets_clear(&found)
    release(context.legacy)
    release(context.unknown_streams)


cdef void timeline_retire(Timeline* timeline) noexcept nogil:
    """Part a timeline from its stream, one of ours. A last fence answers for its sync points."""
    timeline_unlist(timeline)
    timeline.lock.lock()
    if timeline.references.load() > 1:
        _fence_locked(timeline, False)
    timeline.kind.store(FOREIGN)
    timeline.handle.store(NULL)  # it will be another stream's
    timeline.lock.unlock()


cdef bint _looks_idle(Timeline* timeline) noexcept nogil:
    cdef bint pushed
    cdef bint idle = True
    timeline.lock.lock()
    if timeline.kind.load() == OURS and timeline.completed.load() != <uint64_t>-1:
        idle = (enter(timeline.context, &pushed) == CUDA_SUCCESS
                and refuse_if_capturing(timeline.handle.load()) == CUDA_SUCCESS
                and cu.cuStreamQuery(timeline.handle.load()) != CUDA_ERROR_NOT_READY)
        leave(pushed)
    timeline.lock.unlock()
    return idle


cdef bint _context_looks_idle(Context* context) noexcept nogil:
    cdef SyncSet everything
    cdef SyncPoint point = point_now(context.unknown_streams)
    if known_finished(point):
        return True
    if fence(context.unknown_streams, False) == CUDA_ERROR_NOT_SUPPORTED:
        return not is_capture_expected()  # there is no telling, and a wait is better than a leak
    add_point(&everything, point)
    cdef bint idle = poll_all_briefly(&everything)
    tickets_clear(&everything)
    return idle


cdef bint looks_idle() noexcept nogil:
    """Whether every stream has drained: the time for driver calls that wait for them all."""
    cdef SyncSet found
    if host_functions.load() != 0:
        return False
    cdef bint idle = not any_capture_running()
    cdef CUstreamCaptureMode mode = relax()
    timelines_of(NULL, &found)
    for point in found:
        idle = idle and _looks_idle(point.timeline)
    for point in found:
        if idle and point.timeline == point.timeline.context.unknown_streams:
            idle = _context_looks_idle(point.timeline.context)
    tickets_clear(&found)
    unrelax(mode)
    return idle


cdef void add_point(SyncSet* points, SyncPoint point) noexcept nogil:
    cdef size_t index
    if known_finished(point):
        return
    for index in range(points.size()):
        if points[0][index].timeline == point.timeline:
            points[0][index].epoch = max(points[0][index].epoch, point.epoch)
            return
    retain(point.timeline)
    points.push_back(point)


cdef void tickets_clear(SyncSet* points) noexcept nogil:
    for point in points[0]:
        release(point.timeline)
    points.clear()


cdef bint poll_all(SyncSet* points) noexcept nogil:
    """Drop the sync points that have finished, and say whether all have."""
    cdef size_t index = points.size()
    while index:
        index -= 1
        if poll(points[0][index]):
            release(points[0][index].timeline)
            points[0][index] = points.back()
            points.pop_back()
    return points.empty()


cdef bint poll_all_briefly(SyncSet* points) noexcept nogil:
    """Like `poll_all`, allowing the microseconds that a new fence needs on an idle stream."""
    cdef int _attempt
    for _attempt in range(SETTLING_POLLS):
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


cdef void wait_unfenced(SyncSet* points) noexcept nogil:
    """Wait for just the sync points that polling would never show to have finished."""
    for point in points[0]:
        if needs_host_wait(point):
            host_wait(point)
