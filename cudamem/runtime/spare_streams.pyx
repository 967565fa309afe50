"""Where our own streams come from and go to.

Destroying a stream can crash a driver that other threads are calling, and creating one can wait
for the device. So each primary context keeps its last few closed streams as spares, and hands one
out again if it proves idle. Only the handle is reused: its timeline ends as if it were destroyed.
"""

from libc.stdint cimport uint64_t
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport (
    CU_STREAM_CAPTURE_STATUS_NONE,
    CUDA_SUCCESS,
    CUstream,
    CUstreamCaptureMode,
    CUstreamCaptureStatus,
)
from cudamem.driver.loader cimport check, cu, require_driver, warn
from cudamem.runtime.device cimport add_reset_hook
from cudamem.runtime.sync.capture_probe cimport drop_spare_probes
from cudamem.runtime.sync.registry cimport OURS, timeline_new
from cudamem.runtime.sync.release_queue cimport WaitPolicy, add_chore
from cudamem.runtime.sync.timeline cimport (
    enter,
    leave,
    refuse_if_capturing,
    relax,
    release,
    timeline_retire,
    unrelax,
)
from cudamem.runtime.threads cimport destroy_stream, in_host_function

cdef enum:
    SPARES = 8  # for each context; more would share the default eight hardware queues

cdef struct Spare:
    Context* context
    StreamOptions options
    CUstream handle
    uint64_t driver_id

cdef struct Postponed:
    Timeline* timeline
    StreamOptions options

cdef cppclass Spares:
    mutex lock  # never held over a driver call
    vector[Spare] items  # oldest first

cdef Spares* _spares = new Spares()
cdef vector[Postponed] _postponed  # guarded by the GIL


cdef bint _take(Context* context, StreamOptions* options, Spare* found) noexcept nogil:
    """Take the oldest spare. A NULL `context` or `options` matches any."""
    cdef size_t index
    cdef bint taken = False
    _spares.lock.lock()
    for index in range(_spares.items.size()):
        found[0] = _spares.items[index]
        taken = ((context == NULL or found.context == context)
                 and (options == NULL
                      or (found.options.flags == options.flags
                          and found.options.priority == options.priority)))
        if taken:
            _spares.items.erase(_spares.items.begin() + index)
            break
    _spares.lock.unlock()
    return taken


cdef CUresult _destroy(Spare spare) noexcept nogil:
    cdef bint pushed
    cdef CUresult status = enter(spare.context, &pushed)
    if status == CUDA_SUCCESS:
        status = destroy_stream(spare.handle)
    leave(pushed)
    return status


cdef CUresult _keep(Spare spare) noexcept nogil:
    cdef size_t count = 0
    _spares.lock.lock()
    _spares.items.push_back(spare)
    for other in _spares.items:
        count += other.context == spare.context
    _spares.lock.unlock()
    if count > SPARES and _take(spare.context, NULL, &spare):
        return _destroy(spare)
    return CUDA_SUCCESS


cdef bint _is_idle(CUstream handle) noexcept nogil:
    cdef CUstreamCaptureMode mode = relax()
    cdef bint idle = (refuse_if_capturing(handle) == CUDA_SUCCESS
                      and cu.cuStreamQuery(handle) == CUDA_SUCCESS)
    unrelax(mode)
    return idle


cdef bint _take_idle(Context* context, StreamOptions options, Spare* found) noexcept nogil:
    cdef vector[Spare] busy
    cdef bint idle = False
    while not idle and _take(context, &options, found):
        idle = _is_idle(found.handle)
        if not idle:
            busy.push_back(found[0])
    for spare in busy:
        _keep(spare)
    return idle


cdef CUresult _create(StreamOptions options, Spare* made) noexcept nogil:
    cdef unsigned long long driver_id = 0
    cdef CUresult status = cu.cuStreamCreateWithPriority(&made.handle, options.flags,
                                                         options.priority)
    if status == CUDA_SUCCESS:
        status = cu.cuStreamGetId(made.handle, &driver_id)
        if status != CUDA_SUCCESS:
            destroy_stream(made.handle)
    made.driver_id = driver_id
    return status


cdef CUresult open_stream(Context* context, StreamOptions options, Timeline** made) noexcept nogil:
    """Make the timeline of a stream that is new, or as good as new."""
    cdef Spare stream
    cdef bint pushed
    cdef CUresult status = enter(context, &pushed)
    if status == CUDA_SUCCESS and not _take_idle(context, options, &stream):
        status = _create(options, &stream)
    leave(pushed)
    if status == CUDA_SUCCESS:
        made[0] = timeline_new(context, stream.handle, OURS, stream.driver_id)
    return status


cdef bint _is_capturing(Timeline* timeline) noexcept nogil:
    cdef CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE
    cdef bint pushed
    if enter(timeline.context, &pushed) == CUDA_SUCCESS:
        cu.cuStreamIsCapturing(timeline.handle.load(), &capture)
    leave(pushed)
    return capture != CU_STREAM_CAPTURE_STATUS_NONE


cdef void close_stream(Timeline* timeline, StreamOptions options) noexcept:
    """Let go of what `open_stream` made. It does not wait."""
    cdef Spare spare = Spare(timeline.context, options, timeline.handle.load(), timeline.driver_id)
    cdef CUresult status
    # Within a capture, streams are told apart by handle, so this one's must not be reused yet.
    if in_host_function() or _is_capturing(timeline):
        _postponed.push_back(Postponed(timeline, options))
        return
    with nogil:
        timeline_retire(timeline)
        release(timeline)
        # A borrowed context's owner may destroy it as soon as we have let go.
        if spare.context.primary == spare.context and not spare.context.dead:
            status = _keep(spare)
        else:
            status = _destroy(spare)
    warn(status, "destroying a stream")


cdef void _close_postponed(WaitPolicy policy) noexcept:
    cdef vector[Postponed] entries
    entries.swap(_postponed)
    for entry in entries:
        close_stream(entry.timeline, entry.options)


cdef CUresult _drop_spares(Context* context) noexcept nogil:
    """Destroy the spares of `context`, or of all if it is NULL. A failure only forgets them."""
    cdef Spare spare
    cdef CUresult status, result = CUDA_SUCCESS
    while _take(context, NULL, &spare):
        status = _destroy(spare)
        if status != CUDA_SUCCESS:
            result = status
    return result


cdef int _forget_spares(Context* dead) except -1:
    _drop_spares(dead)
    return 0


def drop_spares():
    """Destroy every spare stream, as a test must before it counts the live ones."""
    cdef CUresult status
    require_driver()
    with nogil:
        drop_spare_probes()
        status = _drop_spares(NULL)
    check(status, "destroying spare streams")


add_chore(_close_postponed)
add_reset_hook(_forget_spares)
