"""Finding out that queued work has finished, without waiting for any one stream.

A blocking wait would need a thread for each stream, and a driver callback would stall its stream
and never come after a device error. So `wait` polls events: the oldest of each stream, without a
pause just after something has happened, then ever more slowly, and not at all when there is none.
"""

cimport cython
from cython.operator cimport dereference
from libc.stdint cimport uint64_t
from libcpp.deque cimport deque
from libcpp.map cimport map
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudamem.driver.capturing cimport capture_state
from cudamem.driver.cuda cimport (
    CU_EVENT_DISABLE_TIMING,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUevent,
    CUresult,
    CUstream,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked, unlocked
from cudamem.driver.loader cimport check, cu, forked, require_driver
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.callbacks.condition cimport Condition, microseconds
from cudamem.runtime.callbacks.host_functions cimport expect_host_call, queue_host_call
from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.event cimport Event
from cudamem.runtime.stream cimport (
    Stream,
    resolve_stream,
    stream_acquire,
    stream_release,
    stream_timeline,
)
from cudamem.runtime.sync.registry cimport (
    Context,
    SyncPoint,
    Timeline,
    enter_context,
    enter_relaxed,
    release_timeline,
    resetting,
)
from cudamem.runtime.sync.release_queue cimport IF_IDLE
from cudamem.runtime.sync.timeline cimport (
    advance,
    close_epoch,
    fence,
    host_function_timeline,
    is_captured,
)
from cudamem.runtime.threads cimport in_host_function, sched_yield
from cudamem.runtime.units cimport seconds
from cudamem.runtime.upcalls cimport housekeeping

from cudamem.driver.errors import CudaError, NotSupportedError

cdef enum:
    SPIN_US = 200  # waking a sleeping thread takes a good part of this
    PAUSE_SHARE = 8  # of the time since anything happened
    LONGEST_PAUSE_US = 1000
    BATCH = 256  # from one queue, before the next has its turn

cdef uint64_t EVENT_QUEUES = <uint64_t>1 << 63  # the others are named by their timelines' serials

cdef struct Watch:
    uint64_t token
    Context* context
    CUevent event
    bint ours

cdef struct Report:
    uint64_t token
    CUresult status

cdef cppclass Poller:
    mutex lock  # never held over a driver call
    Condition changed
    map[uint64_t, deque[Watch]] queues  # within a queue, events finish in order
    uint64_t asking  # the queue whose event the driver is being asked about
    uint64_t changes
    bint interrupted

# Never destroyed: other threads may still be running at exit.
cdef Poller* _poller = new Poller()


cdef void _post(uint64_t queue_key, Watch watch) noexcept nogil:
    cdef ScopeGuard _lock = locked(_poller.lock)
    _poller.queues[queue_key].push_back(watch)
    _poller.changes += 1
    _poller.changed.notify_all()


cdef CUresult _ask(Watch watch) noexcept nogil:
    """The lock is held on entry and exit."""
    cdef ScopeGuard _unlocked = unlocked(_poller.lock)
    cdef ScopeGuard _no_reset = locked(resetting[0])
    cdef ContextGuard entered = enter_relaxed(watch.context)
    if entered.status != CUDA_SUCCESS:
        return entered.status
    cdef CUresult status = cu.cuEventQuery(watch.event)
    if status != CUDA_ERROR_NOT_READY and watch.ours:
        cu.cuEventDestroy(watch.event)
    return status


cdef void _sweep(vector[Report]* found) noexcept nogil:
    """Take what has finished or failed from every queue. The lock is held on entry and exit."""
    cdef Watch watch
    cdef uint64_t key
    cdef CUresult status
    cursor = _poller.queues.begin()
    while cursor != _poller.queues.end():
        key = _poller.asking = dereference(cursor).first
        watch = dereference(cursor).second.front()
        status = _ask(watch)
        _poller.asking = 0
        if status != CUDA_ERROR_NOT_READY and _poller.queues.count(key):
            found.push_back(Report(watch.token, status))
            _poller.queues[key].pop_front()
            if _poller.queues[key].empty():
                _poller.queues.erase(key)
        cursor = _poller.queues.lower_bound(
            key + (status == CUDA_ERROR_NOT_READY or found.size() % BATCH == 0))


cdef void _pause(long quiet_us) noexcept nogil:
    cdef ScopeGuard _unlocked
    if quiet_us < SPIN_US:
        _unlocked = unlocked(_poller.lock)
        sched_yield()
    elif _poller.queues.empty():
        _poller.changed.wait(_poller.lock)
    else:
        _poller.changed.wait_for(
            _poller.lock, microseconds(min(quiet_us // PAUSE_SHARE, <long>LONGEST_PAUSE_US)))


cdef void _wait(vector[Report]* found) noexcept nogil:
    cdef double since = seconds()
    cdef bint interrupted
    cdef ScopeGuard _lock = locked(_poller.lock)
    cdef uint64_t seen = _poller.changes
    while True:
        interrupted, _poller.interrupted = _poller.interrupted, False
        _sweep(found)
        if interrupted or not found.empty():
            break
        if _poller.changes == seen:
            _pause(<long>((seconds() - since) * 1e6))
        if _poller.changes != seen:
            seen, since = _poller.changes, seconds()


cdef object _error(CUresult status):
    try:
        check(status, "waiting for queued work")
    except CudaError as error:
        return error.with_traceback(None)


def wait():
    """Wait until marks are reached, and return (token, error or None) for each. One at a time."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef vector[Report] found
    with nogil:
        _wait(&found)
    return [(report.token, _error(report.status)) for report in found]


def poke(bint interrupt=False):
    """Have `wait` look now. If interrupted, it then returns, even with nothing."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef ScopeGuard _lock = locked(_poller.lock)
    _poller.changes += 1
    _poller.interrupted |= interrupt
    _poller.changed.notify_all()


def release_finished():
    """Let go of what finished work kept alive, as a synchronisation does."""
    cdef RuntimeLock _runtime = lock_runtime()
    housekeeping(IF_IDLE)


cdef int _refuse_capture(str subject) except -1:
    raise CudaError(f"{subject}: its work runs only when the graph is launched. Use the stream "
                    "that you launch the graph on", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")


cdef Timeline* _running_timeline(Stream stream) except NULL:
    cdef Timeline* timeline = NULL
    try:
        timeline = stream_timeline(stream)
    except CudaError as error:
        if error.code != CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
            raise
    if timeline == NULL or is_captured(timeline):
        release_timeline(timeline)
        _refuse_capture("a capturing stream cannot call back or be awaited")
    return timeline


@cython.final
cdef class Mark:
    """The end of the work queued so far on a stream, once `watch` has been called."""

    cdef SyncPoint point
    cdef DeviceState device  # keeps a borrowed context alive
    cdef readonly uint64_t queue_key

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        release_timeline(self.point.timeline)

    def watch(self, stream, uint64_t token, bint host_call=False, bint spin=False):
        """Have `wait` report `token`; with `host_call`, after `host_functions.serve` has had it."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Stream target = resolve_stream(stream, None)
        cdef CUresult status
        if self.device is not None:
            raise ValueError("this Mark is in use")
        self.point = close_epoch(_running_timeline(target))
        self.device = target._device
        self.queue_key = self.point.timeline.serial
        if host_call:
            expect_host_call(token)
        stream_acquire(target)
        with nogil:
            status = self.queue(target._handle, token, host_call, spin)
        stream_release(target)
        if status == CUDA_ERROR_NOT_SUPPORTED and spin:
            raise NotSupportedError("spin=True needs a driver for CUDA 13.2 or later")
        check(status, "queueing a host function" if host_call else "watching a stream")

    cdef CUresult queue(
        self, CUstream handle, uint64_t token, bint host_call, bint spin
    ) noexcept nogil:
        cdef Timeline* timeline = self.point.timeline
        cdef CUevent event = NULL
        cdef ContextGuard entered = enter_relaxed(timeline.context)
        cdef CUresult status = (entered.status or capture_state(handle)
                                or cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING))
        if status != CUDA_SUCCESS:
            return status
        if host_call:
            if timeline.unfenced.load():  # or earlier sync points would wait for the function
                fence(timeline)
            status = queue_host_call(handle, token, spin)
        status = status or cu.cuEventRecord(event, handle)
        if status == CUDA_SUCCESS:
            _post(self.queue_key, Watch(token, timeline.context, event, True))
        else:
            cu.cuEventDestroy(event)
        return status

    cdef ContextGuard enter(self) noexcept:
        cdef RuntimeLock _runtime = lock_runtime()
        return enter_context(self.device.context)

    def call_in_context(self, function):
        """Return `function()`, for which the stream's context is current."""
        cdef ContextGuard entered = self.enter()
        check(entered.status, "entering a stream's context")
        return function()

    def reached(self):
        """Note that the work has finished, so that nobody need ask the driver about it."""
        global host_function_timeline
        cdef RuntimeLock _runtime = lock_runtime()
        if in_host_function():
            host_function_timeline = self.point.timeline  # no-cython-lint
        if self.point.timeline != NULL:
            advance(self.point.timeline, self.point.epoch)


def watch_event(Event event not None, uint64_t token):
    """Have `wait` report `token` for an event, whose handle must last until `unwatch_event`."""
    cdef RuntimeLock _runtime = lock_runtime()
    require_driver()
    event.require_open()
    if event._captured:
        _refuse_capture("an event that was recorded in a capture cannot be awaited")
    _post(EVENT_QUEUES | token, Watch(token, event._device.context, event._handle, False))


cdef void _remove_queue(uint64_t queue_key) noexcept nogil:
    cdef ScopeGuard _lock = locked(_poller.lock)
    _poller.queues.erase(queue_key)
    while _poller.asking == queue_key:
        _pause(0)


def unwatch_event(uint64_t token):
    """Stop asking about the event that `token` was for."""
    cdef RuntimeLock _runtime = lock_runtime()
    if not forked:
        with nogil:
            _remove_queue(EVENT_QUEUES | token)
