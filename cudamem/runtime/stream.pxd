from cudamem.driver.cuda cimport CUstream
from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.spare_streams cimport StreamOptions
from cudamem.runtime.sync.registry cimport Timeline


cdef enum StreamOwnership:
    UNSET
    LEGACY  # the default stream, which always exists and never captures
    OWNED
    BORROWED_WITH_OWNER  # borrowed, and kept alive through its owner
    RAW_HANDLE  # a handle that may be dead after any call; the per-thread stream too


cdef class Stream:
    cdef CUstream _handle
    cdef StreamOwnership _ownership
    cdef StreamOptions _options  # of one that we own
    cdef DeviceState _device
    cdef Timeline* _timeline
    cdef object _owner
    cdef object _creator  # an object with __cuda_stream__, to ask whether the handle still holds
    cdef bint _closed
    cdef Py_ssize_t _users  # buffers and running calls, which the handle outlives `close` for
    cdef object __weakref__


cdef Stream default_stream(DeviceState device)
cdef Stream resolve_stream(object stream, DeviceState device)
cdef Timeline* stream_timeline(Stream stream) except NULL
cdef Stream reopened(Stream stream)
cdef int stream_confirm(Stream stream) except -1
cdef Timeline* reachable_timeline(Stream stream) noexcept
cdef void stream_finish(Stream stream) noexcept


cdef inline void stream_acquire(Stream stream) noexcept:
    stream._users += 1


cdef inline void stream_release(Stream stream) noexcept:
    stream._users -= 1
    if stream._closed and stream._users == 0:
        stream_finish(stream)


cdef inline Stream private_stream(DeviceState device):
    """Making it can wait for the device, so whoever needs it in a destructor asks beforehand."""
    if device.private_stream is None:
        device.private_stream = Stream(device.wrap())
    return <Stream>device.private_stream
