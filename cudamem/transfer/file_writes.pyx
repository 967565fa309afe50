"""Writing arrays end to end into a file. Each thread stages a piece, writes it, and takes the next.

Buffered writes to one file take turns, and direct ones do not, so several threads use O_DIRECT.
They wait for the disk, so they are not the copy engine's helpers, which the program needs.
"""

from posix.types cimport pid_t
from posix.unistd cimport getpid, pwrite

from libc.errno cimport EFAULT, EINTR, EINVAL, errno
from libc.string cimport memcpy

from cudamem.driver.copying cimport copy_down
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked, relax_capture_mode
from cudamem.runtime.ranges cimport range_at
from cudamem.runtime.sync.registry cimport enter_context
from cudamem.runtime.sync.timeline cimport stream_synchronize
from cudamem.runtime.threads cimport Workers, file_writes
from cudamem.runtime.units cimport seconds
from cudamem.transfer.direct_reads cimport set_direct
from cudamem.transfer.files cimport guard_maps, read_guarded
from cudamem.transfer.pitched cimport queue_packed_range
from cudamem.transfer.strided cimport MAX_SWAPPED_ITEM, gather


cdef extern from "<fcntl.h>" nogil:
    # Unlike posix_fallocate, it does not fall back on writing to every block.
    int fallocate(int descriptor, int mode, long offset, long length)

cdef struct HostRange:
    Layout* layout
    uint64_t offset
    uint64_t nbytes
    char* packed

cdef Workers* _writers = NULL
cdef pid_t _writers_process = 0


cdef int reserve(int descriptor, uint64_t nbytes) noexcept nogil:
    """Give a file its blocks, so that it can be written in any order. Gives errno or 0."""
    while fallocate(descriptor, 0, 0, nbytes) != 0:
        if errno != EINTR:
            return errno
    return 0


cdef void _gather_range(void* argument) noexcept nogil:
    """A piece may begin or end within an item, whose byte order can only be changed whole."""
    cdef HostRange left = (<HostRange*>argument)[0]
    cdef char[MAX_SWAPPED_ITEM] item
    cdef uint64_t itemsize = left.layout.itemsize, skip, length
    while left.nbytes:
        skip = left.offset % itemsize
        if skip or left.nbytes < itemsize:
            length = min(itemsize - skip, left.nbytes)
            gather(left.layout, left.offset - skip, itemsize, item)
            memcpy(left.packed, &item[skip], length)
        else:
            length = left.nbytes - left.nbytes % itemsize
            gather(left.layout, left.offset, length, left.packed)
        left = HostRange(left.layout, left.offset + length, left.nbytes - length,
                         left.packed + length)


cdef CUresult _queue_download(
    Source* source, uint64_t offset, uint64_t nbytes, char* packed
) noexcept nogil:
    cdef Lane* lane = source.lane
    cdef ContextGuard entered = enter_context(lane.timeline.context)
    if source.layout.axes.empty():
        return entered.status or copy_down(packed, <uint64_t>source.layout.base + offset, nbytes,
                                           lane.stream)
    cdef ScopeGuard _lock = locked(lane.queueing)
    return (entered.status
            or queue_packed_range(&source.layout, offset, nbytes, lane.scratch,
                                  lane.timeline.context.device, lane.stream)
            or copy_down(packed, lane.scratch, nbytes, lane.stream))


cdef CUresult _await(Lane* lane) noexcept nogil:
    cdef ScopeGuard _relaxed = relax_capture_mode()
    cdef ContextGuard entered = enter_context(lane.timeline.context)
    return entered.status or stream_synchronize(lane.timeline, lane.stream)


