"""Uploading parts of a file, each to an address of its own, in one pass over the pipelined copy."""

from posix.unistd cimport pread

from libc.errno cimport EINTR, errno

from cudamem.driver.copying cimport copy_up
from cudamem.driver.cuda cimport CUDA_SUCCESS
from cudamem.transfer.pipelined cimport Feed
from cudamem.transfer.route cimport copy_pipelined
from cudamem.transfer.strided cimport Layout, gather, swap_bytes

import os


cdef extern from "cudamem/fault_guard.hpp" nogil:
    void catch_bus_errors "cudamem::FaultGuard::arm<SIGBUS>" ()
    void catch_segfaults "cudamem::FaultGuard::arm<SIGSEGV>" ()
    bint run_guarded "cudamem::FaultGuard::run" (void (*)(void*) noexcept nogil, void*)


cdef int read_exactly(
    int descriptor, uint64_t offset, uint64_t nbytes, char* target
) noexcept nogil:
    cdef Py_ssize_t count
    while nbytes:
        count = pread(descriptor, target, nbytes, offset)
        if count > 0:
            target += count
            offset += count
            nbytes -= count
        elif count == 0:
            return CUT_SHORT
        elif errno != EINTR:
            return errno
    return 0


cdef void guard_maps() noexcept:
    """Call this before `read_guarded`, and again now and then: others set handlers too."""
    catch_bus_errors()


cdef void guard_freed_memory() noexcept:
    """Like `guard_maps`, for memory that its owner can free although we hold a view of it."""
    catch_segfaults()


cdef int read_guarded(void (*work)(void*) noexcept nogil, void* argument) noexcept nogil:
    """Run `work`, which may own nothing, giving up if a mapped file has lost what it reads."""
    return 0 if run_guarded(work, argument) else CUT_SHORT


cdef object reading_error(int outcome, object path):
    name = "a memory-mapped file" if path is None else path
    if outcome == CUT_SHORT:
        return ValueError(f"{name}: the file was cut short while it was being read")
    if outcome == REPLACED:
        return ValueError(f"{name}: the file has been replaced since its header was read")
    if outcome == MODIFIED:
        return ValueError(f"{name}: the file was modified during the loop that was reading it")
    return OSError(outcome, os.strerror(outcome), path)


cdef struct MappedPiece:
    Layout* host
    uint64_t offset
    uint64_t nbytes
    char* packed


cdef void _gather_piece(void* argument) noexcept nogil:
    cdef MappedPiece* piece = <MappedPiece*>argument
    gather(piece.host, piece.offset, piece.nbytes, piece.packed)


cdef Extent* _extent_at(FileUpload* upload, uint64_t position) noexcept nogil:
    cdef size_t low = 0, high = upload.extents.size() - 1, middle
    while low < high:
        middle = (low + high) // 2
        if upload.extents[middle].end <= position:
            low = middle + 1
        else:
            high = middle
    return &upload.extents[low]


cdef int _read(FileUpload* upload, uint64_t position, uint64_t nbytes, char* packed) noexcept nogil:
    cdef Extent* extent = _extent_at(upload, position)
    cdef uint64_t left, length, filled = 0
    cdef int outcome = 0
    while filled < nbytes and outcome == 0:
        left = extent.end - position - filled
        length = min(left, nbytes - filled)
        outcome = read_exactly(upload.descriptor, extent.offset + extent.nbytes - left, length,
                               packed + filled)
        filled += length
        extent += 1
    swap_bytes(upload.copy.host, packed, nbytes)
    return outcome


cdef bint _fill(void* state, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil:
    cdef FileUpload* upload = <FileUpload*>state
    cdef MappedPiece piece = MappedPiece(upload.copy.host, upload.done + offset, nbytes, packed)
    cdef int outcome
    if upload.descriptor < 0:
        outcome = read_guarded(_gather_piece, &piece)
    else:
        outcome = _read(upload, piece.offset, nbytes, packed)
    if outcome:
        upload.outcome.store(outcome)
    return outcome == 0


cdef CUresult _send(void* state, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil:
    cdef FileUpload* upload = <FileUpload*>state
    cdef Extent* extent = _extent_at(upload, upload.done + offset)
    cdef uint64_t left, length, sent = 0
    cdef CUresult status = CUDA_SUCCESS
    while sent < nbytes and status == CUDA_SUCCESS:
        left = extent.end - upload.done - offset - sent
        length = min(left, nbytes - sent)
        status = copy_up(extent.device + extent.nbytes - left, packed + sent, length,
                         upload.copy.stream)
        sent += length
        extent += 1
    return status


cdef CUresult upload_next_part(FileUpload* upload) noexcept nogil:
    """Go on from `done` for about a tenth of a second, and wait for that much to land."""
    cdef Feed feed = Feed(_fill, _send, upload, upload.extents.back().end - upload.done, 0.1)
    cdef CUresult status = copy_pipelined(&upload.copy, &feed)
    if status == CUDA_SUCCESS and upload.outcome.load() == 0:
        upload.done += feed.nbytes
    return status
