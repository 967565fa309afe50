"""A copy that the calling thread drives, through one staging buffer used as a ring.

Helper threads move small pieces between the array and the ring, which spreads the work evenly.
Only the caller talks to the driver, in few, large transfers on its own stream: each one costs the
link several microseconds, and threads that share the driver spend their time on its lock.
"""

from posix.mman cimport mincore

from libcpp.atomic cimport atomic
from libcpp.deque cimport deque
from libcpp.pair cimport pair

from cudamem.driver.copying cimport copy_down, copy_up
from cudamem.driver.cuda cimport CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_READY, CUDA_SUCCESS
from cudamem.runtime.cpu cimport demote, prefetch, touch
from cudamem.runtime.sync.registry cimport SyncPoint
from cudamem.runtime.sync.timeline cimport fence, host_wait, point_now, poll
from cudamem.runtime.threads cimport Task, pause, thread_limit, workers
from cudamem.runtime.units cimport HUGE_PAGE, KIB, MIB, round_up, seconds
from cudamem.transfer.strided cimport gather, is_plain, scatter


cdef enum:
    PATIENCE = 32  # turns, or some tens of microseconds
    MAX_PLACES = 1024  # pieces in a ring
    LOOKAHEAD = 64 * MIB
    LARGEST_PIECE = 256 * KIB  # the link idles while the first are filled
    # A longer ring falls out of the shared cache, and a shorter one stays in the cores' own.
    # It may not be less than a side buffer, in which an upload must never wrap.
    UPLOAD_RING = 32 * MIB

cdef cppclass Pipeline:
    Copy copy
    Feed* feed
    Task task
    char* ring
    uint64_t nbytes
    uint64_t piece  # bytes
    uint64_t count  # of pieces
    uint64_t places
    uint64_t batch  # the most pieces in one transfer
    int helpers
    bint overseeing  # the caller moves a piece only if no helper is moving any
    bint demoting  # a download's pieces leave the helpers' caches once they are read
    atomic[uint64_t] claimed
    atomic[uint64_t] open_until  # the pieces before this one may be moved
    atomic[uint64_t] untouched  # the array's first huge page that nobody has faulted in
    atomic[bint] over
    atomic[uint64_t] moved[MAX_PLACES]  # one more than the last piece moved at each place
    uint64_t goal  # `count`, unless the feed's time is up
    double deadline
    uint64_t finished  # the caller has seen every piece before this one moved
    uint64_t queued
    deque[pair[uint64_t, uint64_t]] in_flight  # each transfer's last piece plus one, and its epoch


cdef CUresult queue_dma(Copy* copy, uint64_t offset, char* host, uint64_t nbytes) noexcept nogil:
    if copy.upload:
        return copy_up(copy.device + offset, host, nbytes, copy.stream)
    return copy_down(host, copy.device + offset, nbytes, copy.stream)


cdef inline uint64_t _offset(Pipeline* pipeline, uint64_t piece) noexcept nogil:
    return min(piece * pipeline.piece, pipeline.nbytes)


cdef inline char* _place(Pipeline* pipeline, uint64_t piece) noexcept nogil:
    return pipeline.ring + piece % pipeline.places * pipeline.piece


cdef void _move(Pipeline* pipeline, uint64_t piece) noexcept nogil:
    cdef uint64_t start = _offset(pipeline, piece), nbytes = _offset(pipeline, piece + 1) - start
    if pipeline.feed != NULL:
        if not pipeline.feed.fill(pipeline.feed.state, start, nbytes, _place(pipeline, piece)):
            pipeline.over.store(True)
            return
    elif pipeline.copy.upload:
        gather(pipeline.copy.host, start, nbytes, _place(pipeline, piece))
    else:
        scatter(pipeline.copy.host, start, nbytes, _place(pipeline, piece))
        if pipeline.demoting:
            demote(_place(pipeline, piece), nbytes)
    pipeline.moved[piece % pipeline.places].store(piece + 1)


cdef bint _move_one(Pipeline* pipeline) noexcept nogil:
    cdef uint64_t piece = pipeline.claimed.load()
    while piece < pipeline.open_until.load():
        if pipeline.claimed.compare_exchange_weak(piece, piece + 1):
            _move(pipeline, piece)
            return True
    return False


cdef bint _fault_ahead(Pipeline* pipeline) noexcept nogil:
    """Fault in one huge page of a new array, some way ahead of the pieces.

    That takes far longer than moving a piece, and would hold up the whole ring behind it.
    """
    cdef Layout* host = pipeline.copy.host
    cdef uint64_t address = pipeline.untouched.load()
    if address >= min(host.low + pipeline.claimed.load() * pipeline.piece + LOOKAHEAD, host.high):
        return False
    address = pipeline.untouched.fetch_add(HUGE_PAGE)
    if address < host.high:
        touch(<char*>address)
    return True