cdef bint _stage(FileWrite* write, uint64_t start, uint64_t nbytes, char* staged) noexcept nogil:
    cdef Source* source = range_at[Source](write.sources, start)
    cdef Lane* busy = NULL
    cdef HostRange part
    cdef uint64_t filled = 0, left
    cdef CUresult status = CUDA_SUCCESS
    cdef int outcome = 0
    while filled < nbytes and status == CUDA_SUCCESS and outcome == 0:
        left = source.end - start - filled
        part = HostRange(&source.layout, source.layout.nbytes - left, min(left, nbytes - filled),
                         staged + filled)
        if source.lane == NULL:
            outcome = read_guarded(_gather_range, &part)
        else:
            if busy != NULL and busy != source.lane:
                status = _await(busy)
            busy = source.lane
            status = status or _queue_download(source, part.offset, part.nbytes, part.packed)
        filled += part.nbytes
        source += 1
    if busy != NULL:
        awaited = _await(busy)
        status = status or awaited
    if status != CUDA_SUCCESS:
        write.status.store(status)
    if outcome:
        write.outcome.store(outcome)
    return status == CUDA_SUCCESS and outcome == 0


cdef void _zero_padding(
    FileWrite* write, uint64_t start, uint64_t nbytes, char* staged
) noexcept nogil:
    cdef Source* source = range_at[Source](write.sources, start)
    cdef uint64_t length, at, index
    while nbytes:
        length = min(source.end - start, nbytes)
        if not source.mask.empty():
            at = (source.layout.nbytes - (source.end - start)) % source.mask.size()
            for index in range(length):
                staged[index] &= source.mask[at]
                at = at + 1 if at + 1 < source.mask.size() else 0
        start, nbytes, staged = start + length, nbytes - length, staged + length
        source += 1


cdef bint _store(FileWrite* write, uint64_t start, uint64_t nbytes, char* staged) noexcept nogil:
    cdef bint refused = False
    cdef Py_ssize_t count
    while nbytes:
        count = pwrite(write.descriptor, staged, nbytes, start)
        if count >= 0:
            start, nbytes, staged = start + count, nbytes - count, staged + count
        elif errno in (EINVAL, EFAULT) and not refused:  # it took O_DIRECT, but not such a write
            refused = True
            set_direct(write.descriptor, False)
        elif errno != EINTR:
            write.outcome.store(errno)
            return False
    return True


cdef void _write_piece(FileWrite* write, uint64_t start, uint64_t nbytes, int slot) noexcept nogil:
    cdef char* staged = write.staging + slot * write.piece
    if _stage(write, start, nbytes, staged):
        _zero_padding(write, start, nbytes, staged)
        if _store(write, start, nbytes, staged):
            return
    write.stopped.store(True)


cdef bint _write_whole_piece(FileWrite* write, int slot) noexcept nogil:
    """Says whether there was one left."""
    cdef uint64_t start = write.claimed.fetch_add(write.piece)
    if write.stopped.load() or start + write.piece > write.sources.back().end:
        return False
    _write_piece(write, start, write.piece, slot)
    return True


cdef void _help(void* argument) noexcept nogil:
    cdef FileWrite* write = <FileWrite*>argument
    cdef int slot = write.started.fetch_add(1)
    while _write_whole_piece(write, slot):
        pass


cdef void start_write(FileWrite* write) noexcept:
    """`finish_write` must follow."""
    global _writers, _writers_process
    if _writers_process != getpid():  # a fork has none of the threads
        _writers, _writers_process = new Workers(), getpid()
    guard_maps()
    write.started.store(1)
    write.task.run, write.task.argument = _help, write
    file_writes.fetch_add(1)
    if write.threads > 1:
        set_direct(write.descriptor, True)
        _writers.post(&write.task, write.threads - 1)


cdef bint write_for(FileWrite* write, double duration) noexcept nogil:
    """Take part for about that many seconds, and say whether there may be more to do."""
    cdef double deadline = seconds() + duration
    while _write_whole_piece(write, 0):
        if seconds() > deadline:
            return True
    return False


cdef void finish_write(FileWrite* write) noexcept nogil:
    """Wait for the threads, and unless it has stopped, write the end, which fills no piece."""
    cdef uint64_t total = write.sources.back().end, rest = total % write.piece
    _writers.join(&write.task)
    if write.threads > 1:
        set_direct(write.descriptor, False)
    if rest and not write.stopped.load():
        _write_piece(write, total - rest, rest, 0)
    file_writes.fetch_sub(1)
