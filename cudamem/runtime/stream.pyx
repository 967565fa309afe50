"""Streams, ours and other libraries'."""

cimport cython
from libc.stdint cimport uintptr_t

from cudamem.driver.capturing cimport NOT_CAPTURING, capture_state
from cudamem.driver.cuda cimport (
    CU_STREAM_DEFAULT,
    CU_STREAM_LEGACY,
    CU_STREAM_NON_BLOCKING,
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_SUCCESS,
    CUcontext,
    CUresult,
)
from cudamem.driver.loader cimport check, cu, fail, forked, require_driver
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.device cimport device_of_context, resolve_device
from cudamem.runtime.handles cimport cuda_python_type, parse_handle
from cudamem.runtime.spare_streams cimport close_stream, open_stream
from cudamem.runtime.stream_calls cimport (
    GET_PRIORITY,
    QUERY,
    SYNCHRONIZE,
    WAIT_EVENT,
    StreamCall,
    call_on_stream,
)
from cudamem.runtime.sync.capture cimport timeline_of_handle
from cudamem.runtime.sync.registry cimport context_is_alive, release_timeline, retain_timeline
from cudamem.runtime.sync.release_queue cimport IF_IDLE
from cudamem.runtime.sync.timeline cimport is_captured
from cudamem.runtime.upcalls cimport housekeeping

from contextlib import contextmanager
from importlib import import_module

from cudamem.runtime.enums import CaptureStatus
from cudamem.runtime.options import parse_integer


cdef Stream default_stream(DeviceState device):
    cdef Stream stream = <Stream>device.default_stream
    if stream is None:
        device.open()
        stream = Stream.__new__(Stream)
        stream._handle = CU_STREAM_LEGACY
        stream._ownership = LEGACY
        stream._device = device
        stream._timeline = retain_timeline(device.context.legacy)
        if device.context.legacy.immortal:  # for a borrowed context this would be a cycle
            device.default_stream = stream
    return stream


cdef uintptr_t _protocol_handle(object owner) except? 0:
    answer = owner.__cuda_stream__
    if callable(answer):
        answer = answer()
    if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] == 0):
        raise TypeError(f"__cuda_stream__ must return (0, handle), not {answer!r}")
    return parse_handle(answer[1], "the handle from __cuda_stream__", "CUstream")


cdef Stream _borrow(uintptr_t handle, object owner, object creator, DeviceState device):
    cdef CUcontext context = NULL
    require_driver()
    if handle > 2:
        if handle < 4096:
            raise ValueError(f"{handle} is not a stream handle")
        check(cu.cuStreamGetCtx(<CUstream>handle, &context), "finding a stream's context")
        device = device_of_context(context)
        if device is None:
            raise ValueError("this stream is not in a primary context; "
                             "wrap its context with Device.borrow first")
    elif device is None:
        device = resolve_device(None)
    if handle < 2:
        return default_stream(device)
    cdef Stream stream = Stream.__new__(Stream)
    stream._handle = <CUstream>handle
    stream._ownership = (RAW_HANDLE if (owner is None and creator is None) or handle == 2
                         else BORROWED_WITH_OWNER)
    stream._device = device
    stream._owner = owner
    stream._creator = creator
    return stream


cdef Stream resolve_stream(object stream, DeviceState device):
    """The Stream for a `stream=` argument. `device` places the default streams; it may be None."""
    cdef Stream result
    if isinstance(stream, Stream):
        result = <Stream>stream
        _require_open(result)
    elif type(stream) is not int and hasattr(stream, "__cuda_stream__"):
        result = _borrow(_protocol_handle(stream), None, stream, device)
    else:
        handle = parse_handle(stream, "stream (unless it has __cuda_stream__)", "CUstream")
        result = _borrow(handle, None, None, device)
    return result


cdef inline int _require_open(Stream stream) except -1:
    if stream._closed or stream._ownership == UNSET:
        raise ValueError("this Stream is closed")
    if stream._device.context.dead:
        fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "using a stream")
    return 0 if stream._creator is None else stream_confirm(stream)


