"""Packing any part of a strided host array into contiguous bytes, and the reverse."""

from libc.stdint cimport uint16_t, uint32_t
from libc.string cimport memcpy
from libcpp.atomic cimport atomic

from cudamem.runtime.cpu cimport copy_past_cache
from cudamem.runtime.threads cimport run_shared

from cudamem.driver.errors import NotSupportedError

MAX_SWAPPED_ITEMSIZE = MAX_SWAPPED_ITEM  # for Python


cdef extern from "<byteswap.h>" nogil:
    uint16_t bswap_16(uint16_t)
    uint32_t bswap_32(uint32_t)
    uint64_t bswap_64(uint64_t)


cdef void describe(
    Layout* layout, char* base, uint64_t itemsize, int ndim, Py_ssize_t* shape, Py_ssize_t* strides
) noexcept nogil:
    """Fill `layout` for a strided array, merging the dimensions that follow on in memory."""
    cdef int axis
    cdef Axis* inner = NULL
    cdef Py_ssize_t length, stride
    layout.base = base
    layout.low = <uint64_t>base
    layout.high = layout.low + itemsize
    layout.nbytes = layout.run = itemsize
    layout.itemsize = 1
    layout.past_cache = False
    for axis in range(ndim):
        layout.nbytes *= shape[axis]
    for axis in range(ndim - 1, -1, -1):
        length, stride = shape[axis], strides[axis]
        if length == 1 or layout.nbytes == 0:  # then the stride can be anything
            continue
        if stride < 0:
            layout.low += stride * (length - 1)
        else:
            layout.high += stride * (length - 1)
        if inner == NULL and stride == <Py_ssize_t>layout.run:
            layout.run *= length
        elif inner != NULL and stride == inner.stride * <Py_ssize_t>inner.length:
            inner.length *= length
        else:
            layout.axes.push_back(Axis(length, stride))
            inner = &layout.axes.back()


