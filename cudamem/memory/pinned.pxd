from libc.stdint cimport uint64_t

from cudamem.memory.pool_base cimport Pool


cdef class PinnedPool(Pool):
    cdef int count_outside(self, uint64_t nbytes) except -1
    cdef void uncount_outside(self, uint64_t nbytes) noexcept


cdef PinnedPool the_pinned_pool()