cdef bint _owner_agrees(Stream stream) noexcept:
    # An owner that is alive may still have been closed.
    try:
        return (stream._creator is None
                or _protocol_handle(stream._creator) == <uintptr_t>stream._handle)
    except Exception:
        return False


cdef int stream_confirm(Stream stream) except -1:
    """Check a remembered stream before its handle goes to the driver again."""
    if not _owner_agrees(stream):
        raise ValueError("the stream was closed by the library that made it; pass another stream")
    return 0


cdef CUresult _timeline_now(Stream stream, Timeline** found) noexcept:
    cdef Timeline* former = stream._timeline
    if not context_is_alive(stream._device.context):
        return CUDA_ERROR_CONTEXT_IS_DESTROYED
    if (stream._ownership != RAW_HANDLE and former != NULL
            and capture_state(stream._handle) == NOT_CAPTURING):
        found[0] = retain_timeline(former)
        return CUDA_SUCCESS
    cdef CUresult status = timeline_of_handle(stream._device.context, stream._handle, found)
    if status == CUDA_SUCCESS and not is_captured(found[0]) and found[0] != former:
        stream._timeline = retain_timeline(found[0])
        release_timeline(former)
    return status


cdef Timeline* stream_timeline(Stream stream) except NULL:
    """A new reference to the timeline that work queued on `stream` now belongs to."""
    cdef Timeline* timeline = NULL
    require_driver()
    if stream._ownership == LEGACY:
        return retain_timeline(stream._timeline)
    if stream._ownership == UNSET:
        _require_open(stream)
    check(_timeline_now(stream, &timeline), "using a stream")
    return timeline


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class StreamHold:
    """Keeps a closed stream's handle alive, as a buffer does."""

    cdef Stream stream

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        stream_release(self.stream)


cdef Stream reopened(Stream stream):
    """`stream`, or if it was closed while a buffer still uses it, an open wrapper of its handle."""
    if not stream._closed:
        return stream
    if not context_is_alive(stream._device.context):
        fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "using a stream")
    cdef StreamHold hold = StreamHold.__new__(StreamHold)
    hold.stream = stream
    stream_acquire(stream)
    stream_confirm(stream)
    return _borrow(<uintptr_t>stream._handle, hold, stream._creator, stream._device)


cdef Timeline* reachable_timeline(Stream stream) noexcept:
    """Like `stream_timeline` for a call that did not bring the stream: NULL unless that is safe."""
    cdef Timeline* timeline = NULL
    if stream._ownership == LEGACY:
        return retain_timeline(stream._timeline)
    if (stream._ownership == OWNED
            or (stream._ownership == BORROWED_WITH_OWNER and _owner_agrees(stream))):
        _timeline_now(stream, &timeline)
    return timeline


cdef void stream_finish(Stream stream) noexcept:
    cdef Timeline* timeline = stream._timeline
    cdef bint owned = stream._ownership == OWNED
    stream._ownership = UNSET
    stream._timeline = NULL
    if owned and not forked:
        close_stream(timeline, stream._options)
    else:
        release_timeline(timeline)
    stream._owner = stream._creator = None


cdef CUresult _call(Stream stream, StreamCall call, void* argument) except *:
    """Make one driver call on `stream`, in its context and without the GIL."""
    cdef CUresult status
    _require_open(stream)
    cdef Timeline* timeline = stream_timeline(stream)
    stream_acquire(stream)
    with nogil:
        status = call_on_stream(timeline, stream._handle, call, argument)
        release_timeline(timeline)
    stream_release(stream)
    return status


