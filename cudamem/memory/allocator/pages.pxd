from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUmemAccessDesc, CUresult
from cudamem.memory.allocator.blocks cimport Arena, FreeList

cdef CUresult grow_pages(Arena*, FreeList*, uint64_t size) noexcept nogil
cdef CUresult trim_pages(Arena*, uint64_t target, bint overshoot) noexcept nogil
cdef void mapped_runs(Arena*, uint64_t start, uint64_t end, vector[uint64_t]* runs) noexcept nogil
cdef CUresult grant_pages(Arena*, CUmemAccessDesc) noexcept nogil
cdef CUresult close_pages(Arena*, uint64_t start, uint64_t end) noexcept nogil
cdef CUresult open_pages(Arena*, uint64_t start, uint64_t end) noexcept nogil
