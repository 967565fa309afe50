"""Where our own streams come from and go to.

Destroying a stream can crash a driver that other threads are calling, and creating one can wait
for the device. So each primary context keeps its last few closed streams as spares, and hands one
out again if it proves idle. Only the handle is reused: its timeline ends as if it were destroyed.
"""

cimport cython
from libc.stdint cimport uint64_t
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudamem.driver.capturing cimport CAPTURING, NOT_CAPTURING, capture_state
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUstream
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked, relax_capture_mode
from cudamem.driver.loader cimport check, cu, require_driver, warn
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.sync.capture_probe cimport drop_spare_probes
from cudamem.runtime.sync.registry cimport OURS, enter_context, release_timeline, timeline_new
from cudamem.runtime.sync.release_queue cimport NEXT_HOUSEKEEPING, Release, defer
from cudamem.runtime.sync.timeline cimport timeline_retire
from cudamem.runtime.threads cimport destroy_stream, in_host_function

cdef enum:
    SPARES = 8  # for each context; more would share the default eight hardware queues

cdef struct Spare:
    Context* context
    StreamOptions options
    CUstream handle
    uint64_t driver_id

cdef cppclass Spares:
    mutex lock  # never held over a driver call
    vector[Spare] items  # oldest first

cdef Spares* _spares = new Spares()


cdef bint _take(Context* context, StreamOptions* options, Spare* found) noexcept nogil:
    """Take the oldest spare. A NULL `context` or `options` matches any."""
    cdef ScopeGuard _lock = locked(_spares.lock)
    cdef size_t index
    for index in range(_spares.items.size()):
        found[0] = _spares.items[index]
        if (context == NULL or found.context == context) and (
                options == NULL or (found.options.flags == options.flags
                                    and found.options.priority == options.priority)):
            _spares.items.erase(_spares.items.begin() + index)
            return True
    return False


cdef CUresult _destroy(Spare spare) noexcept nogil:
    cdef ContextGuard entered = enter_context(spare.context)
    return entered.status or destroy_stream(spare.handle)


cdef size_t _add(Spare spare) noexcept nogil:
    """Returns how many spares its context now has."""
    cdef ScopeGuard _lock = locked(_spares.lock)
    cdef size_t count = 0
    _spares.items.push_back(spare)
    for other in _spares.items:
        count += other.context == spare.context
    return count


cdef CUresult _keep(Spare spare) noexcept nogil:
    if _add(spare) > SPARES and _take(spare.context, NULL, &spare):
        return _destroy(spare)
    return CUDA_SUCCESS


cdef bint _is_idle(CUstream handle) noexcept nogil:
    cdef ScopeGuard _relaxed = relax_capture_mode()
    return capture_state(handle) == NOT_CAPTURING and cu.cuStreamQuery(handle) == CUDA_SUCCESS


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
    cdef ContextGuard entered = enter_context(context)
    cdef CUresult status = entered.status
    if status == CUDA_SUCCESS and not _take_idle(context, options, &stream):
        status = _create(options, &stream)
    if status == CUDA_SUCCESS:
        made[0] = timeline_new(context, stream.handle, OURS, stream.driver_id)
    return status


cdef bint _is_capturing(Timeline* timeline) noexcept nogil:
    cdef ContextGuard entered = enter_context(timeline.context)
    return entered.status == CUDA_SUCCESS and capture_state(timeline.handle.load()) == CAPTURING


cdef bint _try_to_close(Timeline* timeline, StreamOptions options) noexcept:
    cdef Spare spare = Spare(timeline.context, options, timeline.handle.load(), timeline.driver_id)
    cdef CUresult status
    # Within a capture, streams are told apart by handle, so this one's must not be reused yet.
    if in_host_function() or _is_capturing(timeline):
        return False
    with nogil:
        timeline_retire(timeline)
        release_timeline(timeline)
        # A borrowed context's owner may destroy it as soon as we have let go.
        if spare.context.primary == spare.context and not spare.context.dead:
            status = _keep(spare)
        else:
            status = _destroy(spare)
    warn(status, "destroying a stream")
    return True


@cython.final
@cython.internal
cdef class StreamRelease(Release):
    cdef Timeline* timeline
    cdef StreamOptions options

    cdef bint run(self) except -1:
        return _try_to_close(self.timeline, self.options)


cdef void close_stream(Timeline* timeline, StreamOptions options) noexcept:
    """Let go of what `open_stream` made. It does not wait."""
    if _try_to_close(timeline, options):
        return
    cdef StreamRelease item = StreamRelease.__new__(StreamRelease)
    item.timeline, item.options, item.condition = timeline, options, NEXT_HOUSEKEEPING
    defer(item, NULL)


cdef CUresult drop_spare_streams(Context* context) noexcept nogil:
    """Destroy the spares of `context`, or of all if it is NULL. A failure only forgets them."""
    cdef Spare spare
    cdef CUresult status, result = CUDA_SUCCESS
    while _take(context, NULL, &spare):
        status = _destroy(spare)
        if status != CUDA_SUCCESS:
            result = status
    return result


def drop_spares():
    """Destroy every spare stream, as a test must before it counts the live ones."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef CUresult status
    require_driver()
    with nogil:
        drop_spare_probes()
        status = drop_spare_streams(NULL)
    check(status, "destroying spare streams")
