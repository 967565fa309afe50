from libc.stdint cimport uint64_t
from libcpp.pair cimport pair
from libcpp.vector cimport vector

cdef enum:
    MAX_DIMS = 64
    MAX_SWAPPED_ITEM = 65536


cdef struct Axis:
    uint64_t length
    Py_ssize_t stride


cdef cppclass Layout:  # of a host array, seen as one stream of bytes in C order
    char* base
    uint64_t nbytes
    uint64_t low  # the bounds of the bytes that it touches
    uint64_t high
    uint64_t run  # contiguous bytes at each index of the axes
    vector[Axis] axes  # innermost first; none for a contiguous array
    bint past_cache  # contiguous bytes are written with streaming stores
    uint64_t itemsize  # 1 unless bytes are swapped; copies are cut only between items
    vector[pair[size_t, size_t]] swaps  # the offset and width of each number in an item


cdef void describe(
    Layout*, char* base, uint64_t itemsize, int ndim, Py_ssize_t* shape, Py_ssize_t* strides
) noexcept nogil
cdef int convert_byte_order(Layout*, object dtype) except -1
cdef void swap_bytes(Layout*, char* packed, uint64_t nbytes) noexcept nogil
cdef void gather(Layout*, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil
cdef void gather_shared(Layout*, uint64_t start, uint64_t end, char* packed) noexcept nogil
cdef void scatter(Layout*, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil


cdef inline bint is_plain(Layout* layout) noexcept nogil:
    return layout.axes.empty() and layout.swaps.empty()
