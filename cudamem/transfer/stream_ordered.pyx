"""A copy that the stream drives, so that the caller returns at once however large it is.

A stream alternates transfers with host functions, over two chunks of a staging buffer. Each host
function finishes moving one chunk and sets helpers going on the other, which overlaps the next
transfer. None of them calls CUDA or needs the GIL, so none can deadlock.

The link idles while a stream is in a host function. So a long copy has two lanes: its second half
runs on a stream of its own, whose transfers fill those gaps.
"""

from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport (
    CU_EVENT_DISABLE_TIMING,
    CU_STREAM_NON_BLOCKING,
    CUDA_SUCCESS,
    CUevent,
    CUstream,
)
from cudamem.driver.guards cimport ScopeGuard, relax_capture_mode
from cudamem.driver.loader cimport cu
from cudamem.runtime.sync.timeline cimport stream_synchronize, stream_wait
from cudamem.runtime.threads cimport Task, destroy_stream, thread_limit, workers
from cudamem.runtime.upcalls cimport upcalls
from cudamem.transfer.pipelined cimport FEW_THREADS, queue_dma, uploads_past_cache
from cudamem.transfer.staging cimport (
    STREAM_ORDERED_BUFFERS,
    StagingBuffer,
    return_staging,
    stream_ordered_staging,
)
from cudamem.transfer.strided cimport gather, scatter

cdef enum:
    PIECE = 256 << 10
    LONG = 8  # chunks, from which a copy gets a second lane

cdef cppclass Runner:  # the chunk that is being moved in one lane of a staging buffer
    Task task
    Lane* lane
    uint64_t chunk_number
    atomic[uint64_t] claimed

cdef cppclass Runners:
    Runner items[STREAM_ORDERED_BUFFERS * LANES]

cdef Runners* _runners = new Runners()


cdef inline uint64_t _offset(Lane* lane, uint64_t chunk) noexcept nogil:
    return lane.start + chunk * lane.chunk


cdef inline uint64_t _length(Lane* lane, uint64_t chunk) noexcept nogil:
    return min(lane.chunk, lane.host.nbytes - _offset(lane, chunk))


cdef inline char* _place(Lane* lane, uint64_t chunk) noexcept nogil:
    return lane.memory + chunk % 2 * lane.chunk


cdef void _move(void* argument) noexcept nogil:
    cdef Runner* runner = <Runner*>argument
    cdef Lane* lane = runner.lane
    cdef uint64_t chunk = runner.chunk_number, length = _length(lane, chunk)
    cdef uint64_t piece = PIECE - PIECE % lane.host.itemsize
    cdef uint64_t start = runner.claimed.fetch_add(piece)
    while start < length:
        if lane.upload:
            gather(lane.host, _offset(lane, chunk) + start, min(piece, length - start),
                   _place(lane, chunk) + start)
        else:
            scatter(lane.host, _offset(lane, chunk) + start, min(piece, length - start),
                    _place(lane, chunk) + start)
        start = runner.claimed.fetch_add(piece)


