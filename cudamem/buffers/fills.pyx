"""Filling device memory with an item of any size, without a kernel."""

from libc.stdint cimport uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from cudamem.buffers.operation cimport (
    Operation,
    after_queueing,
    before_queueing,
    begin,
    choose_stream,
    end,
    use,
)
from cudamem.driver.copying cimport copy_across
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult, CUstream
from cudamem.driver.loader cimport check, cu
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.hazards cimport WRITE

cdef enum:
    SEED_BYTES = 64 << 10


cdef CUresult _seed(uint64_t address, const char* item, uint64_t size, uint64_t count,
                    CUstream stream) noexcept nogil:
    """Write `count` items as columns: one strided memset for each word or run of equal bytes."""
    cdef CUresult status = CUDA_SUCCESS
    cdef uint64_t offset = 0, width
    cdef uint32_t word
    while status == CUDA_SUCCESS and offset < size:
        width = 1
        while offset + width < size and item[offset + width] == item[offset]:
            width += 1
        if width < 4 and size % 4 == 0 and (address + offset) % 4 == 0 and offset + 4 <= size:
            width = 4
            memcpy(&word, item + offset, 4)
            status = cu.cuMemsetD2D32Async(address + offset, size, word, 1, count, stream)
        else:
            status = cu.cuMemsetD2D8Async(address + offset, size, item[offset], width, count,
                                          stream)
        offset += width
    return status


cdef CUresult _fill(uint64_t address, uint64_t nbytes, const char* item, uint64_t size,
                    CUstream stream) noexcept nogil:
    cdef uint16_t two
    cdef uint32_t four
    if size == 1:
        return cu.cuMemsetD8Async(address, item[0], nbytes, stream)
    if size == 2 and address % 2 == 0:
        memcpy(&two, item, 2)
        return cu.cuMemsetD16Async(address, two, nbytes // 2, stream)
    if size == 4 and address % 4 == 0:
        memcpy(&four, item, 4)
        return cu.cuMemsetD32Async(address, four, nbytes // 4, stream)
    # Columns are slow over a large buffer, so a seed is doubled by copies from there.
    cdef uint64_t filled = min(nbytes, max(SEED_BYTES // size, <uint64_t>1) * size)
    cdef CUresult status = _seed(address, item, size, filled // size, stream)
    while status == CUDA_SUCCESS and filled < nbytes:
        status = copy_across(address + filled, address, min(filled, nbytes - filled), stream)
        filled *= 2
    return status


cdef int _queue_fill(
    Buffer buf, const char* item, uint64_t size, stream, bint first_contents
) except -1:
    cdef Operation op
    cdef CUresult status = CUDA_SUCCESS
    cdef Stream chosen = choose_stream(buf, stream)
    begin(&op, chosen, buf._nbytes)
    try:
        use(&op, buf, WRITE, first_contents)
        if buf._nbytes:
            with nogil:
                status = before_queueing(&op) or _fill(buf._ptr, buf._nbytes, item, size, op.handle)
                after_queueing(&op)
    finally:
        end(&op)
    return check(status, "filling a buffer")


cdef int fill_items(Buffer buf, bytes item, stream, bint first_contents) except -1:
    cdef Py_ssize_t period = (item + item).find(item, 1)  # the shortest part that repeats
    return _queue_fill(buf, item, period, stream, first_contents)


cdef int fill_bytes(Buffer buf, unsigned char byte, stream, bint first_contents) except -1:
    return _queue_fill(buf, <char*>&byte, 1, stream, first_contents)
