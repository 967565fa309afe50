from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.deque cimport deque
from libcpp.mutex cimport mutex
from libcpp.utility cimport move
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUDA_SUCCESS, CUcontext, CUdevice, CUevent, CUstream
from cudamem.driver.guards cimport ContextGuard, relax_capture_mode
from cudamem.driver.loader cimport cu


cdef enum TimelineKind:
    OURS  # we may record on the stream at any time
    FOREIGN  # only during a call that brings its handle; otherwise the whole context is fenced
    CAPTURED  # the work runs whenever its graph is replayed, and is over when the graph is gone


cdef struct Fence:
    uint64_t epoch
    CUevent event


cdef cppclass Timeline:
    Context* context
    atomic[CUstream] handle  # these two change when one of our streams is closed
    atomic[TimelineKind] kind
    bint immortal
    atomic[bint] context_fences_only  # never by an event on its own stream
    uint64_t serial  # never reused, unlike addresses and handles
    uint64_t driver_id  # of the stream, or of the capture
    atomic[long] references
    void (*destroy)(Timeline*) noexcept nogil  # for `release_timeline`, which is C++
    atomic[uint64_t] epoch  # the open one
    atomic[uint64_t] completed  # every epoch up to this one is known to have finished
    atomic[bint] unfenced  # the open epoch has sync points
    atomic[int] eager_fences  # operations left that fence at once
    mutex lock
    deque[Fence] fences
    vector[CUevent] spare_events
    atomic[uint64_t] awaited_serial  # the last sync point that this stream was made to wait for
    atomic[uint64_t] awaited_epoch
    # A capture may take memory that earlier work still uses. Then it is over only when that is too.
    Timeline* earlier
    uint64_t earlier_epoch
    atomic[uint64_t] graph_ended_at  # becomes `completed` once `earlier` has finished


cdef struct Context:
    atomic[CUcontext] handle  # NULL until it is open
    unsigned long long driver_id  # which a reset changes, unlike the handle
    bint dead  # it was reset, and every handle made in it is stale
    CUdevice device
    int ordinal
    int numa_node
    size_t total_memory
    Context* primary  # of the same device; itself, unless this one is borrowed
    Context* successor  # of a dead one
    Timeline* legacy
    Timeline* unknown_streams  # work on streams that we were never told of
    uint64_t captures_ruled_out  # see capture_probe.pyx
    Py_ssize_t host_views  # arrays over memory that a reset would unmap


cdef struct SyncPoint:
    Timeline* timeline
    uint64_t epoch


cdef extern from "cudamem/sync_set.hpp" namespace "cudamem" nogil:
    void release_timeline(Timeline*)

    cdef cppclass SyncList[Point]:
        bint empty()
        size_t size()
        Point* begin()
        Point* end()
        Point& back()
        Point& operator[](size_t)
        void swap(SyncList[Point]&)
        void adopt(Point)
        void erase(size_t)
        void clear()

# At most one point of each timeline, which it keeps alive. Fill it with `add_point`.
ctypedef SyncList[SyncPoint] SyncSet


cdef int reset_count  # from 1; one more for each context that has died
cdef bint check_for_reset  # cached allocations also ask the driver about resets
cdef mutex* resetting  # held by a reset, and by background threads while they use handles

cdef void context_died(Context*) noexcept nogil
cdef bint context_is_alive(Context*) noexcept nogil
cdef ContextGuard switch_context(Context*) noexcept nogil

cdef Timeline* timeline_new(Context*, CUstream, TimelineKind, uint64_t driver_id) noexcept nogil
cdef Timeline* timeline_of_stream(CUstream, uint64_t driver_id) noexcept nogil
cdef Context* context_of_stream(CUstream) noexcept nogil
cdef void timeline_unlist(Timeline*) noexcept nogil
cdef void timeline_remove(Timeline*) noexcept nogil
cdef void destroy_events(Timeline*) noexcept nogil
cdef void timelines_of(Context*, SyncSet* found) noexcept nogil


cdef inline Timeline* retain_timeline(Timeline* timeline) noexcept nogil:
    if not timeline.immortal:
        timeline.references.fetch_add(1)
    return timeline


cdef inline ContextGuard enter_context(Context* context) noexcept nogil:
    """Make `context` current. It fails if the device has been reset."""
    cdef unsigned long long current = 0
    if cu.cuCtxGetId(NULL, &current) == CUDA_SUCCESS and current == context.driver_id:
        return ContextGuard(CUDA_SUCCESS)
    return switch_context(context)


cdef inline ContextGuard enter_relaxed(Context* context) noexcept nogil:
    """Both `enter_context` and `relax_capture_mode`."""
    cdef ContextGuard entered = enter_context(context)
    entered.capture_mode = relax_capture_mode()
    return move(entered)
