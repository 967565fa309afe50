from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.memory.allocator.blocks cimport Arena
from cudamem.runtime.sync.registry cimport Context


cdef struct Shortage:  # what an attempt that ran out of memory says about it
    Context* device  # whose memory is full; NULL if it was a limit, or the host's memory
    Arena* arena  # which has given up its own cache already; may be NULL
    bint hopeless  # no amount of freeing would help

ctypedef CUresult (*Attempt)(void* state, Shortage*) noexcept nogil

cdef int allocate_or_reclaim(Attempt, void* state) except -1  # gives a CUresult
cdef CUresult allocate_or_reclaim_natively(Attempt, void* state) noexcept nogil


cdef inline Shortage arena_shortage(Arena* arena, uint64_t nbytes) noexcept nogil:
    cdef Shortage shortage = Shortage(arena.context, arena, nbytes > arena.max_size)
    if arena.context != NULL and nbytes > arena.context.total_memory:
        shortage.hopeless = True
    if arena.at_limit:
        shortage.device = NULL
    return shortage
