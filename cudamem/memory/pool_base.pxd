from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.driver.guards cimport ScopeGuard
from cudamem.memory.allocator.arena cimport Request
from cudamem.memory.allocator.blocks cimport Arena, Block
from cudamem.memory.resource cimport Resource
from cudamem.runtime.device cimport DeviceState


cdef class Pool(Resource):
    cdef Arena* _arena
    cdef DeviceState _device  # None for pinned memory
    cdef bint _open
    cdef set _settled_peers  # ordinals whose access has been chosen, by the user or by default
    cdef object __weakref__

    cdef bint in_service(self) noexcept
    cdef Arena* arena(self) except NULL
    cdef Arena* open_arena(self) except NULL
    cdef int fail(self, CUresult status) except -1
    cdef Block* take_block(self, Request* request) except NULL
    cdef object shortage(self, uint64_t nbytes)
    cdef int shrink(self, uint64_t target, bint overshoot) except -1
    cdef str title(self)
    cdef int refuse(self) except -1


cdef uint64_t parse_limit(object size, str name) except? 0
cdef object limit_or_none(uint64_t size)
cdef ScopeGuard lock_holding_gil(Arena*) noexcept
cdef void set_limit(Arena*, uint64_t* field, uint64_t limit) noexcept
