"""Events."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from cudamem.driver.capturing cimport CAPTURING, capture_state
from cudamem.driver.cuda cimport (
    CU_EVENT_BLOCKING_SYNC,
    CU_EVENT_DISABLE_TIMING,
    CU_EVENT_INTERPROCESS,
    CU_STREAM_LEGACY,
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUipcEventHandle,
    CUstream,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard
from cudamem.driver.loader cimport check, cu, fail, forked, warn
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.device cimport resolve_device
from cudamem.runtime.handles cimport parse_handle
from cudamem.runtime.stream cimport (
    Stream,
    default_stream,
    resolve_stream,
    stream_acquire,
    stream_release,
)
from cudamem.runtime.sync.capture cimport notice_capture
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport Context, context_is_alive, enter_context, enter_relaxed
from cudamem.runtime.sync.release_queue cimport IF_IDLE
from cudamem.runtime.threads cimport release_gil, release_gil_for_host_functions
from cudamem.runtime.upcalls cimport housekeeping

from importlib import import_module

from cudamem.runtime import event_handle

EventIpcHandle = event_handle.EventIpcHandle


cdef struct ElapsedTime:
    CUevent end
    float milliseconds


cdef object _completion():
    return import_module("cudamem.runtime.callbacks.completion")


cdef CUresult _create(Context* context, CUevent* handle, unsigned flags) noexcept nogil:
    cdef ScopeGuard _gil = release_gil_for_host_functions()
    cdef ContextGuard entered = enter_context(context)
    return entered.status or cu.cuEventCreate(handle, flags)


cdef CUresult _destroy(CUevent handle) noexcept nogil:
    cdef ScopeGuard _gil = release_gil_for_host_functions()
    return cu.cuEventDestroy(handle)


cdef CUresult _record(
    Context* context, CUevent handle, CUstream stream, bint* captured
) noexcept nogil:
    cdef ContextGuard entered = enter_context(context)
    cdef CUresult status = entered.status or cu.cuEventRecord(handle, stream)
    captured[0] = (status == CUDA_SUCCESS and stream != CU_STREAM_LEGACY
                   and capture_state(stream) == CAPTURING)
    return notice_capture(context, stream) if captured[0] else status


cdef CUresult _make_call(
    Context* context, CUevent handle, EventCall call, void* argument
) noexcept nogil:
    cdef ScopeGuard _gil
    if call == SYNCHRONIZE:
        _gil = release_gil()
    else:
        _gil = release_gil_for_host_functions()
    cdef ContextGuard entered = enter_relaxed(context)
    if entered.status != CUDA_SUCCESS:
        return entered.status
    if call == QUERY:
        return cu.cuEventQuery(handle)
    if call == SYNCHRONIZE:
        return cu.cuEventSynchronize(handle)
    if call == EXPORT:
        return cu.cuIpcGetEventHandle(<CUipcEventHandle*>argument, handle)
    return cu.cuEventElapsedTime(&(<ElapsedTime*>argument).milliseconds, handle,
                                 (<ElapsedTime*>argument).end)


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class EventHold:
    """Keeps an event's handle alive for an alias, even if the event is closed."""

    cdef Event event

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.event.drop_user()


