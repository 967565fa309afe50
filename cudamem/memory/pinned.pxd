from libc.stdint cimport uint64_t

from cudamem.memory.allocator.blocks cimport Block
from cudamem.memory.pool_base cimport Pool


cdef class PinnedPool(Pool):
    cdef Block* take(self, uint64_t nbytes) except NULL
    cdef int count_outside(self, long long nbytes) except -1


cdef PinnedPool the_pinned_pool()
