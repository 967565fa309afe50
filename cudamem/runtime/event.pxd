from cudamem.driver.cuda cimport CUevent, CUresult
from cudamem.runtime.device cimport DeviceState


cdef enum EventCall:
    QUERY
    SYNCHRONIZE
    ELAPSED_TIME
    EXPORT


cdef class Event:
    cdef CUevent _handle
    cdef DeviceState _device
    cdef object _owner
    cdef bint _owned
    cdef bint _timing
    cdef bint _recorded
    cdef bint _captured  # the last recording is part of a graph
    cdef bint _interprocess
    cdef bint _open
    cdef Py_ssize_t _users  # calls running without the GIL, awaits and aliases
    cdef set _waiters
    cdef public tuple _exported  # the fields of its EventIpcHandle
    cdef object __weakref__

    cdef int require_open(self) except -1
    cdef void finish(self) noexcept
    cdef void drop_user(self) noexcept
    cdef CUresult call(self, EventCall call, void* argument) except *