cdef object _capture_status(Stream stream):
    cdef Timeline* timeline = NULL
    _require_open(stream)
    require_driver()
    if stream._ownership == LEGACY:
        return CaptureStatus.NONE
    cdef CUresult status = _timeline_now(stream, &timeline)
    if status == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
        return CaptureStatus.INVALIDATED
    check(status, "asking whether a stream is capturing")
    cdef bint capturing = is_captured(timeline)
    release_timeline(timeline)
    return CaptureStatus.ACTIVE if capturing else CaptureStatus.NONE


cdef object _completion():
    return import_module("cudamem.runtime.callbacks.completion")


cdef object _event_class():
    return import_module("cudamem.runtime.event").Event


cdef int _enter_scope(Stream stream) except -1:
    cdef RuntimeLock _runtime = lock_runtime()
    _require_open(stream)
    stream_acquire(stream)  # it may be closed inside the block
    return 0


cdef int _leave_scope(Stream stream) except -1:
    cdef RuntimeLock _runtime = lock_runtime()
    try:
        reopened(stream).synchronize()
    finally:
        stream_release(stream)
    return 0


@contextmanager
def _scope(Stream stream not None):
    _enter_scope(stream)
    try:
        yield stream
    finally:
        _leave_scope(stream)


@cython.no_gc_clear
cdef class Stream:
    """A queue of GPU work.

    A `blocking` stream synchronises with the legacy default stream. A lower `priority` number
    runs sooner. Closing never waits, and buffers made on the stream can go on using it.
    """

    def __init__(self, device=None, *, blocking=False, priority=0):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = resolve_device(device)
        cdef StreamOptions options = StreamOptions(
            CU_STREAM_DEFAULT if blocking else CU_STREAM_NON_BLOCKING,
            max(-1000, min(parse_integer(priority, "priority"), 1000)))
        cdef CUresult status
        if self._device is not None:
            raise TypeError("this Stream is already initialised")
        self._device, self._options = state, options
        with nogil:
            status = open_stream(state.context, options, &self._timeline)
        check(status, "creating a stream")
        self._handle = self._timeline.handle.load()
        self._ownership = OWNED

    def __del__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        # As garbage, the owner may be finalised before the buffers that still use the handle.
        if self._ownership == BORROWED_WITH_OWNER:
            self._ownership = RAW_HANDLE

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        stream_finish(self)

    @classmethod
    def borrow(cls, handle, owner=None, *, device=None):
        """Wrap someone else's stream, which cudamem never destroys, and keep `owner` alive.

        `handle` is anything that `stream=` takes. `device` places the default streams 0, 1 and 2.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = None if device is None else resolve_device(device)
        cdef Stream stream
        if hasattr(handle, "__cuda_stream__"):
            if isinstance(handle, Stream) and state is None:
                state = (<Stream>handle)._device
            stream = _borrow(_protocol_handle(handle), owner, handle, state)
        else:
            address = parse_handle(handle, "handle", "CUstream")
            made_it = hasattr(owner, "__cuda_stream__") and _protocol_handle(owner) == address
            stream = _borrow(address, owner, owner if made_it else None, state)
        if state is not None and stream._device is not state:
            raise ValueError(f"the stream is on device {stream._device.context.ordinal}, "
                             f"not in the context given for device {state.context.ordinal}")
        return stream

    @property
    def handle(self):
        """The CUstream, as an integer. The legacy default stream is 1."""
        cdef RuntimeLock _runtime = lock_runtime()
        _require_open(self)
        return <uintptr_t>self._handle

    @property
    def device(self):
        """The Device that the stream runs on."""
        cdef RuntimeLock _runtime = lock_runtime()
        _require_open(self)
        return self._device.wrap()

    @property
    def priority(self):
        """The priority that the driver gave the stream."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef int priority = 0
        check(_call(self, GET_PRIORITY, &priority), "reading a stream's priority")
        return priority

    @property
    def is_capturing(self):
        """Whether work queued now goes into a graph."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _capture_status(self) is not CaptureStatus.NONE

    @property
    def capture_status(self):
        """A CaptureStatus. A ruined capture is INVALIDATED until it is ended."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _capture_status(self)

    def __cuda_stream__(self):
        """Return (0, handle), the protocol by which other libraries take a stream."""
        cdef RuntimeLock _runtime = lock_runtime()
        return 0, self.handle

    def synchronize(self):
        """Wait until all queued work has finished."""
        cdef RuntimeLock _runtime = lock_runtime()
        check(_call(self, SYNCHRONIZE, NULL), "synchronising a stream")
        housekeeping(IF_IDLE)

    def query(self):
        """Return whether all queued work has finished."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUresult status = _call(self, QUERY, NULL)
        if status == CUDA_SUCCESS:
            housekeeping(IF_IDLE)
        elif status != CUDA_ERROR_NOT_READY:
            fail(status, "querying a stream")
        return status == CUDA_SUCCESS

    def record(self, event=None):
        """Record `event`, or a new one, after the work queued so far, and return it."""
        cdef RuntimeLock _runtime = lock_runtime()
        if event is None:
            event = _event_class()(self.device)
        elif not isinstance(event, _event_class()):
            raise TypeError(f"event must be an Event, not {type(event).__name__}")
        event.record(self)
        return event

    def wait(self, event_or_stream):
        """Make later work wait for an Event, or for all queued so far on another stream."""
        cdef RuntimeLock _runtime = lock_runtime()
        _require_open(self)
        event = event_or_stream
        if cuda_python_type(event) in ("CUevent", "cudaEvent_t"):
            event = _event_class().borrow(event, device=self.device)
        elif not isinstance(event, _event_class()):
            event = resolve_stream(event_or_stream, self._device).record()
        cdef uintptr_t handle = event._acquire()
        try:
            check(_call(self, WAIT_EVENT, <void*>handle), "making a stream wait")
        finally:
            event._release()

    def on_done(self, fn):
        """Return a Future of `fn()`, called on a cudamem thread after the work queued so far.

        `fn` may call CUDA, and later work does not wait for it.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        return _completion().on_done(self, fn)

    def launch_host_function(self, fn, *, spin=False):
        """Return a Future of `fn()`, called in stream order: later work waits for it.

        `fn` may not call CUDA. With `spin`, the driver polls for its turn rather than sleeping.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        return _completion().launch_host_function(self, fn, bool(spin))

    def __await__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return _completion().await_stream(self).__await__()

    def fork(self):
        """Return a new stream that starts after the work queued so far on this one."""
        cdef RuntimeLock _runtime = lock_runtime()
        stream = Stream(self.device, priority=0 if self.is_capturing else self.priority)
        stream.wait(self)
        return stream

    def scope(self):
        """Return a context manager that yields the stream and synchronises it on exit."""
        cdef RuntimeLock _runtime = lock_runtime()
        _require_open(self)
        return _scope(self)

    def close(self):
        """Let go of the stream; queued work still runs. The default stream stays open."""
        cdef RuntimeLock _runtime = lock_runtime()
        if self._ownership != LEGACY and not self._closed:
            self._closed = True
            if self._users == 0:
                stream_finish(self)

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        _require_open(self)
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __eq__(self, other):
        cdef RuntimeLock _runtime = lock_runtime()
        if not isinstance(other, Stream):
            return NotImplemented
        cdef Stream stream = <Stream>other
        return self is stream or (
            self._ownership != UNSET and stream._ownership != UNSET
            and self._handle == stream._handle and self._device is stream._device)

    def __hash__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return hash(<uintptr_t>self._handle)

    def __reduce__(self):
        raise TypeError("a Stream cannot be pickled: it belongs to this process")

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._closed or self._ownership == UNSET:
            return "<Stream closed>"
        name = "default" if self._ownership == LEGACY else hex(<uintptr_t>self._handle)
        borrowed = (", borrowed"
                    if self._ownership == BORROWED_WITH_OWNER or self._ownership == RAW_HANDLE
                    else "")
        return f"<Stream {name} on device {self._device.context.ordinal}{borrowed}>"
