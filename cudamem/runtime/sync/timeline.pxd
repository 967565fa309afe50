from libc.stdint cimport uint64_t
from libcpp.atomic cimport memory_order

from cudamem.driver.cuda cimport (
    CU_STREAM_CAPTURE_MODE_RELAXED,
    CUDA_SUCCESS,
    CUcontext,
    CUresult,
    CUstream,
    CUstreamCaptureMode,
)
from cudamem.driver.loader cimport cu
from cudamem.runtime.sync.registry cimport (
    CAPTURED,
    Context,
    SyncPoint,
    SyncSet,
    Timeline,
    timeline_destroy,
)


cdef extern from "cuda.h":
    const CUresult CUDA_ERROR_NOT_PERMITTED

cdef struct Visit:
    CUstreamCaptureMode mode
    bint pushed

cdef Timeline* host_function_timeline  # of the running one; only its own thread may look

cdef CUresult switch_to(Context*, bint* pushed) noexcept nogil
cdef CUresult refuse_if_capturing(CUstream) noexcept nogil
cdef void advance(Timeline*, uint64_t epoch) noexcept nogil
cdef void outlast(Timeline* captured, SyncPoint earlier) noexcept nogil
cdef void end_captured(Timeline*, uint64_t epoch) noexcept nogil
cdef void timeline_retire(Timeline*) noexcept nogil
cdef CUresult fence(Timeline*, bint caller_has_handle) noexcept nogil
cdef CUresult fence_foreign(Timeline*) noexcept nogil
cdef bint poll(SyncPoint) noexcept nogil
cdef bint needs_host_wait(SyncPoint) noexcept nogil
cdef CUresult host_wait(SyncPoint) noexcept nogil
cdef CUresult stream_wait(Timeline* waiter, CUstream, SyncPoint) noexcept nogil
cdef CUresult stream_synchronize(Timeline*, CUstream) noexcept nogil
cdef CUresult context_synchronize(Context*) noexcept nogil
cdef CUresult synchronize_all() noexcept nogil
cdef void context_forget(Context*) noexcept nogil
cdef bint looks_idle() noexcept nogil

cdef void add_point(SyncSet*, SyncPoint) noexcept nogil
cdef void tickets_clear(SyncSet*) noexcept nogil
cdef bint poll_all(SyncSet*) noexcept nogil
cdef bint poll_all_briefly(SyncSet*) noexcept nogil
cdef CUresult wait_all(SyncSet*) noexcept nogil
cdef void wait_unfenced(SyncSet*) noexcept nogil


cdef inline Timeline* retain(Timeline* timeline) noexcept nogil:
    if not timeline.immortal:
        timeline.references.fetch_add(1)
    return timeline


cdef inline void release(Timeline* timeline) noexcept nogil:
    if timeline != NULL and not timeline.immortal and timeline.references.fetch_sub(1) == 1:
        timeline_destroy(timeline)


cdef inline bint is_captured(Timeline* timeline) noexcept nogil:
    return timeline.kind.load() == CAPTURED


cdef inline SyncPoint point_now(Timeline* timeline) noexcept nogil:
    """A sync point for everything queued so far. It costs no driver call."""
    timeline.unfenced.store(True, memory_order.memory_order_relaxed)
    return SyncPoint(timeline, timeline.epoch.load())


cdef inline SyncPoint close_epoch(Timeline* timeline) noexcept nogil:
    """Like `point_now`, for a caller that will `advance` to the point by itself."""
    return SyncPoint(timeline, timeline.epoch.fetch_add(1))


cdef inline bint known_finished(SyncPoint point) noexcept nogil:
    return point.epoch <= point.timeline.completed.load()


cdef inline CUresult enter(Context* context, bint* pushed) noexcept nogil:
    """Make `context` current until `leave`, which must follow whatever the status."""
    cdef unsigned long long current = 0
    pushed[0] = False
    if cu.cuCtxGetId(NULL, &current) == CUDA_SUCCESS and current == context.driver_id:
        return CUDA_SUCCESS
    return switch_to(context, pushed)


cdef inline void leave(bint pushed) noexcept nogil:
    cdef CUcontext popped
    if pushed:
        cu.cuCtxPopCurrent(&popped)


cdef inline CUstreamCaptureMode relax() noexcept nogil:
    """Allow this thread the calls that would ruin somebody's capture, until `unrelax`."""
    cdef CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED
    cu.cuThreadExchangeStreamCaptureMode(&mode)
    return mode


cdef inline void unrelax(CUstreamCaptureMode mode) noexcept nogil:
    cu.cuThreadExchangeStreamCaptureMode(&mode)


cdef inline CUresult enter_relaxed(Context* context, Visit* visit) noexcept nogil:
    """Both `relax` and `enter`, until `leave_relaxed`, which must follow whatever the status."""
    visit.mode = relax()
    return enter(context, &visit.pushed)


cdef inline void leave_relaxed(Visit visit) noexcept nogil:
    leave(visit.pushed)
    unrelax(visit.mode)
