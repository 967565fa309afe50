from cudamem.driver.cuda cimport CUevent
from cudamem.runtime.device cimport DeviceState


cdef class Event:
    cdef CUevent _handle
    cdef DeviceState _device
    cdef object _owner
    cdef bint _owned
    cdef bint _timing
    cdef bint _recorded
    cdef bint _open
    cdef Py_ssize_t _users  # calls running without the GIL
    cdef object __weakref__

    cdef int require_open(self) except -1
    cdef void finish(self) noexcept
