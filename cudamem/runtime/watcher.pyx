"""Finding out that queued work has finished, without waiting for any one stream.

A blocking wait would need a thread for each stream, and a driver callback would stall its stream
and never come after a device error. So `wait` polls events: the oldest of each stream, without a
pause just after something has happened, then ever more slowly, and not at all when there is none.
"""

from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cimport cython
from cython.operator cimport dereference
from libc.stdint cimport uint64_t
from libcpp.deque cimport deque
from libcpp.map cimport map
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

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
    CUstreamCaptureMode,
)
from cudamem.driver.loader cimport check, cu, forked, require_driver
from cudamem.runtime.condition cimport Condition, microseconds
from cudamem.runtime.deferred cimport POLL, tidy
from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.event cimport Event
from cudamem.runtime.hostcalls cimport expect_host_call, queue_host_call
from cudamem.runtime.registry cimport resetting
from cudamem.runtime.stream cimport (
    Stream,
    resolve_stream,
    stream_acquire,
    stream_release,
    stream_timeline,
)
from cudamem.runtime.threads cimport in_host_function, sched_yield
from cudamem.runtime.timeline cimport (
    Context,
    Ticket,
    Timeline,
    Visit,
    advance,
    close_epoch,
    enter,
    enter_relaxed,
    fence,
    held_back,
    is_captured,
    leave,
    leave_relaxed,
    refuse_if_capturing,
    relax,
    release,
    unrelax,
)

from cudamem.driver.errors import CudaError, NotSupportedError

cdef enum:
    SPIN_US = 200  # waking a sleeping thread takes a good part of this
    PAUSE_SHARE = 8  # of the time since anything happened
    LONGEST_PAUSE_US = 1000
    BATCH = 256  # from one lane, before the next has its turn

cdef uint64_t EVENT_LANES = <uint64_t>1 << 63  # the others are named by their timelines' serials

cdef struct Watch:
    uint64_t token
    Context* context
    CUevent event
    bint ours

cdef struct Report:
    uint64_t token
    CUresult status

cdef cppclass Board:
    mutex lock  # never held over a driver call
    Condition changed
    map[uint64_t, deque[Watch]] lanes  # within a lane, events finish in order
    uint64_t asking  # the lane whose event the driver is being asked about
    uint64_t changes
    bint interrupted

# Never destroyed: other threads may still be running at exit.
cdef Board* _board = new Board()


cdef void _post(uint64_t lane, Watch watch) noexcept nogil:
    _board.lock.lock()
    _board.lanes[lane].push_back(watch)
    _board.changes += 1
    _board.lock.unlock()
    _board.changed.notify_all()


cdef CUresult _ask(Watch watch) noexcept nogil:
    cdef bint pushed
    cdef CUstreamCaptureMode mode = relax()
    resetting.lock()
    cdef CUresult status = enter(watch.context, &pushed)
    if status == CUDA_SUCCESS:
        status = cu.cuEventQuery(watch.event)
        if status != CUDA_ERROR_NOT_READY and watch.ours:
            cu.cuEventDestroy(watch.event)
    leave(pushed)
    resetting.unlock()
    unrelax(mode)
    return status


cdef void _sweep(vector[Report]* found) noexcept nogil:
    """Take what has finished or failed from every lane. The lock is held on entry and exit."""
    cdef Watch watch
    cdef uint64_t key
    cdef CUresult status
    lane = _board.lanes.begin()
    while lane != _board.lanes.end():
        key = _board.asking = dereference(lane).first
        watch = dereference(lane).second.front()
        _board.lock.unlock()
        status = _ask(watch)
        _board.lock.lock()
        _board.asking = 0
        if status != CUDA_ERROR_NOT_READY and _board.lanes.count(key):
            found.push_back(Report(watch.token, status))
            _board.lanes[key].pop_front()
            if _board.lanes[key].empty():
                _board.lanes.erase(key)
        lane = _board.lanes.lower_bound(
            key + (status == CUDA_ERROR_NOT_READY or found.size() % BATCH == 0))


cdef long _now_us() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000 + now.tv_nsec // 1000


