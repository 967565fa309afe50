cimport cython
from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport Buffer
from cudamem.buffers.items cimport ItemType
from cudamem.transfer.strided cimport Layout


@cython.final
cdef class ForeignArray(Buffer):
    # These are set only if it is strided.
    cdef ItemType item
    cdef tuple item_shape  # None for one dimension
    cdef tuple item_strides  # in bytes
    cdef Layout layout

    cdef bint is_strided(self) noexcept
    cdef bint may_repeat_items(self) noexcept


cdef int set_strides(Buffer target, object strides, uint64_t unit) except -1
