from libc.stdint cimport uint64_t

from cudamem.memory.allocator.allocation cimport Allocation, Backing
from cudamem.memory.debugger cimport Debugger
from cudamem.memory.pool_base cimport Pool
from cudamem.runtime.stream cimport Stream


cdef class MemPool(Pool):
    cdef Backing _backing
    cdef Debugger _debugger
    cdef Py_ssize_t _calls  # using the pool's memory without the GIL right now
    cdef object _saved  # the contents, while asleep
    cdef object _sleep_lock
    cdef Py_ssize_t _wipe_count  # sleeps that did not keep the contents

    cdef Backing parse_backing(self, object name) except *
    cdef int arm_guards(self, Allocation* allocation, Stream stream) except -1
    cdef bint shut(self) except -1


cdef dict sleeping_pools
cdef dict displaced_pools

cdef int refuse_if_asleep(uint64_t address) except -1
cdef int begin_alias_call(uint64_t address) except -1
cdef void end_alias_call(uint64_t address) noexcept
cdef bint has_running_calls(MemPool pool) except -1
