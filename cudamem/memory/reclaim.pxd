from cudamem.driver.cuda cimport CUresult
from cudamem.memory.allocator.arena cimport Shortage

ctypedef CUresult (*Attempt)(void* state, Shortage*) noexcept nogil

cdef int allocate_or_reclaim(Attempt, void* state) except -1  # gives a CUresult
cdef CUresult allocate_or_reclaim_natively(Attempt, void* state) noexcept nogil
cdef CUresult allocate_or_empty_pools(Attempt, void* state) noexcept nogil