cdef void _help(void* argument) noexcept nogil:
    """A helper leaves when it has nothing to do, and is invited again when more pieces open."""
    cdef Pipeline* pipeline = <Pipeline*>argument
    cdef int idle_turns = 0
    while (pipeline.claimed.load() < pipeline.count and not pipeline.over.load()
           and idle_turns < PATIENCE):
        if _fault_ahead(pipeline) or _move_one(pipeline):
            idle_turns = 0
        else:
            pause(&idle_turns)


cdef CUresult _queue(Pipeline* pipeline, uint64_t until, bint tracked) noexcept nogil:
    cdef uint64_t start = _offset(pipeline, pipeline.queued)
    cdef uint64_t nbytes = _offset(pipeline, until) - start, epoch
    cdef CUresult status
    if pipeline.feed != NULL:
        status = pipeline.feed.send(pipeline.feed.state, start, nbytes,
                                    _place(pipeline, pipeline.queued))
    else:
        status = queue_dma(&pipeline.copy, start, _place(pipeline, pipeline.queued), nbytes)
    pipeline.queued = until
    if status == CUDA_SUCCESS and tracked:
        epoch = point_now(pipeline.copy.timeline).epoch
        pipeline.in_flight.push_back(pair[uint64_t, uint64_t](until, epoch))
        status = fence(pipeline.copy.timeline)
    return status


