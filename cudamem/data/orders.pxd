from libc.stdint cimport uint64_t


cdef class Order:
    cdef readonly uint64_t length

    cdef uint64_t run_at(self, uint64_t position, uint64_t* row) noexcept nogil