cdef int _add_swaps(Layout* layout, object dtype, size_t offset) except -1:
    cdef size_t width, start
    if dtype.names is not None:
        for name in dtype.names:
            field = dtype.fields[name]
            _add_swaps(layout, field[0], offset + field[1])
    elif dtype.subdtype is not None:
        for start in range(offset, offset + dtype.itemsize, max(dtype.base.itemsize, 1)):
            _add_swaps(layout, dtype.base, start)
    elif not dtype.isnative:
        width = {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
        for start in range(offset, offset + dtype.itemsize, width):
            layout.swaps.push_back(pair[size_t, size_t](start, width))
    return 0


cdef int convert_byte_order(Layout* layout, object dtype) except -1:
    """Have packing turn `dtype`'s byte order into the machine's, and unpacking turn it back."""
    if dtype.itemsize > MAX_SWAPPED_ITEM:
        raise NotSupportedError(f"items of {dtype.itemsize} bytes are too large to have their byte "
                                "order converted; use array.astype(array.dtype.newbyteorder('='))")
    layout.itemsize = max(dtype.itemsize, 1)
    return _add_swaps(layout, dtype, 0)


cdef inline void _reverse(char* number, size_t width) noexcept nogil:
    cdef uint16_t two
    cdef uint32_t four
    cdef uint64_t eight
    cdef size_t i
    if width == 2:
        memcpy(&two, number, 2)
        two = bswap_16(two)
        memcpy(number, &two, 2)
    elif width == 4:
        memcpy(&four, number, 4)
        four = bswap_32(four)
        memcpy(number, &four, 4)
    elif width == 8:
        memcpy(&eight, number, 8)
        eight = bswap_64(eight)
        memcpy(number, &eight, 8)
    else:
        for i in range(width // 2):
            number[i], number[width - 1 - i] = number[width - 1 - i], number[i]


cdef void swap_bytes(Layout* layout, char* packed, uint64_t nbytes) noexcept nogil:
    cdef uint64_t offset, step = layout.itemsize
    for number in layout.swaps:
        offset = number.first
        while offset < nbytes:
            _reverse(packed + offset, number.second)
            offset += step


cdef inline void _copy_each(
    char* target, Py_ssize_t target_step, char* source, Py_ssize_t source_step, size_t width,
    uint64_t count,
) noexcept nogil:
    while count:
        memcpy(target, source, width)
        target += target_step
        source += source_step
        count -= 1


cdef void _copy_runs(
    char* target, Py_ssize_t target_step, char* source, Py_ssize_t source_step, size_t width,
    uint64_t count,
) noexcept nogil:
    # With a constant width the compiler makes each memcpy a single move.
    if width == 1:
        _copy_each(target, target_step, source, source_step, 1, count)
    elif width == 2:
        _copy_each(target, target_step, source, source_step, 2, count)
    elif width == 4:
        _copy_each(target, target_step, source, source_step, 4, count)
    elif width == 8:
        _copy_each(target, target_step, source, source_step, 8, count)
    else:
        _copy_each(target, target_step, source, source_step, width, count)


cdef void _walk(
    Layout* layout, uint64_t offset, uint64_t nbytes, char* packed, bint packing
) noexcept nogil:
    cdef uint64_t[MAX_DIMS] index
    cdef uint64_t run = layout.run, position = offset // run, skip = offset % run, width, count
    cdef char* strided = layout.base
    cdef Axis* axes = layout.axes.data()
    cdef size_t axis
    for axis in range(layout.axes.size()):
        index[axis] = position % axes[axis].length
        position //= axes[axis].length
        strided += <Py_ssize_t>index[axis] * axes[axis].stride
    while True:
        width, count = min(run - skip, nbytes), 1
        if width == run:
            count = min(nbytes // run, axes[0].length - index[0])
        if packing:
            _copy_runs(packed, width, strided + skip, axes[0].stride, width, count)
        else:
            _copy_runs(strided + skip, axes[0].stride, packed, width, width, count)
        packed += width * count
        nbytes -= width * count
        if nbytes == 0:
            return
        skip = axis = 0
        index[0] += count
        strided += <Py_ssize_t>count * axes[0].stride
        while index[axis] == axes[axis].length:
            strided += axes[axis + 1].stride - <Py_ssize_t>index[axis] * axes[axis].stride
            index[axis] = 0
            axis += 1
            index[axis] += 1


cdef void gather(Layout* layout, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil:
    if layout.past_cache and is_plain(layout):
        copy_past_cache(packed, layout.base + offset, nbytes)
        return
    if layout.axes.empty():
        memcpy(packed, layout.base + offset, nbytes)
    else:
        _walk(layout, offset, nbytes, packed, packing=True)
    swap_bytes(layout, packed, nbytes)


cdef cppclass Gathering:
    Layout* layout
    char* packed
    uint64_t piece
    uint64_t end
    atomic[uint64_t] claimed


cdef void _gather_pieces(void* argument) noexcept nogil:
    cdef Gathering* job = <Gathering*>argument
    cdef uint64_t start = job.claimed.fetch_add(job.piece)
    while start < job.end:
        gather(job.layout, start, min(job.piece, job.end - start), job.packed + start)
        start = job.claimed.fetch_add(job.piece)


cdef void gather_shared(Layout* layout, uint64_t start, uint64_t end, char* packed) noexcept nogil:
    """Pack a range on the helper threads too. `packed` is the place of the array's first byte."""
    cdef Gathering job
    job.layout, job.packed, job.end = layout, packed, end
    job.piece = (256 << 10) // layout.itemsize * layout.itemsize
    job.claimed.store(start)
    run_shared(_gather_pieces, &job, <int>((end - start) // job.piece))


cdef void scatter(Layout* layout, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil:
    """The reverse of `gather`. It may change `packed`."""
    if layout.past_cache and is_plain(layout):
        copy_past_cache(layout.base + offset, packed, nbytes)
        return
    swap_bytes(layout, packed, nbytes)
    if layout.axes.empty():
        memcpy(layout.base + offset, packed, nbytes)
    else:
        _walk(layout, offset, nbytes, packed, packing=False)