cdef void _begin_chunk(Lane* lane, uint64_t chunk) noexcept nogil:
    cdef Runner* runner = <Runner*>lane.runner
    runner.lane = lane
    runner.chunk_number = chunk
    runner.claimed.store(0)
    runner.task.run = _move
    runner.task.argument = runner
    cdef uint64_t threads = thread_limit
    if lane.upload and threads > FEW_THREADS:  # the driver's thread needs a CPU more than they do
        threads -= threads // 4
    workers.post(&runner.task, <int>min(_length(lane, chunk) // PIECE, threads) - 1)


cdef void _end_chunk(Runner* runner) noexcept nogil:
    _move(runner)
    workers.join(&runner.task)


cdef void _host_step(void* argument) noexcept nogil:
    # Runs before the transfer of an upload's chunk, and after that of a download's.
    cdef Lane* lane = <Lane*>argument
    cdef Runner* runner = <Runner*>lane.runner
    cdef uint64_t chunk = lane.reached
    lane.reached += 1
    if lane.upload:
        if chunk == 0:
            _begin_chunk(lane, 0)
        _end_chunk(runner)
        if chunk + 1 < lane.chunks:
            _begin_chunk(lane, chunk + 1)
    else:
        if chunk:
            _end_chunk(runner)
        _begin_chunk(lane, chunk)
        if chunk + 1 == lane.chunks:
            _end_chunk(runner)


cdef CUresult _queue_chunk(Copy* copy, Lane* lane, uint64_t chunk, uint64_t* handed) noexcept nogil:
    """`handed` counts the lane's host functions."""
    cdef CUresult status = CUDA_SUCCESS
    if copy.upload:
        status = cu.cuLaunchHostFunc(copy.stream, _host_step, lane)
        handed[0] += status == CUDA_SUCCESS
    status = status or queue_dma(copy, _offset(lane, chunk), _place(lane, chunk),
                                 _length(lane, chunk))
    if status == CUDA_SUCCESS and not copy.upload:
        status = cu.cuLaunchHostFunc(copy.stream, _host_step, lane)
        handed[0] += status == CUDA_SUCCESS
    return status


cdef CUresult _follow(CUstream waiter, CUstream awaited) noexcept nogil:
    cdef CUevent event
    cdef CUresult status = cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING)
    if status == CUDA_SUCCESS:
        status = cu.cuEventRecord(event, awaited) or cu.cuStreamWaitEvent(waiter, event, 0)
        cu.cuEventDestroy(event)
    return status


cdef CUstream _fork(CUstream stream) noexcept nogil:
    """A new stream that starts where `stream` is now, or NULL."""
    cdef CUstream forked = NULL
    if cu.cuStreamCreateWithPriority(&forked, CU_STREAM_NON_BLOCKING, 0) != CUDA_SUCCESS:
        return NULL
    if _follow(forked, stream) != CUDA_SUCCESS:
        destroy_stream(forked)
        return NULL
    return forked


cdef CUresult _queue_lanes(Copy* copy, Lane* lanes, CUstream second) noexcept nogil:
    cdef CUresult drained, status = CUDA_SUCCESS
    cdef uint64_t handed[LANES]
    cdef uint64_t chunk
    cdef int index
    cdef Copy other = copy[0]
    other.stream, handed[0], handed[1] = second, 0, 0
    for chunk in range(lanes[0].chunks):
        status = status or _queue_chunk(copy, &lanes[0], chunk, &handed[0])
        if chunk < lanes[1].chunks:
            status = status or _queue_chunk(&other, &lanes[1], chunk, &handed[1])
    if second != NULL:
        status = status or _follow(copy.stream, second)
    if status != CUDA_SUCCESS:
        # No later host function will wait for the helpers that the last one sets going.
        drained = CUDA_SUCCESS if second == NULL else cu.cuStreamSynchronize(second)
        drained = stream_synchronize(copy.timeline, copy.stream) or drained
        for index in range(LANES):
            if drained != CUDA_SUCCESS:
                lanes[index].chunks = handed[index]  # so if it has yet to run, it sets none going
            workers.join(&(<Runner*>lanes[index].runner).task)
    return status


cdef CUresult _queue_copy(
    Copy* copy, Lane* lanes, StagingBuffer* staging, int number
) noexcept nogil:
    cdef ScopeGuard _relaxed = relax_capture_mode()
    cdef Layout* host = copy.host
    cdef uint64_t share = staging.size // LANES, chunk = share // 2 - share // 2 % host.itemsize
    cdef uint64_t chunks = (host.nbytes + chunk - 1) // chunk
    cdef CUstream second = _fork(copy.stream) if chunks >= LONG else NULL
    cdef uint64_t own = chunks if second == NULL else (chunks + 1) // 2
    cdef Runner* runners = &_runners.items[number * LANES]
    if copy.upload:
        host.past_cache = uploads_past_cache(host.nbytes)
    else:
        host.past_cache = host.nbytes >= share and thread_limit <= FEW_THREADS
    lanes[0] = Lane(host, copy.upload, runners, staging.memory, 0, chunk, own, 0)
    lanes[1] = Lane(
        host, copy.upload, runners + 1, staging.memory + share, own * chunk, chunk, chunks - own, 0)
    cdef CUresult status = _queue_lanes(copy, lanes, second)
    if second != NULL:
        destroy_stream(second)  # the driver keeps it until its work is over
    return status


cdef bint queue_stream_ordered(
    Copy* copy, StreamOrderedCopy* ordered, CUresult* status
) noexcept nogil:
    """Queue a copy, unless there is no staging buffer to be had."""
    cdef int number
    cdef StagingBuffer* staging = stream_ordered_staging(copy.timeline, &number)
    if staging == NULL:
        return False
    # Its last user may be a device that has failed, which is no reason for this copy to.
    if staging.last_use.timeline != NULL and (
            stream_wait(copy.timeline, copy.stream, staging.last_use) != CUDA_SUCCESS):
        return_staging(staging, NULL, fence_now=False)
        return False
    status[0] = _queue_copy(copy, ordered.lanes, staging, number)
    return_staging(staging, copy.timeline, fence_now=True)
    return True


cdef void _join_helpers() noexcept nogil:
    """After a device error the driver skips host functions, so none may have waited for these."""
    cdef int number
    for number in range(STREAM_ORDERED_BUFFERS * LANES):
        workers.join(&_runners.items[number].task)


upcalls.join_copy_helpers = _join_helpers
