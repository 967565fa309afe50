"""Graph captures that cudamem has met, whoever began them.

A capturing stream gets a timeline of its own, whose sync points finish only when the graph and
every executable made from it are destroyed. So whatever a replay may touch is never reused before
then.
"""

from libc.stdint cimport UINT64_MAX
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex

from cudamem.driver.cuda cimport (
    CU_GRAPH_USER_OBJECT_MOVE,
    CU_STREAM_CAPTURE_STATUS_ACTIVE,
    CU_STREAM_CAPTURE_STATUS_NONE,
    CU_STREAM_LEGACY,
    CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
    CUDA_ERROR_INVALID_CONTEXT,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_SUCCESS,
    CUgraph,
    CUstreamCaptureStatus,
    CUuserObject,
)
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
    timeline_new,
    timeline_of_stream,
)
from cudamem.runtime.sync.release_queue cimport WaitPolicy, add_chore
from cudamem.runtime.sync.timeline cimport (
    add_point,
    end_captured,
    enter,
    known_finished,
    leave,
    point_now,
    poll_all,
    retain,
)
from cudamem.runtime.threads cimport step_aside, step_back


cdef cppclass Captures:
    mutex lock
    atomic[uint64_t] latest  # the serial of the newest timeline
    SyncSet graphs  # one for each timeline, which keeps it alive for `_graph_destroyed`

cdef Captures* _captures = new Captures()


cdef void _graph_destroyed(void* timeline) noexcept nogil:
    # Runs on a driver thread that may not call CUDA.
    end_captured(<Timeline*>timeline, UINT64_MAX)


cdef CUresult _watch(Timeline* timeline, CUgraph graph) noexcept nogil:
    cdef CUuserObject watcher = NULL
    cdef CUresult status = cu.cuUserObjectCreate(
        &watcher, timeline, _graph_destroyed, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    if status != CUDA_SUCCESS:
        _graph_destroyed(timeline)
        return status
    status = cu.cuGraphRetainUserObject(graph, watcher, 1, CU_GRAPH_USER_OBJECT_MOVE)
    if status != CUDA_SUCCESS:
        timeline.handle.store(NULL)  # so that it is not found again
        cu.cuUserObjectRelease(watcher, 1)
    return status


cdef Timeline* _find(CUstream handle, uint64_t capture_id) noexcept nogil:
    cdef size_t index = _captures.graphs.size()
    while index:
        index -= 1
        graph = _captures.graphs[index]
        if (graph.timeline.driver_id == capture_id and graph.timeline.handle.load() == handle
                and not known_finished(graph)):
            return graph.timeline
    return NULL


cdef CUresult _first_seen(
    Context* context, CUstream handle, uint64_t capture_id, CUgraph graph, Timeline** found
) noexcept nogil:
    # This may create a stream, and so wait for the device: not with the lock, or a needed GIL.
    state = step_aside()
    cdef CUresult status = add_probe(context, handle, capture_id)
    step_back(state)
    if status != CUDA_SUCCESS:
        return status
    _captures.lock.lock()
    cdef Timeline* timeline = _find(handle, capture_id)
    if timeline == NULL:
        poll_all(&_captures.graphs)  # a program may never synchronise through cudamem
        timeline = timeline_new(context, handle, CAPTURED, capture_id)
        _captures.latest.store(timeline.serial)
        _captures.graphs.push_back(SyncPoint(timeline, UINT64_MAX))
        status = _watch(timeline, graph)
    if status == CUDA_SUCCESS:
        found[0] = retain(timeline)
    _captures.lock.unlock()
    return status


cdef CUresult _capture_timeline(CUstream handle, Timeline** found) noexcept nogil:
    """A new reference to the timeline of a stream that is capturing."""
    cdef CUstreamCaptureStatus state
    cdef uint64_t capture_id = 0
    cdef CUgraph graph = NULL
    cdef bint pushed = False
    cdef CUresult status = cu.cuStreamGetCaptureInfo(
        handle, &state, &capture_id, &graph, NULL, NULL)
    if status != CUDA_SUCCESS:
        return status
    if state != CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED

    _captures.lock.lock()
    cdef Timeline* timeline = _find(handle, capture_id)
    if timeline != NULL:
        found[0] = retain(timeline)
    _captures.lock.unlock()
    if timeline != NULL:
        return CUDA_SUCCESS
    cdef Context* context = context_of_stream(handle)
    status = CUDA_ERROR_INVALID_CONTEXT if context == NULL else enter(context, &pushed)
    if status == CUDA_SUCCESS:
        status = _first_seen(context, handle, capture_id, graph, found)
    leave(pushed)
    return status


cdef CUresult timeline_of_handle(
    Context* context, CUstream handle, Timeline** found
) noexcept nogil:
    """A new reference to the timeline that work queued on a raw handle now belongs to.

    `context` places the default streams.
    """
    cdef CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE
    cdef unsigned long long stream_id = 0
    cdef bint pushed
    if handle == NULL or handle == CU_STREAM_LEGACY:
        found[0] = retain(context.legacy)
        return CUDA_SUCCESS
    cdef CUresult status = enter(context, &pushed)
    if status == CUDA_SUCCESS:  # this comes first: nearly any other question ruins a capture
        status = cu.cuStreamIsCapturing(handle, &capture)
    if status == CUDA_SUCCESS and capture != CU_STREAM_CAPTURE_STATUS_NONE:
        status = _capture_timeline(handle, found)
    elif status == CUDA_SUCCESS:
        # Handles are reused, and the per-thread one differs by thread. Ids tell them apart.
        status = cu.cuStreamGetId(handle, &stream_id)
        if status == CUDA_SUCCESS:
            found[0] = timeline_of_stream(handle, stream_id)
            status = CUDA_ERROR_INVALID_CONTEXT if found[0] == NULL else CUDA_SUCCESS
    leave(pushed)
    return status


cdef void finish_capture(uint64_t capture_id) noexcept nogil:
    """Free a capture's memory, for a caller who knows that its work will never run again.

    The driver says so too, but only after the graph has been destroyed, and in its own time.
    """
    if capture_is_running(capture_id):
        return
    _captures.lock.lock()
    for graph in _captures.graphs:
        if graph.timeline.driver_id == capture_id:
            end_captured(graph.timeline, UINT64_MAX - 1)  # the last epoch is `_graph_destroyed`'s
    _captures.lock.unlock()


cdef uint64_t latest_capture() noexcept nogil:
    return _captures.latest.load()


cdef void add_running_captures(
    Context* context, CUstream handle, uint64_t after, SyncSet* points
) noexcept nogil:
    """Add a sync point for each capture running on `handle`, or on any stream if that is NULL.

    Those that had been met when `latest_capture` gave `after` are left out.
    """
    if not any_capture_running():
        return
    _captures.lock.lock()
    for graph in _captures.graphs:
        if (graph.timeline.context == context and graph.timeline.serial > after
                and (handle == NULL or graph.timeline.handle.load() == handle)
                and capture_is_running(graph.timeline.driver_id)):
            add_point(points, point_now(graph.timeline))
    _captures.lock.unlock()


cdef void _forget_destroyed(WaitPolicy policy) noexcept:
    if _captures.lock.try_lock():
        poll_all(&_captures.graphs)
        _captures.lock.unlock()
    release_ended_probes()


add_chore(_forget_destroyed)
