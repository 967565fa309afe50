from libc.stdint cimport uint64_t

from cudamem.memory.blocks cimport Block
from cudamem.memory.cache cimport Pool


cdef class PinnedPool(Pool):
    cdef Block* take(self, uint64_t nbytes) except NULL


cdef PinnedPool the_pinned_pool()
