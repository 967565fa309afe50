from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.runtime.sync.registry cimport Context

cdef CUresult register_memory(Context*, char* base, uint64_t size) noexcept nogil
cdef CUresult pin_memory(Context*, uint64_t size, uint64_t* address) noexcept nogil
