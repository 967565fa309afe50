from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.memory.allocator.allocation cimport Backing
from cudamem.memory.allocator.blocks cimport Arena, FreeList
from cudamem.runtime.sync.registry cimport Context

cdef CUresult grow_slabs(Arena*, Context*, FreeList*, Backing, uint64_t size) noexcept nogil
cdef CUresult trim_slabs(Arena*, uint64_t target, bint overshoot) noexcept nogil
cdef CUresult allocate_slab(Context*, uint64_t size, uint64_t* address) noexcept nogil
