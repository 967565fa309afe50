# Making calls happen in the order written.
#
# An operation looks up the queued work that it conflicts with, has its stream wait for that, queues
# its own, and enters it in the hazard tracker. On one stream this adds no driver call. The steps
# are inline because a small fill or copy spends as long in them as in the driver:
#
#     begin
#     try: use ...; with nogil: before_queueing, the driver calls, after_queueing
#     finally: end

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport (
    Buffer,
    drop_hold,
    guard_owner,
    range_of,
    ready_point,
    require_open,
    root_of,
)
from cudamem.buffers.graph_access cimport note_captured
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult, CUstream
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport loaded
from cudamem.memory.unpooled cimport borrowed_memory
from cudamem.runtime.stream cimport LEGACY, Stream, stream_acquire, stream_release, stream_timeline
from cudamem.runtime.sync.hazards cimport Range, find_conflicts, generation, note_use
from cudamem.runtime.sync.registry cimport (
    OURS,
    SyncPoint,
    SyncSet,
    Timeline,
    enter_context,
    release_timeline,
    retain_timeline,
)
from cudamem.runtime.sync.timeline cimport add_point, fence, is_captured, point_now, stream_wait

cdef enum:
    # From here on an event costs nothing beside the work, and a late one could cost overlap.
    LONG = 256 << 10


cdef struct Operand:
    Range range
    PyObject* buffer  # borrowed from the caller; NULL for a plain host array
    bint first_contents  # of a buffer that nobody else has seen yet


cdef cppclass Operation:
    PyObject* stream
    Operand* operands  # `pair`, unless the caller has more and points it elsewhere after `begin`
    Operand pair[2]
    int count
    uint64_t nbytes
    CUstream handle
    Timeline* timeline
    SyncSet awaited
    SyncPoint done  # no timeline unless work may have been queued
    ContextGuard entered  # from `before_queueing` to `after_queueing`


cdef Stream other_stream(Buffer buf, object stream)
cdef int refuse_write() except -1
cdef int refuse_capture(str what) except -1
cdef int order_stream_after(Buffer buf, Stream stream, bint write) except -1
cdef int host_access(Range) except -1
cdef int await_libraries(Buffer buf) except -1


cdef inline Stream choose_stream(Buffer buf, object stream):
    """The stream that a `stream=` argument means for `buf`."""
    if stream is None and buf._open and buf._stream._creator is None:
        return buf._stream
    return other_stream(buf, stream)


cdef inline int begin(Operation* op, Stream stream, uint64_t nbytes) except -1:
    if stream._ownership == LEGACY and loaded:
        op.timeline = retain_timeline(stream._timeline)
    else:
        op.timeline = stream_timeline(stream)
    stream_acquire(stream)
    op.stream = <PyObject*>stream
    op.handle = stream._handle
    op.nbytes = nbytes
    op.operands = op.pair
    op.count = 0
    op.done.timeline = NULL
    return 0


cdef inline bint repeats(Buffer buf, Timeline* timeline, bint write) noexcept:
    """Whether the hazard tracker holds nothing for `buf` but this same use, on this same stream."""
    return (buf._generation == generation and buf._sole_use.point.timeline == timeline
            and buf._sole_use.write == write)


cdef inline void use_range(Operation* op, Range used) noexcept:
    op.operands[op.count] = Operand(used, NULL, False)
    op.count += 1
    find_conflicts(used, op.timeline, &op.awaited)


cdef inline int use(Operation* op, Buffer buf, bint write, bint first_contents) except -1:
    cdef Buffer root = root_of(buf)
    require_open(buf)
    if write and buf._readonly:
        refuse_write()
    root._holds += 1
    op.operands[op.count] = Operand(range_of(buf, write), <PyObject*>buf, first_contents)
    op.count += 1
    if root._resource is not None:
        root._resource.begin_call(buf._ptr)
    if buf._nbytes == 0:
        return 0
    if root._allocation.ready_epoch and root._allocation.timeline != op.timeline:
        add_point(&op.awaited, ready_point(root))
    if not first_contents and not repeats(buf, op.timeline, write):
        find_conflicts(range_of(buf, write), op.timeline, &op.awaited)
    return 0


cdef inline CUresult _queue_waits(Operation* op) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    for point in op.awaited:
        status = status or stream_wait(op.timeline, op.handle, point)
    return status


cdef inline CUresult wait_for_conflicts(Operation* op) noexcept nogil:
    """For an operation that queues no work of its own."""
    cdef ContextGuard entered = enter_context(op.timeline.context)
    return entered.status or _queue_waits(op)


cdef inline CUresult before_queueing(Operation* op) noexcept nogil:
    """Enter the context, and wait for the conflicts. `after_queueing` must always follow."""
    op.entered = enter_context(op.timeline.context)
    cdef CUresult status = op.entered.status or _queue_waits(op)
    if status == CUDA_SUCCESS:
        op.done.timeline = op.timeline
        if op.nbytes >= LONG and op.timeline.kind.load() == OURS and op.timeline.unfenced.load():
            fence(op.timeline)
    return status


cdef inline void after_queueing(Operation* op) noexcept nogil:
    cdef Timeline* timeline = op.done.timeline
    if timeline != NULL:
        op.done = point_now(timeline)
        # Only our own streams can be reached later. If a fence fails, a later one serves.
        if timeline.kind.load() != OURS or op.nbytes >= LONG:
            fence(timeline)
        elif timeline.eager_fences.load() > 0:
            timeline.eager_fences.fetch_sub(1)
            fence(timeline)
    op.entered.reset()


cdef inline void _end_use(Operation* op, Operand* operand, Buffer buf) noexcept:
    cdef Buffer root = root_of(buf)
    if op.done.timeline == NULL:
        pass
    elif (operand.first_contents and op.timeline == root._allocation.timeline
          and not is_captured(op.timeline)):
        root._allocation.ready_epoch = op.done.epoch
        root._ready_wrote = True
    elif repeats(buf, op.timeline, operand.range.write):
        buf._sole_use.point.epoch = max(buf._sole_use.point.epoch, op.done.epoch)
    else:
        root._tracked = True
        buf._sole_use = note_use(operand.range, op.done, &op.awaited)
        buf._generation = 0 if buf._sole_use == NULL else generation
        if is_captured(op.timeline):
            note_captured(op.timeline, operand.range, root)


cdef inline void end(Operation* op) noexcept:
    cdef int index
    cdef Operand* operand
    for index in range(op.count):
        operand = &op.operands[index]
        if operand.buffer != NULL:
            _end_use(op, operand, <Buffer>operand.buffer)
        elif op.done.timeline != NULL:
            note_use(operand.range, op.done, &op.awaited)
            if is_captured(op.timeline):
                note_captured(op.timeline, operand.range, None)
    op.awaited.clear()
    # Last, because releasing memory can run any code.
    for index in range(op.count):
        if op.operands[index].buffer != NULL:
            root = root_of(<Buffer>op.operands[index].buffer)
            if root._resource is not None:
                root._resource.end_call(op.operands[index].range.low)
            if root._resource is borrowed_memory and op.done.timeline != NULL:
                guard_owner(root, op.done)
            drop_hold(root)
    release_timeline(op.timeline)
    stream_release(<Stream>op.stream)
