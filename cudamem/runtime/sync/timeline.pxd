from libc.stdint cimport uint64_t
from libcpp.atomic cimport memory_order

from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.runtime.sync.registry cimport CAPTURED, Context, SyncPoint, SyncSet, Timeline


cdef enum Activity:
    IDLE
    MAYBE_IDLE  # our own streams are, but there is no way to ask about other libraries'
    BUSY

cdef Timeline* host_function_timeline  # of the running one; only its own thread may look

cdef void advance(Timeline*, uint64_t epoch) noexcept nogil
cdef void outlast(Timeline* captured, SyncPoint earlier) noexcept nogil
cdef void end_captured(Timeline*, uint64_t epoch) noexcept nogil
cdef void timeline_retire(Timeline*) noexcept nogil
cdef CUresult fence(Timeline*) noexcept nogil
cdef CUresult fence_without_handle(Timeline*) noexcept nogil
cdef CUresult fence_foreign(Timeline*) noexcept nogil
cdef bint poll(SyncPoint) noexcept nogil
cdef bint needs_host_wait(SyncPoint) noexcept nogil
cdef CUresult host_wait(SyncPoint) noexcept nogil
cdef CUresult stream_wait(Timeline* waiter, CUstream, SyncPoint) noexcept nogil
cdef CUresult stream_synchronize(Timeline*, CUstream) noexcept nogil
cdef CUresult context_synchronize(Context*) noexcept nogil
cdef CUresult synchronize_all() noexcept nogil
cdef void context_forget(Context*) noexcept nogil
cdef Activity device_activity() noexcept nogil

cdef void add_point(SyncSet*, SyncPoint) noexcept nogil
cdef bint poll_all(SyncSet*) noexcept nogil
cdef bint poll_all_briefly(SyncSet*) noexcept nogil
cdef CUresult wait_all(SyncSet*) noexcept nogil
cdef void wait_unfenceable(SyncSet*) noexcept nogil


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
