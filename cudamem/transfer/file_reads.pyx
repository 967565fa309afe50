"""Reading parts of a file, each to an address of its own, in one pass on several threads.

The parts are laid end to end and cut into pieces. A thread fills a piece from the page cache, from
the disk directly or from a memory map, and converts it. For the device, it fills the staging ring.
"""

from posix.mman cimport (
    MADV_DONTFORK,
    MADV_HUGEPAGE,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)

from libc.errno cimport ENOMEM
from libc.string cimport memcpy

from cudamem.driver.copying cimport copy_up
from cudamem.driver.cuda cimport CUDA_SUCCESS
from cudamem.driver.guards cimport ScopeGuard, locked
from cudamem.runtime.ranges cimport range_at
from cudamem.runtime.threads cimport run_shared
from cudamem.runtime.units cimport KIB, MIB, round_up, seconds
from cudamem.transfer.casts cimport cast_floats
from cudamem.transfer.direct_reads cimport DISK_BLOCK, WINDOW, is_uncached, move_window, set_direct
from cudamem.transfer.files cimport read_exactly, read_guarded
from cudamem.transfer.pipelined cimport Feed
from cudamem.transfer.route cimport copy_pipelined
from cudamem.transfer.strided cimport Layout, gather, swap_bytes

cdef enum:
    LARGE_PIECE = WINDOW - DISK_BLOCK  # one direct read covers it, wherever it starts
    UNCAST = 256 * KIB  # read and cast at a time, so as to stay in the core's cache
    SCRATCH = UNCAST + 2 * WINDOW  # with room to align the window
    LEAST_DIRECT = 8 * MIB  # less is not worth asking about
    SAMPLES = 9
    LARGEST_GAP = 64 * KIB  # between extents that share a direct read


cdef struct MappedPiece:
    Layout* host
    uint64_t offset
    uint64_t nbytes
    char* packed


cdef cppclass HostPart:
    FileRead* read
    atomic[uint64_t] claimed  # bytes
    uint64_t piece
    double deadline


cdef inline uint64_t _total(FileRead* read) noexcept nogil:
    return read.extents.back().end


cdef inline double _part_seconds(FileRead* read) noexcept nogil:
    """How long Ctrl-C may have to wait. Between parts the disk's queue runs dry."""
    return 0.5 if read.direct else 0.1


cdef inline uint64_t _file_offset(FileRead* read, Extent* extent, uint64_t position) noexcept nogil:
    cdef uint64_t into = extent.nbytes - (extent.end - position)
    return extent.offset + into // read.wanted.size * read.stored.size


cdef bint _is_mostly_uncached(FileRead* read) noexcept nogil:
    cdef uint64_t position, share = _total(read) // SAMPLES
    # Asking can bring a page in, so the next read must not ask about the same ones.
    cdef uint64_t phase = <uint64_t>(seconds() * 1e9) * DISK_BLOCK % share
    cdef int sample, uncached = 0
    cdef Extent* extent
    for sample in range(SAMPLES):
        position = sample * share + phase
        extent = range_at[Extent](read.extents, position)
        uncached += is_uncached(read.descriptor, _file_offset(read, extent, position))
        if max(uncached, sample + 1 - uncached) > SAMPLES // 2:
            break
    return uncached > SAMPLES // 2


cdef void start_reading(FileRead* read) noexcept nogil:
    read.done = 0
    read.outcome.store(0)
    read.direct = (read.direct and _total(read) >= LEAST_DIRECT
                   and _is_mostly_uncached(read) and set_direct(read.descriptor, True))


cdef void finish_reading(FileRead* read) noexcept nogil:
    if read.direct:
        set_direct(read.descriptor, False)
    for scratch in read.idle:
        munmap(scratch.uncast, SCRATCH)
    read.idle.clear()


cdef bint _take_scratch(FileRead* read, Scratch* scratch) noexcept nogil:
    cdef ScopeGuard lock = locked(read.lock)
    if not read.idle.empty():
        scratch[0] = read.idle.back()
        read.idle.pop_back()
        return True
    lock.reset()
    cdef void* memory = mmap(NULL, SCRATCH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                             -1, 0)
    if memory == MAP_FAILED:
        return False
    scratch.uncast = <char*>memory
    scratch.window = Window(<char*>round_up(<uint64_t>memory + UNCAST, WINDOW), 0, 0)
    if read.direct:
        madvise(scratch.window.memory, WINDOW, MADV_HUGEPAGE)
        # After a fork, a direct read that is under way could land in the child's pages.
        madvise(memory, SCRATCH, MADV_DONTFORK)
    return True


cdef void _return_scratch(FileRead* read, Scratch* scratch) noexcept nogil:
    cdef ScopeGuard _lock = locked(read.lock)
    read.idle.push_back(scratch[0])


cdef uint64_t _reach(FileRead* read, Extent* extent, uint64_t end) noexcept nogil:
    """How far in the file to read for the piece that ends at `end`: on through close extents."""
    cdef uint64_t furthest = _file_offset(read, extent, extent.end) + WINDOW
    while (extent.end < end and extent.offset < furthest
           and extent[1].offset - _file_offset(read, extent, extent.end) <= LARGEST_GAP):
        extent += 1
    return _file_offset(read, extent, min(end, extent.end))


