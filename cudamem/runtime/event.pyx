"""Events."""

cimport cython
from libc.stdint cimport uintptr_t

from cudamem.driver.cuda cimport (
    CU_EVENT_BLOCKING_SYNC,
    CU_EVENT_DISABLE_TIMING,
    CU_EVENT_INTERPROCESS,
    CUDA_ERROR_NOT_READY,
    CUDA_SUCCESS,
    CUresult,
    CUstreamCaptureMode,
)
from cudamem.driver.loader cimport check, cu, fail, warn
from cudamem.runtime.deferred cimport POLL, tidy
from cudamem.runtime.device cimport parse_handle, resolve_device
from cudamem.runtime.stream cimport (
    Stream,
    default_stream,
    resolve_stream,
    stream_acquire,
    stream_release,
)
from cudamem.runtime.timeline cimport enter, leave, relax, unrelax


@cython.no_gc_clear
cdef class Event:
    """A point in a stream, which the host or other streams can wait for.

    `timing` allows `elapsed_time`. With `blocking`, `synchronize` sleeps rather than spins.
    `interprocess` excludes `timing`.
    """

    def __init__(self, device=None, *, timing=False, blocking=False, interprocess=False):
        cdef DeviceState state = resolve_device(device)
        cdef bint pushed
        cdef unsigned flags = 0 if timing else CU_EVENT_DISABLE_TIMING
        if timing and interprocess:
            raise ValueError("an interprocess event cannot have timing")
        if blocking:
            flags |= CU_EVENT_BLOCKING_SYNC
        if interprocess:
            flags |= CU_EVENT_INTERPROCESS
        if self._device is not None:
            raise TypeError("this Event is already initialised")
        cdef CUresult status = enter(state.context, &pushed)
        if status == CUDA_SUCCESS:
            status = cu.cuEventCreate(&self._handle, flags)
        leave(pushed)
        check(status, "creating an event")
        self._device = state
        self._timing = not flags & CU_EVENT_DISABLE_TIMING
        self._owned = self._open = True

    def __dealloc__(self):
        self.finish()

    @classmethod
    def borrow(cls, handle, owner=None, *, device=None):
        """Wrap an event that someone else made, keeping `owner` alive. It is never destroyed."""
        cdef uintptr_t address = parse_handle(handle, "handle", "CUevent")
        if address < 4096:
            raise ValueError(f"{address} is not an event handle")
        cdef Event event = Event.__new__(Event)
        event._device = resolve_device(device)
        event._handle = <CUevent>address
        event._owner = owner
        event._timing = event._recorded = event._open = True  # the driver will judge
        return event

    cdef int require_open(self) except -1:
        if not self._open:
            raise ValueError("this Event is closed")
        return 0

    cdef void finish(self) noexcept:
        if self._owned:
            self._owned = False
            warn(cu.cuEventDestroy(self._handle), "destroying an event")
        self._owner = None

    def _acquire(self):
        self.require_open()
        self._users += 1
        return <uintptr_t>self._handle

    def _release(self):
        self._users -= 1
        if self._users == 0 and not self._open:
            self.finish()

    @property
    def handle(self):
        """The CUevent, as an integer."""
        self.require_open()
        return <uintptr_t>self._handle

    @property
    def device(self):
        """The Device whose streams the event can be recorded on."""
        self.require_open()
        return self._device.wrap()

    def record(self, stream=None):
        """Mark the work queued so far on `stream`, by default the legacy default stream."""
        cdef bint pushed
        cdef CUresult status
        self.require_open()
        cdef Stream target = (default_stream(self._device) if stream is None
                              else resolve_stream(stream, self._device))
        if self._owned and target._device is not self._device:
            raise ValueError(f"an event of device {self._device.context.ordinal} cannot be "
                             f"recorded on a stream of another device or context: {target!r}")
        self._acquire()
        stream_acquire(target)
        with nogil:
            status = enter(target._device.context, &pushed)
            if status == CUDA_SUCCESS:
                status = cu.cuEventRecord(self._handle, target._handle)
            leave(pushed)
        stream_release(target)
        self._release()
        check(status, "recording an event")
        self._recorded = True

    def query(self):
        """Return whether the marked work has finished; True if nothing was recorded."""
        self.require_open()
        cdef CUstreamCaptureMode mode = relax()
        cdef CUresult status = cu.cuEventQuery(self._handle)
        unrelax(mode)
        if status != CUDA_SUCCESS and status != CUDA_ERROR_NOT_READY:
            fail(status, "querying an event")
        return status == CUDA_SUCCESS

    def synchronize(self):
        """Wait until the marked work has finished."""
        cdef CUresult status
        cdef CUstreamCaptureMode mode
        self._acquire()
        with nogil:
            mode = relax()
            status = cu.cuEventSynchronize(self._handle)
            unrelax(mode)
        self._release()
        check(status, "waiting for an event")
        tidy(POLL)

    def elapsed_time(self, Event end not None):
        """Wait for both events, and return the milliseconds from this one to `end`."""
        cdef float milliseconds = 0
        self.require_open()
        end.require_open()
        if not (self._timing and end._timing):
            raise ValueError("elapsed_time needs two events made with timing=True")
        if not (self._recorded and end._recorded):
            raise ValueError("elapsed_time needs both events to have been recorded")
        self.synchronize()
        end.synchronize()
        self.require_open()
        end.require_open()
        check(cu.cuEventElapsedTime(&milliseconds, self._handle, end._handle), "timing two events")
        return milliseconds

    def close(self):
        """Let go of the event. Streams that wait for it are unaffected."""
        self._open = False
        if self._users == 0:
            self.finish()

    def __enter__(self):
        self.require_open()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __reduce__(self):
        raise TypeError("an Event cannot be pickled: it belongs to this process")

    def __repr__(self):
        if not self._open:
            return "<Event closed>"
        return f"<Event {<uintptr_t>self._handle:#x} on device {self._device.context.ordinal}>"
