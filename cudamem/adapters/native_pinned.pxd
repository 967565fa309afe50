from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.memory.allocator.blocks cimport Arena, Block
from cudamem.runtime.sync.registry cimport Context, SyncSet


cdef struct PinnedBlock:
    Arena* arena  # holds a reference
    Block* block

cdef int bind_pinned() except -1
cdef Arena* pinned_arena() noexcept nogil
cdef CUresult allocate_pinned(Context*, uint64_t nbytes, int owner, PinnedBlock*) noexcept nogil
cdef void free_pinned(PinnedBlock, SyncSet* users) noexcept nogil
