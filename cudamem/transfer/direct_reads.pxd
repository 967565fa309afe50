from libc.stdint cimport uint64_t

cdef enum:
    DISK_BLOCK = 4096  # what direct reads are aligned to
    WINDOW = 2 << 20  # a huge page, which the disk takes as one run of memory


cdef struct Window:  # a part of a file, in memory that suits direct reads
    char* memory
    uint64_t start
    uint64_t end


cdef bint is_uncached(int descriptor, uint64_t offset) noexcept nogil
cdef bint set_direct(int descriptor, bint direct) noexcept nogil
cdef int move_window(Window*, int descriptor, uint64_t offset, uint64_t reach) noexcept nogil
