from libc.stdint cimport uint64_t

from cudamem.memory.allocator.allocation cimport Allocation
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.registry cimport SyncPoint, SyncSet
from cudamem.runtime.sync.release_queue cimport Release


cdef class Resource:
    cdef bint owns_memory  # else the address stays in use, under other names, after the free

    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1
    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users)
    cdef bint free_at_once(self, Allocation* allocation, SyncPoint last_use) noexcept
    cdef int begin_call(self, uint64_t address) except -1
    cdef void end_call(self, uint64_t address) noexcept
    cdef int prepare_export(self, Allocation* allocation) except -1
    cdef bint is_lost(self) noexcept
