"""A copy that the stream drives, so that the caller returns at once however large it is.

The stream alternates transfers with host functions, over the two halves of a staging buffer. Each
host function finishes moving one half and sets helpers going on the other, which overlaps the next
transfer. None of them calls CUDA or needs the GIL, so none can deadlock.
"""

from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport CUDA_SUCCESS
from cudamem.driver.loader cimport cu
from cudamem.runtime.sync.timeline cimport stream_synchronize, stream_wait
from cudamem.runtime.threads cimport Task, thread_limit, workers
from cudamem.runtime.upcalls cimport upcalls
from cudamem.transfer.pipelined cimport FEW_THREADS, queue_dma
from cudamem.transfer.staging cimport (
    STREAM_ORDERED_BUFFERS,
    StagingBuffer,
    return_staging,
    stream_ordered_staging,
)
from cudamem.transfer.strided cimport gather, scatter

cdef enum:
    PIECE = 256 << 10

cdef cppclass Runner:  # the chunk that is being moved in one staging buffer
    Task task
    StreamOrderedCopy* ordered
    char* memory
    uint64_t chunk_number
    atomic[uint64_t] claimed

cdef cppclass Runners:
    Runner of_buffer[STREAM_ORDERED_BUFFERS]

cdef Runners* _runners = new Runners()


cdef inline uint64_t _length(StreamOrderedCopy* ordered, uint64_t chunk) noexcept nogil:
    return min(ordered.chunk, ordered.host.nbytes - chunk * ordered.chunk)


cdef inline char* _half(StreamOrderedCopy* ordered, uint64_t chunk) noexcept nogil:
    return (<Runner*>ordered.runner).memory + chunk % 2 * ordered.chunk


cdef void _move(void* argument) noexcept nogil:
    cdef Runner* runner = <Runner*>argument
    cdef StreamOrderedCopy* ordered = runner.ordered
    cdef uint64_t chunk = runner.chunk_number, length = _length(ordered, chunk)
    cdef uint64_t piece = PIECE - PIECE % ordered.host.itemsize
    cdef uint64_t start = runner.claimed.fetch_add(piece)
    while start < length:
        if ordered.upload:
            gather(ordered.host, chunk * ordered.chunk + start, min(piece, length - start),
                   _half(ordered, chunk) + start)
        else:
            scatter(ordered.host, chunk * ordered.chunk + start, min(piece, length - start),
                    _half(ordered, chunk) + start)
        start = runner.claimed.fetch_add(piece)


cdef void _begin_chunk(StreamOrderedCopy* ordered, uint64_t chunk) noexcept nogil:
    cdef Runner* runner = <Runner*>ordered.runner
    runner.ordered = ordered
    runner.chunk_number = chunk
    runner.claimed.store(0)
    runner.task.run = _move
    runner.task.argument = runner
    workers.post(&runner.task,
                 <int>min(_length(ordered, chunk) // PIECE, <uint64_t>thread_limit) - 1)


cdef void _end_chunk(Runner* runner) noexcept nogil:
    _move(runner)
    workers.join(&runner.task)


cdef void _host_step(void* argument) noexcept nogil:
    # Runs before the transfer of an upload's chunk, and after that of a download's.
    cdef StreamOrderedCopy* ordered = <StreamOrderedCopy*>argument
    cdef Runner* runner = <Runner*>ordered.runner
    cdef uint64_t chunk = ordered.reached
    ordered.reached += 1
    if ordered.upload:
        if chunk == 0:
            _begin_chunk(ordered, 0)
        _end_chunk(runner)
        if chunk + 1 < ordered.chunks:
            _begin_chunk(ordered, chunk + 1)
    else:
        if chunk:
            _end_chunk(runner)
        _begin_chunk(ordered, chunk)
        if chunk + 1 == ordered.chunks:
            _end_chunk(runner)


cdef CUresult _queue_chunks(Copy* copy, StreamOrderedCopy* ordered) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    cdef uint64_t chunk = 0, handed = 0
    while status == CUDA_SUCCESS and chunk < ordered.chunks:
        if copy.upload:
            status = cu.cuLaunchHostFunc(copy.stream, _host_step, ordered)
            handed += status == CUDA_SUCCESS
        status = status or queue_dma(copy, chunk * ordered.chunk, _half(ordered, chunk),
                                     _length(ordered, chunk))
        if status == CUDA_SUCCESS and not copy.upload:
            status = cu.cuLaunchHostFunc(copy.stream, _host_step, ordered)
            handed += status == CUDA_SUCCESS
        chunk += 1
    if status != CUDA_SUCCESS:
        # No later host function will wait for the helpers that the last one sets going.
        if stream_synchronize(copy.timeline, copy.stream) != CUDA_SUCCESS:
            ordered.chunks = handed  # so if it has yet to run, it must set none going
        workers.join(&(<Runner*>ordered.runner).task)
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
    cdef Runner* runner = &_runners.of_buffer[number]
    if runner.memory == NULL:
        runner.memory = staging.memory
    cdef uint64_t chunk = staging.size // 2 - staging.size // 2 % copy.host.itemsize
    copy.host.past_cache = copy.upload or (
        copy.host.nbytes >= staging.size and thread_limit <= FEW_THREADS)
    ordered[0] = StreamOrderedCopy(copy.host, copy.upload, runner, chunk,
                                   (copy.host.nbytes + chunk - 1) // chunk, 0)
    status[0] = _queue_chunks(copy, ordered)
    return_staging(staging, copy.timeline, fence_now=True)
    return True


cdef void _join_helpers() noexcept nogil:
    """After a device error the driver skips host functions, so none may have waited for these."""
    cdef int number
    for number in range(STREAM_ORDERED_BUFFERS):
        workers.join(&_runners.of_buffer[number].task)


upcalls.join_copy_helpers = _join_helpers
