from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.runtime.sync.registry cimport Context


cdef enum OnFork:  # what a child process gets
    COPIED  # at once, since the pages are pinned
    SHARED  # only this kind lacks huge pages, so it is slow to pin
    ABSENT

cdef CUresult register_memory(Context*, char* base, uint64_t size) noexcept nogil
cdef CUresult pin_memory(Context*, uint64_t size, OnFork, uint64_t* address) noexcept nogil
