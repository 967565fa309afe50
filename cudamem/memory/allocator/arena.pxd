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

# A block's `epoch` says which earlier work on the request's timeline may still be using it.
cdef Block* allocate_cached(Arena*, Request*) noexcept nogil
cdef CUresult allocate(Arena*, Request*, Block** found) noexcept nogil
cdef void count_allocation(Arena*, Block*, Request*) noexcept nogil
cdef void free_after(Arena*, Block*, SyncPoint) noexcept nogil
cdef void free_after_all(Arena*, Block*, SyncSet*) noexcept nogil
