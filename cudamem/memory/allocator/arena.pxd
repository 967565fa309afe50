from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.memory.allocator.allocation cimport Backing
from cudamem.memory.allocator.blocks cimport Arena, Block
from cudamem.runtime.sync.registry cimport Context, SyncPoint, SyncSet, Timeline


cdef struct Request:
    uint64_t nbytes  # from 1 to 2**62
    Timeline* timeline  # of the caller's stream; NULL for memory that must be usable at once
    Context* context  # where new pinned memory is registered
    Backing backing
    int owner_id


cdef struct Shortage:  # what an attempt that ran out of memory says about it
    Context* device  # whose memory is full; NULL if it was a limit, or the host's memory
    Arena* arena  # which has given up its own cache already; may be NULL
    bint hopeless  # no amount of freeing would help

# A block's `epoch` says which earlier work on the request's timeline may still be using it.
cdef Block* allocate_cached(Arena*, Request*) noexcept nogil
cdef CUresult allocate(Arena*, Request*, Block** found, Shortage*) noexcept nogil
cdef void count_allocation(Arena*, Block*, Request*) noexcept nogil
cdef CUresult hold_outside(Arena*, uint64_t nbytes, Shortage*) noexcept nogil
cdef void free_after(Arena*, Block*, SyncPoint) noexcept nogil
cdef void free_after_all(Arena*, Block*, SyncSet*) noexcept nogil


cdef inline Shortage arena_shortage(Arena* arena, uint64_t nbytes) noexcept nogil:
    """The arena's lock is held."""
    cdef Shortage shortage = Shortage(arena.context, arena, nbytes > arena.max_size)
    if arena.context != NULL and nbytes > arena.context.total_memory:
        shortage.hopeless = True
    if arena.at_limit:
        shortage.device = NULL
    return shortage
