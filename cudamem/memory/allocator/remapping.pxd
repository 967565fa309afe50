from libc.stdint cimport uint64_t
from libcpp.map cimport map

from cudamem.driver.cuda cimport CUresult
from cudamem.memory.allocator.blocks cimport Arena, Block, FreeList, Page

ctypedef map[uint64_t, Page].iterator PageCursor


cdef struct Run:
    uint64_t start
    uint64_t length

cdef Run whole_pages(Arena*, Block*) noexcept nogil
cdef Page* page_under(Arena*, uint64_t address, uint64_t* start) noexcept nogil
cdef uint64_t stitchable_bytes(Arena*, FreeList*, uint64_t size) noexcept nogil
cdef CUresult stitch(Arena*, FreeList*, uint64_t size, Block** found) noexcept nogil
cdef CUresult drop_stitches_over(Arena*, uint64_t start, uint64_t end) noexcept nogil
cdef CUresult unmap_stitches(Arena*) noexcept nogil
cdef CUresult remap_stitches(Arena*) noexcept nogil
