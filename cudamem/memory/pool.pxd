from libc.stdint cimport uint64_t

from cudamem.memory.allocator.arena cimport Request
from cudamem.memory.allocator.blocks cimport Backing, Block
from cudamem.memory.debug cimport Debugger
from cudamem.memory.pool_base cimport Pool
from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.registry cimport SyncSet


cdef class MemPool(Pool):
    cdef Backing _backing
    cdef bint _plain  # a block may be freed straight into the arena, without `put`
    cdef Debugger _debugger
    cdef Py_ssize_t _calls  # using the pool's memory without the GIL right now
    cdef list _saved  # while asleep: (address, array) for each run of pages
    cdef object _sleep_lock
    cdef readonly Py_ssize_t _wipes  # sleeps that did not keep the contents

    cdef Backing parse_backing(self, object name) except *
    cdef Block* take(self, Request* request, Stream stream, uint64_t* address) except NULL
    cdef void put(self, Block* block, SyncSet* points) noexcept
    cdef bint shut(self) except -1


# The layers that come after this one fill these in as they are imported.
cdef struct Hooks:
    void* new_buffer

ctypedef object (*NewBuffer)(MemPool, object nbytes, object stream, Backing, int owner)

cdef Hooks hooks

cdef dict sleeping_pools
cdef list pool_watchers  # called when a pool closes or becomes a default one

cdef int refuse_if_asleep(uint64_t address) except -1
cdef void begin_alias_call(uint64_t address) noexcept
cdef void end_alias_call(uint64_t address) noexcept
cdef bint has_running_calls(MemPool pool) except -1
cdef MemPool default_pool(DeviceState device)
cdef MemPool pool_for_clients(DeviceState device)
