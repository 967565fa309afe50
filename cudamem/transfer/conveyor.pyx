"""A copy that the calling thread drives, through one slot used as a ring.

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
from cudamem.memory.audit cimport seconds
from cudamem.runtime.timeline cimport Ticket, fence, host_wait, poll, ticket_now
from cudamem.runtime.workers cimport Task, pause, thread_limit, workers
from cudamem.transfer.layout cimport gather, is_plain, scatter


cdef extern from "cudamem/cpu.hpp" namespace "cudamem" nogil:
    void demote(char*, size_t)
    void prefetch(char*, size_t)
    void touch(char*)

cdef enum:
    KIB = 1 << 10
    MIB = 1 << 20
    MAX_PLACES = 1024  # pieces in a ring
    HUGE_PAGE = 2 * MIB
    LOOKAHEAD = 64 * MIB
    LARGEST_PIECE = 256 * KIB  # the link idles while the first are filled
    # A longer ring falls out of the shared cache, and a shorter one stays in the cores' own.
    # It may not be less than a side slot, in which an upload must never wrap.
    UPLOAD_RING = 32 * MIB

cdef cppclass Belt:
    Copy copy
    Feed* feed
    Task task
    char* ring
    uint64_t nbytes
    uint64_t piece  # bytes
    uint64_t count  # of pieces
    uint64_t places
    uint64_t batch  # the most pieces in one transfer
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
    deque[pair[uint64_t, uint64_t]] flights  # each transfer's last piece plus one, and its epoch


cdef CUresult queue_dma(Copy* copy, uint64_t offset, char* host, uint64_t nbytes) noexcept nogil:
    if copy.upload:
        return copy_up(copy.device + offset, host, nbytes, copy.stream)
    return copy_down(host, copy.device + offset, nbytes, copy.stream)


cdef inline uint64_t _offset(Belt* belt, uint64_t piece) noexcept nogil:
    return min(piece * belt.piece, belt.nbytes)


cdef inline char* _place(Belt* belt, uint64_t piece) noexcept nogil:
    return belt.ring + piece % belt.places * belt.piece


cdef void _move(Belt* belt, uint64_t piece) noexcept nogil:
    cdef uint64_t start = _offset(belt, piece), nbytes = _offset(belt, piece + 1) - start
    if belt.feed != NULL:
        if not belt.feed.fill(belt.feed.state, start, nbytes, _place(belt, piece)):
            belt.over.store(True)
            return
    elif belt.copy.upload:
        gather(belt.copy.host, start, nbytes, _place(belt, piece))
    else:
        scatter(belt.copy.host, start, nbytes, _place(belt, piece))
        if belt.demoting:
            demote(_place(belt, piece), nbytes)
    belt.moved[piece % belt.places].store(piece + 1)


cdef bint _move_one(Belt* belt) noexcept nogil:
    cdef uint64_t piece = belt.claimed.load()
    while piece < belt.open_until.load():
        if belt.claimed.compare_exchange_weak(piece, piece + 1):
            _move(belt, piece)
            return True
    return False


cdef bint _fault_ahead(Belt* belt) noexcept nogil:
    """Fault in one huge page of a new array, some way ahead of the pieces.

    That takes far longer than moving a piece, and would hold up the whole ring behind it.
    """
    cdef Layout* host = belt.copy.host
    cdef uint64_t address = belt.untouched.load()
    if address >= min(host.low + belt.claimed.load() * belt.piece + LOOKAHEAD, host.high):
        return False
    address = belt.untouched.fetch_add(HUGE_PAGE)
    if address < host.high:
        touch(<char*>address)
    return True


cdef void _help(void* argument) noexcept nogil:
    cdef Belt* belt = <Belt*>argument
    cdef int idle_turns = 0
    while belt.claimed.load() < belt.count and not belt.over.load():
        if _fault_ahead(belt) or _move_one(belt):
            idle_turns = 0
        else:
            pause(&idle_turns)


cdef CUresult _queue(Belt* belt, uint64_t until, bint tracked) noexcept nogil:
    cdef uint64_t start = _offset(belt, belt.queued), nbytes = _offset(belt, until) - start, epoch
    cdef CUresult status
    if belt.feed != NULL:
        status = belt.feed.send(belt.feed.state, start, nbytes, _place(belt, belt.queued))
    else:
        status = queue_dma(&belt.copy, start, _place(belt, belt.queued), nbytes)
    belt.queued = until
    if status == CUDA_SUCCESS and tracked:
        epoch = ticket_now(belt.copy.timeline).epoch
        belt.flights.push_back(pair[uint64_t, uint64_t](until, epoch))
        status = fence(belt.copy.timeline, True)
    return status


cdef inline uint64_t _batch_end(Belt* belt, uint64_t batch) noexcept nogil:
    cdef uint64_t wrap = (belt.queued // belt.places + 1) * belt.places
    return min(belt.queued + batch, wrap, belt.goal)


cdef CUresult _land(Belt* belt, bint wait) noexcept nogil:
    """Open the pieces that the oldest transfer stands in the way of, if it is over."""
    cdef Ticket ticket = Ticket(belt.copy.timeline, belt.flights.front().second)
    cdef CUresult status = CUDA_SUCCESS
    if wait:
        status = host_wait(ticket)
    elif not poll(ticket):
        status = CUDA_ERROR_NOT_READY
    if status == CUDA_SUCCESS:
        if belt.feed != NULL and seconds() > belt.deadline:
            belt.goal = belt.open_until.load()
        belt.open_until.store(min(
            belt.flights.front().first + (belt.places if belt.copy.upload else 0), belt.goal))
        belt.flights.pop_front()
    return status


cdef CUresult _drive(Belt* belt) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    cdef uint64_t until
    cdef int idle_turns = 0
    while status == CUDA_SUCCESS and min(belt.queued, belt.finished) < belt.goal:
        if belt.over.load():  # the feed has failed, and knows why
            return CUDA_ERROR_INVALID_VALUE
        while belt.moved[belt.finished % belt.places].load() == belt.finished + 1:
            belt.finished += 1
        # Transfers start small, so that the other side gets going, and double.
        until = _batch_end(belt, min(max(belt.queued, <uint64_t>2), belt.batch))
        if belt.copy.upload and until <= belt.finished:
            until = min(belt.finished, _batch_end(belt, belt.batch))
            status = _queue(belt, until, belt.queued + belt.places < belt.goal)
        elif not belt.copy.upload and belt.queued < until <= belt.finished + belt.places:
            status = _queue(belt, until, True)
        elif not belt.flights.empty() and _land(belt, False) == CUDA_SUCCESS:
            pass
        elif _move_one(belt) or _fault_ahead(belt):
            idle_turns = 0
        elif not belt.flights.empty() and belt.finished == belt.open_until.load():
            status = _land(belt, True)
        else:
            pause(&idle_turns)
    return status


cdef bint _is_untouched(Layout* host) noexcept nogil:
    cdef unsigned char resident = 1
    cdef uint64_t middle = (host.low + host.nbytes // 2) // 65536 * 65536
    return is_plain(host) and mincore(<void*>middle, 1, &resident) == 0 and not resident & 1


cdef void _plan(Belt* belt, uint64_t ring_size) noexcept nogil:
    cdef Layout* host = belt.copy.host
    belt.piece = 64 * KIB
    while belt.piece < LARGEST_PIECE and belt.piece * 128 < belt.nbytes:
        belt.piece *= 2
    # The device reads half as fast from a core's own cache as from memory. Only a long upload
    # outgrows those caches, and it does better to stay in the shared one.
    if belt.copy.upload:
        host.past_cache = belt.nbytes <= 64 * MIB or thread_limit <= FEW_THREADS
        ring_size = min(ring_size, <uint64_t>UPLOAD_RING)
    else:
        host.past_cache = belt.nbytes >= 4 * MIB * <uint64_t>min(thread_limit, <int>FEW_THREADS)
    # It also writes slowly over lines that a core still holds. Many cores can hold a short download
    # whole, and have the time to let go of it.
    belt.demoting = (thread_limit > FEW_THREADS and not host.past_cache
                     and 2 * MIB <= belt.nbytes < <uint64_t>thread_limit * MIB)
    belt.untouched.store(host.high)
    if not belt.copy.upload and host.nbytes >= 8 * MIB and _is_untouched(host):
        belt.untouched.store((host.low + HUGE_PAGE - 1) // HUGE_PAGE * HUGE_PAGE)
    belt.piece -= belt.piece % host.itemsize
    belt.count = belt.goal = (belt.nbytes + belt.piece - 1) // belt.piece
    belt.places = min(ring_size // belt.piece, <uint64_t>MAX_PLACES)
    # A download ends with the whole of its last transfer still to be moved.
    belt.batch = min(8 * MIB // belt.piece, belt.count // (2 if belt.copy.upload else 6))
    belt.batch = max(belt.batch, <uint64_t>2)
    belt.open_until.store(min(belt.places, belt.count) if belt.copy.upload else 0)


cdef CUresult convey(Copy* copy, Feed* feed, char* ring, uint64_t ring_size) noexcept nogil:
    """Run `copy`, or `feed` if there is one, until the host side is done with.

    Uploads may still be reading the ring.
    """
    if feed == NULL and copy.upload and copy.host.nbytes <= ONE_PIECE:
        copy.host.past_cache = copy.host.nbytes >= 32 * KIB
        gather(copy.host, 0, copy.host.nbytes, ring)
        if not copy.host.past_cache:  # the next small upload goes there; fetch it during the call
            prefetch(ring + copy.host.nbytes, min(copy.host.nbytes, <uint64_t>4 * KIB))
        return queue_dma(copy, 0, ring, copy.host.nbytes)
    cdef Belt* belt = new Belt()
    belt.copy = copy[0]
    belt.feed = feed
    belt.ring = ring
    belt.nbytes = copy.host.nbytes if feed == NULL else feed.nbytes
    belt.deadline = 0 if feed == NULL else seconds() + feed.patience
    _plan(belt, ring_size)
    belt.task.run = _help
    belt.task.argument = belt
    # Page faults and reads keep every CPU busy; otherwise the link is the limit, and some can rest.
    cdef uint64_t threads = thread_limit
    if feed == NULL and belt.untouched.load() == copy.host.high:
        threads -= threads // 8
    workers.post(&belt.task, <int>min(belt.count // 2, threads) - 1)
    cdef CUresult status = _drive(belt)
    belt.over.store(True)
    workers.join(&belt.task)
    if feed != NULL:
        feed.nbytes = _offset(belt, belt.goal)
    del belt
    return status
