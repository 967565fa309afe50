cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class ItemType:
    cdef object dtype  # in the machine's byte order
    cdef uint64_t size
    cdef int dlpack_code  # -1 where DLPack has none
    cdef int dlpack_bits
    cdef int dlpack_lanes
    cdef bint has_fields
    cdef str typestr


cdef ItemType BYTE

cdef ItemType item_type(object dtype)
cdef ItemType item_type_of_dlpack(int code, int bits, int lanes)
cdef tuple parse_shape(object shape, uint64_t itemsize, uint64_t* nbytes)
cdef bint is_c_order(tuple shape, object strides, uint64_t step) except -1
cdef bytes item_bytes(ItemType item, object value)


cdef inline bint is_padded(ItemType item) noexcept:
    """Whether DLPack would pack these items closer than their one byte each, unless told not to."""
    return item.dlpack_bits * item.dlpack_lanes < 8


cdef tuple indexed(tuple shape, object index, uint64_t* first, uint64_t* count)
cdef tuple reshaped(tuple arguments, uint64_t nbytes, ItemType item)
cdef str why_not_viewable(uint64_t address, uint64_t nbytes, ItemType item)
cdef tuple retyped(tuple shape, ItemType old, ItemType item)