cdef int _read_directly(
    FileRead* read, Window* window, Extent* extent, uint64_t end, uint64_t offset, uint64_t nbytes,
    char* packed,
) noexcept nogil:
    cdef uint64_t length
    cdef int outcome
    while nbytes:
        if not window.start <= offset < window.end:
            outcome = move_window(window, read.descriptor, offset, _reach(read, extent, end))
            if outcome:
                return outcome
        length = min(nbytes, window.end - offset)
        memcpy(packed, window.memory + (offset - window.start), length)
        offset, nbytes, packed = offset + length, nbytes - length, packed + length
    return 0


cdef void _gather_piece(void* argument) noexcept nogil:
    cdef MappedPiece* piece = <MappedPiece*>argument
    gather(piece.host, piece.offset, piece.nbytes, piece.packed)


cdef int _fetch(
    FileRead* read, Scratch* scratch, Extent* extent, uint64_t end, uint64_t offset,
    uint64_t nbytes, char* packed,
) noexcept nogil:
    """Get stored bytes of an extent, in the machine's order, for the piece that ends at `end`."""
    cdef MappedPiece piece = MappedPiece(read.copy.host, offset, nbytes, packed)
    cdef int outcome
    if read.descriptor < 0:
        return read_guarded(_gather_piece, &piece)
    if read.direct:
        outcome = _read_directly(read, &scratch.window, extent, end, offset, nbytes, packed)
    else:
        outcome = read_exactly(read.descriptor, offset, nbytes, packed)
    swap_bytes(read.copy.host, packed, nbytes)
    return outcome


cdef int _fill_extents(
    FileRead* read, Scratch* scratch, uint64_t start, uint64_t end, char* packed
) noexcept nogil:
    cdef Extent* extent = range_at[Extent](read.extents, start)
    cdef uint64_t count, position = start
    cdef char* target
    cdef int outcome = 0
    while position < end and outcome == 0:
        if position == extent.end:
            extent += 1
        if packed == NULL:
            target = <char*>(extent.target + extent.nbytes - (extent.end - position))
        else:
            target = packed + (position - start)
        count = (min(end, extent.end) - position) // read.wanted.size
        if read.casts:
            count = min(count, UNCAST // read.stored.size)
        outcome = _fetch(read, scratch, extent, end, _file_offset(read, extent, position),
                         count * read.stored.size, scratch.uncast if read.casts else target)
        if read.casts and outcome == 0:
            cast_floats(&read.wanted, target, &read.stored, scratch.uncast, count)
        position += count * read.wanted.size
    return outcome


cdef bint _fill(void* state, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil:
    """Fill a piece that is `offset` past `done`: at `packed`, or else at the extents' targets."""
    cdef FileRead* read = <FileRead*>state
    cdef uint64_t start = read.done + offset
    cdef Scratch scratch
    cdef int outcome = ENOMEM
    if not (read.casts or read.direct):
        outcome = _fill_extents(read, NULL, start, start + nbytes, packed)
    elif _take_scratch(read, &scratch):
        outcome = _fill_extents(read, &scratch, start, start + nbytes, packed)
        _return_scratch(read, &scratch)
    if outcome:
        read.outcome.store(outcome)
    return outcome == 0


cdef CUresult _send(void* state, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil:
    cdef FileRead* read = <FileRead*>state
    cdef Extent* extent = range_at[Extent](read.extents, read.done + offset)
    cdef uint64_t left, length, sent = 0
    cdef CUresult status = CUDA_SUCCESS
    while sent < nbytes and status == CUDA_SUCCESS:
        left = extent.end - read.done - offset - sent
        length = min(left, nbytes - sent)
        status = copy_up(extent.target + extent.nbytes - left, packed + sent, length,
                         read.copy.stream)
        sent += length
        extent += 1
    return status


cdef CUresult upload_next_part(FileRead* read) noexcept nogil:
    """Go on from `done` for a fraction of a second, and wait for that much to land."""
    cdef Feed feed = Feed(_fill, _send, read, _total(read) - read.done, _part_seconds(read),
                          LARGE_PIECE if read.direct else 0)
    cdef CUresult status = copy_pipelined(&read.copy, &feed)
    if status == CUDA_SUCCESS and read.outcome.load() == 0:
        read.done += feed.nbytes
    return status


cdef void _fill_host_pieces(void* argument) noexcept nogil:
    cdef HostPart* part = <HostPart*>argument
    cdef uint64_t offset, left = _total(part.read) - part.read.done
    while part.read.outcome.load() == 0:
        offset = part.claimed.fetch_add(part.piece)
        if offset >= left:
            return
        _fill(part.read, offset, min(part.piece, left - offset), NULL)
        if seconds() > part.deadline:
            return


cdef void read_next_part_to_host(FileRead* read) noexcept nogil:
    """Like `upload_next_part`, for targets in host memory."""
    cdef HostPart part
    cdef uint64_t left = _total(read) - read.done
    part.read = read
    part.claimed.store(0)
    part.piece = LARGE_PIECE - LARGE_PIECE % read.copy.host.itemsize
    part.deadline = seconds() + _part_seconds(read)
    run_shared(_fill_host_pieces, &part, <int>min(left // part.piece + 1, <uint64_t>1024))
    read.done += min(part.claimed.load(), left)
