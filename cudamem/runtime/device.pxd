cimport cython

from cudamem.driver.cuda cimport CUcontext, CUresult
from cudamem.runtime.sync.registry cimport Context, SyncSet


@cython.final
cdef class DeviceState:
    cdef Context* context
    cdef dict owners  # of a borrowed context, by id; None if it was given none
    cdef object default_stream
    cdef object default_pool
    cdef object private_stream  # for housekeeping that must not queue behind the user's work
    cdef object __weakref__

    cdef int open(self) except -1
    cdef Device wrap(self)


cdef class Device:
    cdef DeviceState _state
    cdef object _owner
    cdef int _hash
    cdef object __weakref__

    cdef DeviceState state(self)


cdef DeviceState only_device  # where there is no other; else None

cdef CUresult open_context(Context*) noexcept nogil
cdef DeviceState find_device(object device)
cdef DeviceState device_by_ordinal(int ordinal)
cdef DeviceState device_of_context(CUcontext handle)
cdef DeviceState resolve_device(object device)
cdef DeviceState any_device()
cdef int notice_resets() except -1
cdef void add_work_of_all_devices(SyncSet*) noexcept
