"""Capturing a stream's work as a graph, and replaying it."""

cimport cython
from libc.stdint cimport uintptr_t

from cudamem.buffers.operation cimport Operation, after_queueing, begin, end
from cudamem.driver.cuda cimport (
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUgraph,
    CUgraphExec,
    CUresult,
    CUstream,
    CUstreamCaptureMode,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked, relax_capture_mode
from cudamem.driver.loader cimport check, cu, fail, forked
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.kernels.code cimport GRAPH, before_running, new_code, note_run
from cudamem.runtime.stream cimport (
    LEGACY,
    reopened,
    resolve_stream,
    stream_acquire,
    stream_confirm,
    stream_release,
    stream_timeline,
)
from cudamem.runtime.sync.capture cimport finish_capture, timeline_of_handle
from cudamem.runtime.sync.capture_probe cimport (
    announce_capture,
    expect_instantiation,
    retract_capture,
)
from cudamem.runtime.sync.registry cimport Context, Timeline, enter_context, release_timeline
from cudamem.runtime.sync.release_queue cimport NO_WAIT, release_due
from cudamem.runtime.sync.timeline cimport add_point, fence, is_captured, point_now

from contextlib import contextmanager

from cudamem.kernels.enums import CaptureMode
from cudamem.runtime.options import parse_enum


cdef extern from "cuda.h":
    enum:
        CUDA_ERROR_STREAM_CAPTURE_UNJOINED
        CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD

cdef dict _FAILED_ENDINGS = {
    CUDA_ERROR_STREAM_CAPTURE_UNJOINED:
        b"ending a capture with a forked stream not joined again (call stream.wait(fork) first)",
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
        b"ending a capture that was ruined by a call that cannot be captured (such as "
        b"synchronising, or cuMemAlloc; in 'global' mode, on any thread)",
    CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD:
        b"ending a capture on another thread than began it (that needs mode='relaxed')",
}


cdef CUresult _fence_and_begin(
    Timeline* timeline, CUstream handle, CUstreamCaptureMode mode
) noexcept nogil:
    cdef ContextGuard entered = enter_context(timeline.context)
    cdef CUresult status = entered.status or fence(timeline)
    cdef ScopeGuard _lock = locked(timeline.lock)  # or another thread's fence could land in it
    return status or cu.cuStreamBeginCapture(handle, mode)


cdef int _begin_capture(Stream stream, CUstreamCaptureMode mode, GraphAccessSet accesses) except -1:
    cdef CUresult status
    if stream._ownership == LEGACY:
        raise ValueError("the legacy default stream cannot be captured; pass a cudamem.Stream()")
    if stream.is_capturing:
        raise ValueError("this stream is being captured already, and captures do not nest")
    # Captured work relies on what is queued before it, such as the last use of a block that it
    # allocates. While the capture runs, that could no longer be fenced.
    cdef Timeline* timeline = stream_timeline(stream)
    add_point(&accesses.prior, point_now(timeline))
    with nogil:
        status = _fence_and_begin(timeline, stream._handle, mode)
        release_timeline(timeline)
    return check(status, "beginning a capture")


cdef CUresult _end_capture(Context* context, CUstream handle, CUgraphExec* made) noexcept nogil:
    """End the capture, and make an executable of it unless `made` is NULL."""
    cdef CUgraph graph = NULL
    cdef ContextGuard entered = enter_context(context)
    cdef CUresult status = entered.status or cu.cuStreamEndCapture(handle, &graph)
    if status != CUDA_SUCCESS:
        return status
    cdef ScopeGuard _relaxed = relax_capture_mode()
    if made != NULL:
        status = cu.cuGraphInstantiateWithFlags(made, graph, 0)
    cu.cuGraphDestroy(graph)
    return status


cdef CUresult _launch(void* executable, CUstream stream, mutex* launching) noexcept nogil:
    cdef ScopeGuard _lock = locked(launching[0])
    return cu.cuGraphLaunch(<CUgraphExec>executable, stream)


cdef int _record(Stream stream, GraphAccessSet accesses) except -1:
    cdef Timeline* timeline = NULL
    cdef CUresult status
    with nogil:  # following a new capture may create a stream, which can wait for the device
        status = timeline_of_handle(stream._device.context, stream._handle, &timeline)
    check(status, "beginning a capture")
    capture_id = timeline.driver_id if is_captured(timeline) else 0
    release_timeline(timeline)
    return accesses.start(capture_id)


cdef int _conclude(Graph graph, Stream stream, GraphAccessSet accesses, bint wanted) except -1:
    cdef CUgraphExec executable = NULL
    cdef CUresult status
    cdef Code code = None
    try:
        stream_confirm(stream)
        with nogil:
            status = _end_capture(stream._device.context, stream._handle,
                                  &executable if wanted else <CUgraphExec*>NULL)
        if wanted and status != CUDA_SUCCESS:
            fail(status, _FAILED_ENDINGS.get(<int>status, b"making a graph of a capture"))
        if wanted:
            code = new_code(executable, GRAPH, stream._device, None)
            code.capture_id = accesses.capture_id
    finally:
        if code is None:
            with nogil:
                finish_capture(accesses.capture_id)
        graph._capturing = False
        accesses.finish()
        if code is None or graph._accesses is None:
            graph.release_parts()
        else:
            graph._code = code
    return 0


cdef void _retract(Stream stream) noexcept:
    with nogil:
        retract_capture()
    stream_release(stream)
    release_due(NO_WAIT)  # graphs that died meanwhile


cdef int _enter_block(Graph graph, Stream stream, GraphAccessSet accesses, int mode) except -1:
    cdef RuntimeLock _runtime = lock_runtime()
    stream_acquire(stream)  # the stream and the graph may both be closed inside the block
    with nogil:
        announce_capture()
    try:
        _begin_capture(stream, <CUstreamCaptureMode>mode, accesses)
    except BaseException:
        _retract(stream)
        raise
    stream_acquire(stream)
    graph._stream, graph._accesses, graph._capturing = stream, accesses, True
    try:
        _record(stream, accesses)
    except BaseException:
        _leave_block(graph, stream, accesses, wanted=False)
        raise
    return 0


cdef int _leave_block(Graph graph, Stream stream, GraphAccessSet accesses, bint wanted) except -1:
    cdef RuntimeLock _runtime = lock_runtime()
    try:
        with nogil:
            expect_instantiation()
        return _conclude(graph, stream, accesses, wanted)
    finally:
        _retract(stream)


@contextmanager
def _capturing(type cls not None, Stream stream not None, int mode):
    cdef Graph graph = Graph.__new__(cls)
    cdef GraphAccessSet accesses = GraphAccessSet.__new__(GraphAccessSet)
    cdef bint wanted = False
    _enter_block(graph, stream, accesses, mode)
    try:
        yield graph
        wanted = True
    finally:
        _leave_block(graph, stream, accesses, wanted)


@cython.no_gc_clear
cdef class Graph:
    """Work that was captured once, by `Graph.capture`, and can be queued again in one call.

    It keeps alive what it touches. A replay is ordered with other work as its parts would be.
    """

    def __init__(self, *args, **kwargs):
        raise TypeError("a Graph comes from 'with Graph.capture(stream) as graph'")

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._stream is not None and not forked:
            stream_release(self._stream)

    @classmethod
    def capture(cls, stream, mode="thread_local"):
        """Return a context manager that yields a Graph, which is ready when the block ends.

        In the block, work queued on `stream`, and on streams that wait for it, is recorded and
        does not run. An exception discards it. `mode` is a CaptureMode.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        mode = parse_enum(CaptureMode, mode)
        return _capturing(cls, resolve_stream(0 if stream is None else stream, None), mode)

    cdef Code code(self):
        if self._accesses is None:
            raise ValueError("this Graph is closed")
        if self._code is None:
            raise ValueError("this Graph is still being captured; use it after the with block")
        return self._code

    cdef void release_parts(self) noexcept:
        # Nothing is released until the graph counts as closed, since releasing can run any code.
        cdef Stream stream = self._stream
        _parts = self._accesses, self._code
        self._stream = self._accesses = self._code = None
        if stream is not None and not forked:
            stream_release(stream)

    @property
    def is_capturing(self):
        """Whether the capture's block is still running."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self._capturing

    @property
    def handle(self):
        """The CUgraphExec, as an integer. cudamem does not see launches made with it."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Code code = self.code()
        code.capture_id = 0  # from now on only the driver knows when the last one is over
        return <uintptr_t>code.handle

    @property
    def device(self):
        """The Device that the graph runs on."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.stream.device

    @property
    def stream(self):
        """The Stream that the graph was captured on, which `launch` uses unless told another."""
        cdef RuntimeLock _runtime = lock_runtime()
        if self._stream is None:
            self.code()
        return reopened(self._stream)

    def launch(self, stream=None):
        """Queue a replay, on `stream` or the one that it was captured on."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Code code = self.code()
        cdef GraphAccessSet accesses = self._accesses
        cdef Stream chosen = self._stream
        cdef Operation op
        cdef CUresult status
        if stream is None:
            stream_confirm(chosen)
        else:
            chosen = code.own(stream, "graph")
        begin(&op, chosen, 0)
        try:
            if is_captured(op.timeline):  # the driver would ruin that capture
                fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                     "launching a graph inside a capture (queue its work again instead)")
            accesses.begin_replay(op.timeline, &op.awaited)
            with nogil:
                status = (before_running(code, &op)
                          or _launch(code.handle, op.handle, &self._launching))
                after_queueing(&op)
            accesses.end_replay(op.done, &op.awaited)
            note_run(code, op.done)
        finally:
            end(&op)
        check(status, "launching a graph")

    def close(self):
        """Let go of the graph and what it keeps alive. Queued replays still run; it never waits."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.release_parts()
        release_due(NO_WAIT)

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.code()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __reduce__(self):
        raise TypeError("a Graph cannot be pickled: it belongs to this process")

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._accesses is None:
            return "<Graph closed>"
        state = "capturing" if self._code is None else hex(<uintptr_t>self._code.handle)
        return f"<Graph {state} on device {self._stream._device.context.ordinal}>"
