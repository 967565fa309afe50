"""The strides of another library's GPU array, which a copy follows and an import refuses."""

cimport cython
from libc.stdint cimport int64_t
from libcpp.algorithm cimport sort
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from cudamem.buffers.base cimport shape_of
from cudamem.buffers.items cimport BYTE, is_c_order
from cudamem.transfer.strided cimport MAX_DIMS, describe


@cython.final
@cython.no_gc_clear
cdef class ForeignArray(Buffer):
    """The other side of a copy.

    If the array is strided, the buffer is all the bytes from its lowest item to its highest, so
    that it is ordered and kept alive like any other.
    """

    cdef bint is_strided(self) noexcept:
        return self.item is not None

    cdef bint may_repeat_items(self) noexcept:
        """False if each axis steps over all the finer ones, as in any slice or transpose."""
        cdef vector[pair[int64_t, int64_t]] axes
        cdef int64_t covered = self.layout.run
        for axis in self.layout.axes:
            axes.push_back(pair[int64_t, int64_t](abs(axis.stride), axis.length))
        sort(axes.begin(), axes.end())
        for stride_and_length in axes:
            if stride_and_length.first < covered:
                return True
            covered += stride_and_length.first * (stride_and_length.second - 1)
        return False


cdef int set_strides(Buffer target, object strides, uint64_t unit) except -1:
    """Apply strides, counted in `unit` bytes, to a buffer that has its address and shape."""
    cdef tuple shape = shape_of(target)
    if is_c_order(shape, strides, target._item.size // unit):
        return 0
    if not isinstance(target, ForeignArray):
        raise ValueError("only C-contiguous GPU arrays can be used without a copy; make one first, "
                         "with cupy.ascontiguousarray(array) or tensor.contiguous()")
    cdef ForeignArray array = <ForeignArray>target
    cdef Py_ssize_t[MAX_DIMS] lengths, steps
    cdef int axis
    # In Python's integers, which the producer's numbers cannot overflow.
    reaches = [(length - 1) * stride * <object>unit for length, stride in zip(shape, strides)]
    low = <object>target._ptr + sum([reach for reach in reaches if reach < 0])
    span = <object>target._item.size + sum([abs(reach) for reach in reaches])
    if span >= 2**60 or low < 0 or (low + span) >> 64:
        raise ValueError(f"strides {tuple(strides)} lead outside the address space")
    for axis in range(len(shape)):
        lengths[axis] = shape[axis]
        steps[axis] = reaches[axis] // max(shape[axis] - 1, 1)
    describe(&array.layout, <char*>target._ptr, target._item.size, len(shape), lengths, steps)
    array.item, array.item_shape = target._item, target._shape
    array.item_strides = tuple([steps[axis] for axis in range(len(shape))])
    target._item, target._shape, target._ptr, target._nbytes = BYTE, None, low, span
    return 0