@cython.no_gc_clear
cdef class Event:
    """A point in a stream, which the host or other streams can wait for.

    `timing` allows `elapsed_time`. With `blocking`, `synchronize` sleeps rather than spins.
    `interprocess` allows `ipc_handle`, and excludes `timing`. `await event` waits for the
    recording that it finds, whatever becomes of the event meanwhile.
    """

    def __init__(self, device=None, *, timing=False, blocking=False, interprocess=False):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = resolve_device(device)
        cdef unsigned flags = 0 if timing else CU_EVENT_DISABLE_TIMING
        if timing and interprocess:
            raise ValueError("an interprocess event cannot have timing")
        if blocking:
            flags |= CU_EVENT_BLOCKING_SYNC
        if interprocess:
            flags |= CU_EVENT_INTERPROCESS
        if self._device is not None:
            raise TypeError("this Event is already initialised")
        self._device = state
        check(_create(state.context, &self._handle, flags), "creating an event")
        self._interprocess = flags & CU_EVENT_INTERPROCESS
        self._timing = not flags & CU_EVENT_DISABLE_TIMING
        self._owned = self._open = True

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.finish()

    @classmethod
    def borrow(cls, handle, owner=None, *, device=None):
        """Wrap someone else's event, which cudamem never destroys, and keep `owner` alive."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uintptr_t address = parse_handle(handle, "handle", "CUevent")
        if address < 4096:
            raise ValueError(f"{address} is not an event handle")
        cdef Event event = Event.__new__(Event)
        event._device = resolve_device(device)
        event._handle = <CUevent>address
        event._owner = owner
        event._open = True
        event._timing = event._recorded = event._interprocess = True  # the driver will judge
        return event

    cdef int require_open(self) except -1:
        if not self._open:
            raise ValueError("this Event is closed")
        if not context_is_alive(self._device.context):
            fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "using an event")
        return 0

    cdef void finish(self) noexcept:
        if self._owned and not forked and context_is_alive(self._device.context):
            self._owned = False
            warn(_destroy(self._handle), "destroying an event")
        self._owner = None

    cdef void drop_user(self) noexcept:
        self._users -= 1
        if self._users == 0 and not self._open:
            self.finish()

    cdef CUresult call(self, EventCall call, void* argument) except *:
        """Make one driver call on the event, in its context."""
        cdef CUresult status
        self.require_open()
        if self._captured and call != EXPORT and any_capture_running():  # the driver would ruin it
            fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 "asking about an event that was recorded in a capture")
        self._users += 1
        status = _make_call(self._device.context, self._handle, call, argument)
        self.drop_user()
        return status

    def _acquire(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.require_open()
        self._users += 1
        return <uintptr_t>self._handle

    def _release(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.drop_user()

    def _alias(self):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Event alias = Event.borrow(self.handle, device=self.device)
        self._acquire()
        cdef EventHold hold = EventHold.__new__(EventHold)
        hold.event = self
        alias._owner, alias._timing, alias._exported = hold, False, self._exported
        return alias

    @property
    def handle(self):
        """The CUevent, as an integer."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.require_open()
        return <uintptr_t>self._handle

    @property
    def device(self):
        """The Device whose streams the event can be recorded on."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.require_open()
        return self._device.wrap()

    def record(self, stream=None):
        """Mark the work queued so far on `stream`, by default the legacy default stream."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUresult status
        cdef bint captured
        self.require_open()
        if self._waiters:
            _completion().move_waiters(self, self._waiters)
        cdef Stream target = (default_stream(self._device) if stream is None
                              else resolve_stream(stream, self._device))
        if self._owned and target._device is not self._device:
            raise ValueError(f"an event of device {self._device.context.ordinal} cannot be "
                             f"recorded on a stream of another device or context: {target!r}")
        self._acquire()
        stream_acquire(target)
        with nogil:
            status = _record(target._device.context, self._handle, target._handle, &captured)
        stream_release(target)
        self.drop_user()
        check(status, "recording an event")
        self._recorded = True
        self._captured = captured

    def query(self):
        """Return whether the marked work has finished; True if nothing was recorded."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUresult status = self.call(QUERY, NULL)
        if status != CUDA_SUCCESS and status != CUDA_ERROR_NOT_READY:
            fail(status, "querying an event")
        return status == CUDA_SUCCESS

    def synchronize(self):
        """Wait until the marked work has finished."""
        cdef RuntimeLock _runtime = lock_runtime()
        check(self.call(SYNCHRONIZE, NULL), "waiting for an event")
        housekeeping(IF_IDLE)

    def __await__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._waiters is None:
            self._waiters = set()
        return _completion().await_event(self, self._waiters).__await__()

    def elapsed_time(self, Event end not None):
        """Wait for both events, and return the milliseconds from this one to `end`."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef ElapsedTime interval = ElapsedTime(end._handle, 0)
        self.require_open()
        end.require_open()
        if not (self._timing and end._timing):
            raise ValueError("elapsed_time needs two events made with timing=True")
        if not (self._recorded and end._recorded):
            raise ValueError("elapsed_time needs both events to have been recorded")
        self.synchronize()
        end.synchronize()
        end._acquire()
        try:
            check(self.call(ELAPSED_TIME, &interval), "timing two events")
        finally:
            end.drop_user()
        return interval.milliseconds

    def ipc_handle(self):
        """Return an EventIpcHandle, by which another process can open this event."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUipcEventHandle raw
        self.require_open()
        if not self._interprocess:
            raise ValueError("ipc_handle needs an event made with interprocess=True")
        if self._exported is None:
            check(self.call(EXPORT, &raw), "exporting an event")
            self._exported = event_handle.register(self, (<char*>raw.reserved)[:sizeof(raw)])
        return event_handle.handle_of(self)

    def close(self):
        """Let go of the event. Streams that wait for it are unaffected."""
        cdef RuntimeLock _runtime = lock_runtime()
        self._open = False
        if self._users == 0:
            self.finish()

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.require_open()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __reduce__(self):
        raise TypeError("an Event cannot be pickled: it belongs to this process; "
                        "send the ipc_handle() of an interprocess event instead")

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if not self._open:
            return "<Event closed>"
        return f"<Event {<uintptr_t>self._handle:#x} on device {self._device.context.ordinal}>"


def open_exported(bytes raw not None, device):
    """Open the driver's handle of another process's event."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef CUipcEventHandle handle
    cdef CUresult status
    cdef ContextGuard entered
    if len(raw) != sizeof(handle):
        raise ValueError(f"an event's handle has {sizeof(handle)} bytes, not {len(raw)}")
    memcpy(&handle, <char*>raw, sizeof(handle))
    cdef Event event = Event.__new__(Event)
    event._device = resolve_device(device)
    with nogil:
        entered = enter_context(event._device.context)
        status = entered.status or cu.cuIpcOpenEventHandle(&event._handle, handle)
    check(status, "opening another process's event (is it still open there?)")
    event._owned = event._open = event._interprocess = True
    return event