cdef void _pause(long quiet_us) noexcept nogil:
    if quiet_us < SPIN_US:
        _board.lock.unlock()
        sched_yield()
        _board.lock.lock()
    elif _board.lanes.empty():
        _board.changed.wait(_board.lock)
    else:
        _board.changed.wait_for(
            _board.lock, microseconds(min(quiet_us // PAUSE_SHARE, <long>LONGEST_PAUSE_US)))


cdef void _wait(vector[Report]* found) noexcept nogil:
    cdef long since = _now_us()
    cdef bint interrupted
    _board.lock.lock()
    cdef uint64_t seen = _board.changes
    while True:
        interrupted, _board.interrupted = _board.interrupted, False
        _sweep(found)
        if interrupted or not found.empty():
            break
        if _board.changes == seen:
            _pause(_now_us() - since)
        if _board.changes != seen:
            seen, since = _board.changes, _now_us()
    _board.lock.unlock()


cdef object _error(CUresult status):
    try:
        check(status, "waiting for queued work")
    except CudaError as error:
        return error.with_traceback(None)


def wait():
    """Wait until marks are reached, and return (token, error or None) for each. One at a time."""
    cdef vector[Report] found
    with nogil:
        _wait(&found)
    return [(report.token, _error(report.status)) for report in found]


def poke(bint interrupt=False):
    """Have `wait` look now. If interrupted, it then returns, even with nothing."""
    _board.lock.lock()
    _board.changes += 1
    _board.interrupted |= interrupt
    _board.lock.unlock()
    _board.changed.notify_all()


def release_finished():
    """Let go of what finished work kept alive, as a synchronisation does."""
    tidy(POLL)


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
        release(timeline)
        _refuse_capture("a capturing stream cannot call back or be awaited")
    return timeline


@cython.final
cdef class Mark:
    """The end of the work queued so far on a stream, once `watch` has been called."""

    cdef Ticket ticket
    cdef DeviceState device  # keeps a borrowed context alive
    cdef readonly uint64_t lane

    def __dealloc__(self):
        if not forked:
            release(self.ticket.timeline)

    def watch(self, stream, uint64_t token, bint host_call=False, bint spin=False):
        """Have `wait` report `token`; with `host_call`, after `hostcalls.serve` has had it."""
        cdef Stream target = resolve_stream(stream, None)
        cdef CUresult status
        if self.device is not None:
            raise ValueError("this Mark is in use")
        self.ticket = close_epoch(_running_timeline(target))
        self.device = target._device
        self.lane = self.ticket.timeline.serial
        if host_call:
            expect_host_call(token)
        stream_acquire(target)
        with nogil:
            status = self.queue(target._handle, token, host_call, spin)
        stream_release(target)
        if status == CUDA_ERROR_NOT_SUPPORTED and spin:
            raise NotSupportedError("spin=True needs a driver for CUDA 13.2 or later")
        check(status, "queueing a host function" if host_call else "watching a stream")

    cdef CUresult queue(self, CUstream handle, uint64_t token, bint host_call,
                        bint spin) noexcept nogil:
        cdef Timeline* timeline = self.ticket.timeline
        cdef CUevent event = NULL
        cdef Visit visit
        cdef CUresult status = enter_relaxed(timeline.context, &visit)
        if status == CUDA_SUCCESS:  # the legacy stream is barred while a blocking one captures
            status = refuse_if_capturing(handle)
        if status == CUDA_SUCCESS:
            status = cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING)
        if status == CUDA_SUCCESS:
            if host_call:
                if timeline.unfenced.load():  # or earlier tickets would wait for the function
                    fence(timeline, True)
                status = queue_host_call(handle, token, spin)
            if status == CUDA_SUCCESS:
                status = cu.cuEventRecord(event, handle)
            if status == CUDA_SUCCESS:
                _post(self.lane, Watch(token, timeline.context, event, True))
            else:
                cu.cuEventDestroy(event)
        leave_relaxed(visit)
        return status

    def call_in_context(self, function):
        """Return `function()`, for which the stream's context is current."""
        cdef bint pushed
        try:
            check(enter(self.device.context, &pushed), "entering a stream's context")
            return function()
        finally:
            leave(pushed)

    def reached(self):
        """Note that the work has finished, so that nobody need ask the driver about it."""
        global held_back
        if in_host_function():
            held_back = self.ticket.timeline  # no-cython-lint
        if self.ticket.timeline != NULL:
            advance(self.ticket.timeline, self.ticket.epoch)


def watch_event(Event event not None, uint64_t token):
    """Have `wait` report `token` for an event, whose handle must last until `unwatch_event`."""
    require_driver()
    event.require_open()
    if event._captured:
        _refuse_capture("an event that was recorded in a capture cannot be awaited")
    _post(EVENT_LANES | token, Watch(token, event._device.context, event._handle, False))


def unwatch_event(uint64_t token):
    """Stop asking about the event that `token` was for."""
    cdef uint64_t lane = EVENT_LANES | token
    if forked:
        return
    with nogil:
        _board.lock.lock()
        _board.lanes.erase(lane)
        while _board.asking == lane:
            _pause(0)
        _board.lock.unlock()
