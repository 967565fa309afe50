from libcpp.mutex cimport mutex

from cudamem.buffers.graph_access cimport GraphAccessSet
from cudamem.kernels.code cimport Code
from cudamem.runtime.stream cimport Stream


cdef class Graph:
    cdef Code _code  # None during the capture, and once closed
    cdef GraphAccessSet _accesses  # None once closed
    cdef Stream _stream  # that it was captured on; acquired
    cdef bint _capturing
    cdef mutex _launching  # the driver's graph objects are not thread-safe
    cdef object __weakref__

    cdef Code code(self)
    cdef void release_parts(self) noexcept
