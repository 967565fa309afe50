cimport cython

from cudamem.buffers.items cimport ItemType
from cudamem.runtime.sync.hazards cimport Range
from cudamem.transfer.stream_ordered cimport StreamOrderedCopy
from cudamem.transfer.strided cimport Layout


@cython.final
cdef class HostSide:
    cdef object array
    cdef bint flat  # it has one dimension
    cdef bint readonly
    cdef ItemType item
    cdef Layout layout
    cdef StreamOrderedCopy ordered

    cdef object shape(self)
    cdef Range range(self, bint write) noexcept
    cdef bint repeats_items(self) noexcept


cdef bint is_gpu_array(object source) except -1
cdef object host_array(object source)
cdef object require_host_array(object source)
cdef HostSide host_side(object array)
