"""Graph captures that cudamem has seen, whoever began them.

A capturing stream gets a timeline of its own, whose sync points finish only when the graph and
every executable made from it are destroyed. So whatever a replay may touch is never reused before
then.
"""

from libc.stdint cimport UINT64_MAX
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex

from cudamem.driver.capturing cimport CAPTURING, capture_state
from cudamem.driver.cuda cimport (
    CU_GRAPH_USER_OBJECT_MOVE,
    CU_STREAM_CAPTURE_STATUS_ACTIVE,
    CU_STREAM_LEGACY,
    CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
    CUDA_ERROR_INVALID_CONTEXT,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_SUCCESS,
    CUgraph,
    CUstreamCaptureStatus,
    CUuserObject,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked, try_locked
from cudamem.driver.loader cimport cu
from cudamem.runtime.sync.capture_probe cimport (
    add_probe,
    any_capture_running,
    capture_is_running,
    release_ended_probes,
)
from cudamem.runtime.sync.registry cimport (
    CAPTURED,
    SyncPoint,
    context_of_stream,
    enter_context,
    release_timeline,
    retain_timeline,
    timeline_new,
    timeline_of_stream,
)
from cudamem.runtime.sync.timeline cimport (
    add_point,
    end_captured,
    known_finished,
    point_now,
    poll_all,
)


cdef cppclass Captures:
    mutex lock
    atomic[uint64_t] latest  # the serial of the newest timeline
    SyncSet graphs  # one for each timeline, which keeps it alive for `_graph_destroyed`

cdef Captures* _captures = new Captures()


cdef void _graph_destroyed(void* timeline) noexcept nogil:
    # Runs on a driver thread that may not call CUDA.
    end_captured(<Timeline*>timeline, UINT64_MAX)


cdef CUresult _follow_graph(Timeline* timeline, CUgraph graph) noexcept nogil:
    cdef CUuserObject user_object = NULL
    cdef CUresult status = cu.cuUserObjectCreate(
        &user_object, timeline, _graph_destroyed, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    if status != CUDA_SUCCESS:
        _graph_destroyed(timeline)
        return status
    status = cu.cuGraphRetainUserObject(graph, user_object, 1, CU_GRAPH_USER_OBJECT_MOVE)
    if status != CUDA_SUCCESS:
        timeline.handle.store(NULL)  # so that it is not found again
        cu.cuUserObjectRelease(user_object, 1)
    return status


cdef Timeline* _find(CUstream handle, uint64_t capture_id) noexcept nogil:
    """A new reference to a capture's timeline, or NULL. The lock is held."""
    cdef size_t index = _captures.graphs.size()
    while index:
        index -= 1
        graph = _captures.graphs[index]
        if (graph.timeline.driver_id == capture_id and graph.timeline.handle.load() == handle
                and not known_finished(graph)):
            return retain_timeline(graph.timeline)
    return NULL


cdef Timeline* _find_known(CUstream handle, uint64_t capture_id) noexcept nogil:
    cdef ScopeGuard _lock = locked(_captures.lock)
    return _find(handle, capture_id)


cdef CUresult _add_capture(
    Context* context, CUstream handle, uint64_t capture_id, CUgraph graph, Timeline** found
) noexcept nogil:
    cdef ScopeGuard _lock = locked(_captures.lock)
    found[0] = _find(handle, capture_id)
    if found[0] != NULL:  # another thread got here first
        return CUDA_SUCCESS
    poll_all(&_captures.graphs)  # a program may never synchronise through cudamem
    cdef Timeline* timeline = timeline_new(context, handle, CAPTURED, capture_id)
    _captures.latest.store(timeline.serial)
    _captures.graphs.adopt(SyncPoint(timeline, UINT64_MAX))
    cdef CUresult status = _follow_graph(timeline, graph)
    if status == CUDA_SUCCESS:
        found[0] = retain_timeline(timeline)
    return status


cdef CUresult _capture_timeline(CUstream handle, Timeline** found) noexcept nogil:
    """A new reference to the timeline of a stream that is capturing."""
    cdef CUstreamCaptureStatus state
    cdef uint64_t capture_id = 0
    cdef CUgraph graph = NULL
    cdef CUresult status = cu.cuStreamGetCaptureInfo(
        handle, &state, &capture_id, &graph, NULL, NULL)
    if status != CUDA_SUCCESS:
        return status
    if state != CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    found[0] = _find_known(handle, capture_id)
    if found[0] != NULL:
        return CUDA_SUCCESS
    cdef Context* context = context_of_stream(handle)
    if context == NULL:
        return CUDA_ERROR_INVALID_CONTEXT
    cdef ContextGuard entered = enter_context(context)
    return (entered.status or add_probe(context, handle, capture_id)
            or _add_capture(context, handle, capture_id, graph, found))


cdef CUresult timeline_of_handle(
    Context* context, CUstream handle, Timeline** found
) noexcept nogil:
    """A new reference to the timeline that work queued on a raw handle now belongs to.

    `context` places the default streams.
    """
    cdef unsigned long long stream_id = 0
    if handle == NULL or handle == CU_STREAM_LEGACY:
        found[0] = retain_timeline(context.legacy)
        return CUDA_SUCCESS
    cdef ContextGuard entered = enter_context(context)
    cdef CUresult status = entered.status or capture_state(handle)
    if status == CAPTURING:
        return _capture_timeline(handle, found)
    # Handles are reused, and the per-thread one differs by thread. Ids tell them apart.
    status = status or cu.cuStreamGetId(handle, &stream_id)
    if status != CUDA_SUCCESS:
        return status
    found[0] = timeline_of_stream(handle, stream_id)
    return CUDA_ERROR_INVALID_CONTEXT if found[0] == NULL else CUDA_SUCCESS


cdef CUresult notice_capture(Context* context, CUstream handle) noexcept nogil:
    """Start following the capture on a stream, so that no later call ruins it."""
    cdef Timeline* timeline = NULL
    cdef CUresult status = timeline_of_handle(context, handle, &timeline)
    release_timeline(timeline)
    return status


cdef void finish_capture(uint64_t capture_id) noexcept nogil:
    """Free a capture's memory, for a caller who knows that its work will never run again.

    The driver says so too, but only after the graph has been destroyed, and in its own time.
    """
    if capture_is_running(capture_id):
        return
    cdef ScopeGuard _lock = locked(_captures.lock)
    for graph in _captures.graphs:
        if graph.timeline.driver_id == capture_id:
            end_captured(graph.timeline, UINT64_MAX - 1)  # the last epoch is `_graph_destroyed`'s


cdef uint64_t latest_capture() noexcept nogil:
    return _captures.latest.load()


cdef void add_running_captures(
    Context* context, CUstream handle, uint64_t after, SyncSet* points
) noexcept nogil:
    """Add a sync point for each capture running on `handle`, or on any stream if that is NULL.

    Those that had been seen when `latest_capture` gave `after` are left out.
    """
    if not any_capture_running():
        return
    cdef ScopeGuard _lock = locked(_captures.lock)
    for graph in _captures.graphs:
        if (graph.timeline.context == context and graph.timeline.serial > after
                and (handle == NULL or graph.timeline.handle.load() == handle)
                and capture_is_running(graph.timeline.driver_id)):
            add_point(points, point_now(graph.timeline))


cdef void forget_destroyed_graphs() noexcept nogil:
    release_ended_probes()
    cdef ScopeGuard lock = try_locked(_captures.lock)
    if lock.active():
        poll_all(&_captures.graphs)
