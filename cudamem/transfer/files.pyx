"""What all readers of files share: whole reads, guards for memory maps, and their errors."""

from posix.unistd cimport pread

from libc.errno cimport EINTR, errno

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
