from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.memory.allocator.arena cimport Request
from cudamem.memory.allocator.blocks cimport Arena, Block
from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.sync.registry cimport Context


cdef class Pool:
    cdef Arena* _arena
    cdef DeviceState _device  # None for pinned memory
    cdef bint _open
    cdef set _settled_peers  # ordinals whose access has been chosen, by the user or by default
    cdef object __weakref__

    cdef bint in_service(self) noexcept
    cdef int lock(self) except -1
    cdef int lock_open(self) except -1
    cdef bint make_room(self, int attempt, uint64_t nbytes) except -1
    cdef int fail(self, CUresult status) except -1
    cdef Block* take_slowly(self, Request* request) except NULL
    cdef object shortage(self, uint64_t nbytes)
    cdef int shrink(self, uint64_t target, bint overshoot) except -1
    cdef str title(self)
    cdef int refuse(self) except -1


cdef uint64_t parse_limit(object size, str name) except? 0
cdef object limit_or_none(uint64_t size)
cdef bint make_device_room(Context*, Arena* needy, int attempt) except -1
