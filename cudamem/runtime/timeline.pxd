from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic, memory_order
from libcpp.deque cimport deque
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport (
    CU_STREAM_CAPTURE_MODE_RELAXED,
    CUDA_SUCCESS,
    CUcontext,
    CUdevice,
    CUevent,
    CUresult,
    CUstream,
    CUstreamCaptureMode,
)
from cudamem.driver.loader cimport cu


cdef enum Reach:
    OURS  # we may record on the stream at any time
    FOREIGN  # only during a call that brings its handle; otherwise the whole context is fenced
    CAPTURED  # the work runs whenever its graph is replayed, and is over when the graph is gone


cdef struct Fence:
    uint64_t epoch
    CUevent event


cdef cppclass Timeline:
    Context* context
    CUstream handle
    Reach reach
    bint immortal
    uint64_t serial  # never reused, unlike addresses and handles
    uint64_t driver_id  # of the stream, or of the capture
    atomic[long] references
    atomic[uint64_t] epoch  # the open one
    atomic[uint64_t] completed  # every epoch up to this one is known to have finished
    atomic[bint] unfenced  # the open epoch has tickets
    atomic[int] eager  # operations left that fence at once
    mutex lock
    deque[Fence] fences
    vector[CUevent] spare_events
    uint64_t awaited_serial  # the last ticket that this stream was made to wait for
    uint64_t awaited_epoch


cdef struct Context:
    CUcontext handle
    CUdevice device
    int ordinal
    int numa_node
    size_t total_memory
    Context* primary  # of the same device; itself, unless this one is borrowed
    Timeline* legacy
    Timeline* anywhere  # work on streams that we were never told of


cdef struct Ticket:
    Timeline* timeline
    uint64_t epoch

# Holds a reference to each timeline: fill with `tickets_add` and empty with `tickets_clear`.
ctypedef vector[Ticket] Tickets


cdef Timeline* timeline_new(Context*, CUstream, Reach, uint64_t driver_id) noexcept nogil
cdef Timeline* timeline_of_stream(CUstream, uint64_t driver_id) noexcept nogil
cdef Context* context_of_stream(CUstream) noexcept nogil
cdef void timeline_destroy(Timeline*) noexcept nogil
cdef CUresult timeline_destroy_stream(Timeline*) noexcept nogil
cdef void timelines_of(Context*, Tickets* found) noexcept nogil

cdef CUresult fence(Timeline*, bint handle_in_hand) noexcept nogil
cdef bint poll(Ticket) noexcept nogil
cdef CUresult host_wait(Ticket) noexcept nogil
cdef CUresult stream_wait(Timeline* waiter, CUstream, Ticket) noexcept nogil
cdef CUresult stream_synchronize(Timeline*, CUstream) noexcept nogil
cdef CUresult context_synchronize(Context*) noexcept nogil
cdef CUresult synchronize_all() noexcept nogil
cdef void context_forget(Context*) noexcept nogil
cdef bint looks_idle() noexcept nogil

cdef void tickets_add(Tickets*, Ticket) noexcept nogil
cdef void tickets_clear(Tickets*) noexcept nogil
cdef bint tickets_poll(Tickets*) noexcept nogil
cdef bint tickets_settle(Tickets*) noexcept nogil
cdef CUresult tickets_wait(Tickets*) noexcept nogil


cdef inline Timeline* retain(Timeline* timeline) noexcept nogil:
    if not timeline.immortal:
        timeline.references.fetch_add(1)
    return timeline


cdef inline void release(Timeline* timeline) noexcept nogil:
    if timeline != NULL and not timeline.immortal and timeline.references.fetch_sub(1) == 1:
        timeline_destroy(timeline)


cdef inline Ticket ticket_now(Timeline* timeline) noexcept nogil:
    """A ticket for everything queued so far. It costs no driver call."""
    timeline.unfenced.store(True, memory_order.memory_order_relaxed)
    return Ticket(timeline, timeline.epoch.load())


cdef inline bint known_finished(Ticket ticket) noexcept nogil:
    return ticket.epoch <= ticket.timeline.completed.load()


cdef inline CUresult enter(Context* context, bint* pushed) noexcept nogil:
    """Make `context` current until `leave`, which must follow whatever the status."""
    cdef CUcontext current = NULL
    cdef CUresult status = cu.cuCtxGetCurrent(&current)
    pushed[0] = False
    if status != CUDA_SUCCESS or current == context.handle:
        return status
    # No context at all already means device 0, so that one can stay.
    if current == NULL and context.ordinal == 0 and context.primary == context:
        return cu.cuCtxSetCurrent(context.handle)
    status = cu.cuCtxPushCurrent(context.handle)
    pushed[0] = status == CUDA_SUCCESS
    return status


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
