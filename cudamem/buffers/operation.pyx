"""Making calls happen in the order written.

An operation looks up the queued work that it conflicts with, has its stream wait for that,
queues its own, and enters it in the ledger. On one stream this adds no driver call.
"""

from cudamem.buffers.base cimport (
    DEVICE_POOL,
    Watcher,
    drop_hold,
    range_of,
    require_open,
    root_of,
)
from cudamem.buffers.ledger cimport find_conflicts, note_use
from cudamem.driver.cuda cimport CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, CUDA_SUCCESS
from cudamem.driver.loader cimport check, require_driver
from cudamem.memory.pool cimport MemPool
from cudamem.runtime.stream cimport (
    add_last_use,
    resolve_stream,
    stream_acquire,
    stream_confirm,
    stream_release,
    stream_timeline,
)
from cudamem.runtime.timeline cimport (
    FOREIGN,
    OURS,
    enter,
    fence,
    leave,
    release,
    stream_wait,
    ticket_now,
    tickets_add,
    tickets_clear,
    tickets_wait,
)

from cudamem.driver.errors import CudaError

cdef enum:
    # From here on an event costs nothing beside the work, and a late one could cost overlap.
    LONG = 256 << 10


cdef Stream choose_stream(Buffer buf, object stream):
    """The stream that a `stream=` argument means for `buf`."""
    require_open(buf)
    cdef Stream chosen = buf._stream
    if stream is None:
        if chosen._ask_owner:
            stream_confirm(chosen)
        return chosen
    cdef int ordinal = chosen._device.context.ordinal
    chosen = resolve_stream(stream, chosen._device)
    if chosen._device.context.ordinal != ordinal:
        raise ValueError(f"the buffer is on device {ordinal}, "
                         f"but the stream is on device {chosen._device.context.ordinal}")
    return chosen


cdef int begin(Operation* op, Stream stream, uint64_t nbytes) except -1:
    op.timeline = stream_timeline(stream)
    stream_acquire(stream)
    op.stream = <PyObject*>stream
    op.handle = stream._handle
    op.nbytes = nbytes
    op.root_count = op.range_count = 0
    op.done.timeline = NULL
    return 0


cdef void use_range(Operation* op, Range used) noexcept:
    if used.low < used.high:
        find_conflicts(used, op.timeline, &op.awaited)
        op.ranges[op.range_count] = used
        op.range_count += 1


cdef int _hold(Operation* op, Buffer buf) except -1:
    require_open(buf)
    cdef Buffer root = root_of(buf)
    if root._source == DEVICE_POOL:
        if root._pool._arena.asleep:
            root._pool.refuse()
        (<MemPool>root._pool)._calls += 1
    root._holds += 1
    op.roots[op.root_count] = <PyObject*>root
    op.root_count += 1
    if root._born and root._home != op.timeline and buf._nbytes:
        tickets_add(&op.awaited, Ticket(root._home, root._born))
    return 0


cdef int use(Operation* op, Buffer buf, bint write) except -1:
    if write and buf._readonly and buf._open:
        raise ValueError("the destination is read-only")
    _hold(op, buf)
    (<Buffer>op.roots[op.root_count - 1])._touched = True
    use_range(op, range_of(buf, write))
    return 0


cdef void follow_consumers(Operation* op, Buffer buf) noexcept:
    """Also wait for what has been queued so far on the streams that took `buf` through DLPack."""
    cdef Watcher watcher
    cdef list watchers = root_of(buf)._watchers
    if watchers is not None:
        for watcher in watchers:
            if watcher.consumer and watcher.timeline != op.timeline:
                add_last_use(watcher.stream, watcher.timeline, &op.awaited)


cdef CUresult _wait(Operation* op) noexcept nogil:
    cdef CUresult status = enter(op.timeline.context, &op.pushed)
    for ticket in op.awaited:
        if status == CUDA_SUCCESS:
            status = stream_wait(op.timeline, op.handle, ticket)
    return status


cdef CUresult start(Operation* op) noexcept nogil:
    """Enter the context, and wait for the conflicts. `stop` must follow whatever the status."""
    cdef CUresult status = _wait(op)
    if status == CUDA_SUCCESS:
        op.done.timeline = op.timeline
        if op.nbytes >= LONG and op.timeline.reach == OURS and op.timeline.unfenced.load():
            fence(op.timeline, True)
    return status


cdef void stop(Operation* op) noexcept nogil:
    cdef Timeline* timeline = op.done.timeline
    if timeline != NULL and op.range_count:
        op.done = ticket_now(timeline)
        # A foreign stream's handle is in hand only now. If a fence fails, a later one serves.
        if timeline.reach == FOREIGN or op.nbytes >= LONG:
            fence(timeline, True)
        elif timeline.eager.load() > 0:
            timeline.eager.fetch_sub(1)
            fence(timeline, True)
    leave(op.pushed)


cdef void end(Operation* op) noexcept:
    cdef int index
    if op.done.timeline != NULL:
        for index in range(op.range_count):
            note_use(op.ranges[index], op.done, &op.awaited)
    if not op.awaited.empty():
        tickets_clear(&op.awaited)
    release(op.timeline)
    for index in range(op.root_count):
        if (<Buffer>op.roots[index])._source == DEVICE_POOL:
            (<MemPool>(<Buffer>op.roots[index])._pool)._calls -= 1
        drop_hold(<Buffer>op.roots[index])
    stream_release(<Stream>op.stream)


cdef int hand_over(Buffer buf, Stream stream, bint write) except -1:
    """Order `stream` after the queued work on `buf`, for another library to go on from there."""
    cdef Operation op
    cdef CUresult status = CUDA_SUCCESS
    begin(&op, stream, 0)
    try:
        _hold(&op, buf)
        use_range(&op, range_of(buf, write))
        if not op.awaited.empty():
            with nogil:
                status = _wait(&op)
                leave(op.pushed)
    finally:
        end(&op)
    return check(status, "ordering a stream after a buffer's queued work")


cdef int host_access(Range wanted) except -1:
    """Wait for the queued work that the host's own use of `wanted` must follow."""
    cdef Tickets tickets
    cdef CUresult status
    require_driver()
    find_conflicts(wanted, NULL, &tickets)
    if tickets.empty():
        return 0
    with nogil:
        status = tickets_wait(&tickets)
        tickets_clear(&tickets)
    return check(status, "waiting for queued copies")


cdef int refuse_capture(str what) except -1:
    raise CudaError(f"{what} cannot be captured in a graph; use the _async copies with a "
                    "PinnedHostBuffer", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
