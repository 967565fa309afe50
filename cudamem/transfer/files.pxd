from libc.stdint cimport uint64_t

# A reader's outcome is 0, an errno, or one of these.
cdef enum:
    CUT_SHORT = -1
    REPLACED = -2
    MODIFIED = -3

cdef int read_exactly(int descriptor, uint64_t offset, uint64_t nbytes, char* target) noexcept nogil
cdef void guard_maps() noexcept
cdef void guard_freed_memory() noexcept
cdef int read_guarded(void (*work)(void*) noexcept nogil, void* argument) noexcept nogil
cdef object reading_error(int outcome, object path)