cdef inline uint64_t _batch_end(Pipeline* pipeline, uint64_t batch) noexcept nogil:
    cdef uint64_t wrap = (pipeline.queued // pipeline.places + 1) * pipeline.places
    return min(pipeline.queued + batch, wrap, pipeline.goal)


cdef CUresult _finish_transfer(Pipeline* pipeline, bint wait) noexcept nogil:
    """Open the pieces that the oldest transfer stands in the way of, if it is over."""
    cdef SyncPoint point = SyncPoint(pipeline.copy.timeline, pipeline.in_flight.front().second)
    cdef CUresult status = CUDA_SUCCESS
    if wait:
        status = host_wait(point)
    elif not poll(point):
        status = CUDA_ERROR_NOT_READY
    if status == CUDA_SUCCESS:
        if pipeline.feed != NULL and seconds() > pipeline.deadline:
            pipeline.goal = pipeline.open_until.load()
        pipeline.open_until.store(min(pipeline.in_flight.front().first
                                      + (pipeline.places if pipeline.copy.upload else 0),
                                      pipeline.goal))
        pipeline.in_flight.pop_front()
        workers.post(&pipeline.task, pipeline.helpers)
    return status


cdef inline bint _may_move(Pipeline* pipeline) noexcept nogil:
    return not pipeline.overseeing or pipeline.claimed.load() == pipeline.finished


cdef CUresult _drive(Pipeline* pipeline) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    cdef uint64_t until
    cdef int idle_turns = 0
    while status == CUDA_SUCCESS and min(pipeline.queued, pipeline.finished) < pipeline.goal:
        if pipeline.over.load():  # the feed has failed, and knows why
            return CUDA_ERROR_INVALID_VALUE
        while pipeline.moved[pipeline.finished % pipeline.places].load() == pipeline.finished + 1:
            pipeline.finished += 1
        # Transfers start small, so that the other side gets going, and double.
        until = _batch_end(pipeline, min(max(pipeline.queued, <uint64_t>2), pipeline.batch))
        if pipeline.copy.upload and until <= pipeline.finished:
            until = min(pipeline.finished, _batch_end(pipeline, pipeline.batch))
            status = _queue(pipeline, until, pipeline.queued + pipeline.places < pipeline.goal)
        elif (not pipeline.copy.upload
              and pipeline.queued < until <= pipeline.finished + pipeline.places):
            status = _queue(pipeline, until, tracked=True)
        elif (not pipeline.in_flight.empty()
              and _finish_transfer(pipeline, wait=False) == CUDA_SUCCESS):
            pass
        elif _may_move(pipeline) and (_move_one(pipeline) or _fault_ahead(pipeline)):
            idle_turns = 0
        elif not pipeline.in_flight.empty() and pipeline.finished == pipeline.open_until.load():
            status = _finish_transfer(pipeline, wait=True)
        else:
            pause(&idle_turns)
    return status


cdef bint is_untouched(uint64_t low, uint64_t high) noexcept nogil:
    """Whether a range seems new: no memory has been faulted in at its middle."""
    cdef unsigned char resident = 1
    cdef uint64_t middle = (low + (high - low) // 2) // 65536 * 65536
    return mincore(<void*>middle, 1, &resident) == 0 and not resident & 1


cdef bint uploads_past_cache(uint64_t nbytes) noexcept nogil:
    """The device reads half as fast from a core's own cache as from memory.

    Only a long upload outgrows those caches, and it does better to stay in the shared one.
    """
    return nbytes <= 64 * MIB or thread_limit <= FEW_THREADS


cdef void _plan(Pipeline* pipeline, uint64_t ring_size) noexcept nogil:
    cdef Layout* host = pipeline.copy.host
    cdef bint from_disk = pipeline.feed != NULL and pipeline.feed.disk_piece != 0
    pipeline.piece = pipeline.feed.disk_piece if from_disk else 64 * KIB
    while pipeline.piece < LARGEST_PIECE and pipeline.piece * 128 < pipeline.nbytes:
        pipeline.piece *= 2
    # While the caller waited for the disk, many helpers would fill the ring and stand idle.
    pipeline.overseeing = from_disk and thread_limit > FEW_THREADS
    if pipeline.copy.upload:
        host.past_cache = uploads_past_cache(pipeline.nbytes)
        if not from_disk:
            ring_size = min(ring_size, <uint64_t>UPLOAD_RING)
    else:
        host.past_cache = pipeline.nbytes >= 4 * MIB * <uint64_t>min(thread_limit, <int>FEW_THREADS)
    # The device writes slowly over lines that a core still holds. Many cores can hold a short
    # download whole, and have the time to let go of it.
    pipeline.demoting = (thread_limit > FEW_THREADS and not host.past_cache
                         and 2 * MIB <= pipeline.nbytes < <uint64_t>thread_limit * MIB)
    pipeline.untouched.store(host.high)
    if (not pipeline.copy.upload and host.nbytes >= 4 * MIB and is_plain(host)
            and is_untouched(host.low, host.high)):
        pipeline.untouched.store(round_up(host.low, HUGE_PAGE))
    pipeline.piece -= pipeline.piece % host.itemsize
    pipeline.count = pipeline.goal = (pipeline.nbytes + pipeline.piece - 1) // pipeline.piece
    pipeline.places = min(ring_size // pipeline.piece, <uint64_t>MAX_PLACES)
    # A download ends with the whole of its last transfer still to be moved.
    pipeline.batch = min(8 * MIB // pipeline.piece,
                         pipeline.count // (2 if pipeline.copy.upload else 6))
    pipeline.batch = 2 if from_disk else max(pipeline.batch, <uint64_t>2)
    pipeline.open_until.store(min(pipeline.places, pipeline.count) if pipeline.copy.upload else 0)


cdef CUresult run_pipelined(Copy* copy, Feed* feed, char* ring, uint64_t ring_size) noexcept nogil:
    """Run `copy`, or `feed` if there is one, until the host side is done with.

    Uploads may still be reading the ring.
    """
    if feed == NULL and copy.upload and copy.host.nbytes <= ONE_PIECE:
        copy.host.past_cache = copy.host.nbytes >= 32 * KIB
        gather(copy.host, 0, copy.host.nbytes, ring)
        if not copy.host.past_cache:  # the next small upload goes there; fetch it during the call
            prefetch(ring + copy.host.nbytes, min(copy.host.nbytes, <uint64_t>4 * KIB))
        return queue_dma(copy, 0, ring, copy.host.nbytes)
    cdef Pipeline* pipeline = new Pipeline()
    pipeline.copy = copy[0]
    pipeline.feed = feed
    pipeline.ring = ring
    pipeline.nbytes = copy.host.nbytes if feed == NULL else feed.nbytes
    pipeline.deadline = 0 if feed == NULL else seconds() + feed.time_limit
    _plan(pipeline, ring_size)
    pipeline.task.run = _help
    pipeline.task.argument = pipeline
    # Page faults and reads keep every CPU busy; otherwise the link is the limit, and some can rest.
    cdef uint64_t threads = thread_limit
    if feed == NULL and pipeline.untouched.load() == copy.host.high:
        threads -= threads // 8
    pipeline.helpers = <int>min(pipeline.count // (1 if pipeline.overseeing else 2), threads) - 1
    workers.post(&pipeline.task, pipeline.helpers)
    cdef CUresult status = _drive(pipeline)
    pipeline.over.store(True)
    workers.join(&pipeline.task)
    if feed != NULL:
        feed.nbytes = _offset(pipeline, pipeline.goal)
    del pipeline
    return status
