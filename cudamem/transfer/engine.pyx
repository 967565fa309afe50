"""Choosing how to copy between the device and host memory that is not pinned."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc

from cudamem.driver.cuda cimport (
    CU_MEMORYTYPE_HOST,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUpointer_attribute,
)
from cudamem.driver.loader cimport check, cu
from cudamem.memory.blocks cimport ALIGNMENT, round_up
from cudamem.memory.pool cimport hooks
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.timeline cimport enter, leave, stream_synchronize
from cudamem.transfer.conveyor cimport ONE_PIECE, convey, queue_dma
from cudamem.transfer.layout cimport MAX_SWAPPED_ITEM, describe, is_plain, scatter
from cudamem.transfer.relay cimport queue_relay
from cudamem.transfer.slots cimport Slot, main_slot, return_slot, try_side_slot

cdef enum:
    INLINE = 32 << 10  # the driver sends this much along with the command, so that it lands sooner
    UNPINNED_RING = 8 << 20


cdef Pinning pinning_of(Layout* host) noexcept nogil:
    cdef unsigned kind = 0
    cdef uint64_t start = 0, size = 0
    cdef CUpointer_attribute[3] asked = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                         CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                         CU_POINTER_ATTRIBUTE_RANGE_SIZE]
    cdef void* answers[3]
    answers[0], answers[1], answers[2] = &kind, &start, &size
    if not is_plain(host) or cu.cuPointerGetAttributes(1, asked, answers, host.low) != CUDA_SUCCESS:
        return AWKWARD
    if kind == 0:
        return PAGEABLE
    cu.cuPointerGetAttributes(3, asked, answers, host.low)
    return PINNED if kind == CU_MEMORYTYPE_HOST and host.high <= start + size else AWKWARD


cdef bint _copy_directly(Copy* copy, CUresult* status) noexcept nogil:
    status[0] = queue_dma(copy, 0, copy.host.base, copy.host.nbytes)
    return status[0] != CUDA_ERROR_INVALID_VALUE  # as when the array's end has been registered


cdef bint _upload_aside(Copy* copy, Pinning pinning, CUresult* status) noexcept nogil:
    """Take the array's bytes now and leave the rest to the stream, if there is room for them."""
    cdef uint64_t nbytes = copy.host.nbytes
    # Pieces are cut between items, which can leave a part of the slot unused.
    cdef uint64_t room = round_up(
        nbytes if copy.host.itemsize == 1 else 2 * nbytes + MAX_SWAPPED_ITEM, ALIGNMENT)
    cdef Slot* slot = try_side_slot(copy.timeline.context, room, copy.timeline)
    if slot == NULL:
        if pinning == UNASKED:
            pinning = pinning_of(copy.host)
        return pinning == PAGEABLE and nbytes <= DIRECT and _copy_directly(copy, status)
    status[0] = convey(copy, NULL, slot.memory + slot.taken, slot.size)  # it never wraps
    slot.taken += room
    return_slot(slot, copy.timeline, nbytes > DIRECT)
    return True


cdef void _abandon(Slot* slot, Copy* copy) noexcept nogil:
    """Give a slot back after a failure, when a transfer may yet run."""
    slot.taken = slot.size
    return_slot(slot, copy.timeline, True)


cdef bint _download_whole(Copy* copy, CUresult* status) noexcept nogil:
    """Download with one transfer and one wait, if a side slot is free."""
    cdef Slot* slot = try_side_slot(copy.timeline.context, copy.host.nbytes, NULL)
    if slot == NULL:
        return False
    status[0] = queue_dma(copy, 0, slot.memory, copy.host.nbytes)
    if status[0] == CUDA_SUCCESS:
        status[0] = stream_synchronize(copy.timeline, copy.stream)
    if status[0] == CUDA_SUCCESS:
        scatter(copy.host, 0, copy.host.nbytes, slot.memory)
        return_slot(slot, NULL, False)
    else:
        _abandon(slot, copy)
    return True


cdef CUresult copy_now(Copy* copy, Pinning pinning) noexcept nogil:
    """Copy, and be done with the host array on return."""
    cdef CUresult status = CUDA_SUCCESS
    cdef bint done
    if copy.upload:
        done = ((pinning == PAGEABLE and copy.host.nbytes <= INLINE
                 and _copy_directly(copy, &status)) or _upload_aside(copy, pinning, &status))
    else:
        done = copy.host.nbytes <= ONE_PIECE and _download_whole(copy, &status)
    return status if done else stage(copy, NULL)


cdef CUresult _stage_unpinned(Copy* copy, Feed* feed) noexcept nogil:
    """Without a slot, the driver stages the ring in turn, and is done with it as calls return."""
    cdef char* ring = <char*>malloc(UNPINNED_RING)
    if ring == NULL:
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef CUresult status = convey(copy, feed, ring, UNPINNED_RING)
    cdef CUresult drained = stream_synchronize(copy.timeline, copy.stream)
    free(ring)
    return status if drained == CUDA_SUCCESS else drained


cdef CUresult stage(Copy* copy, Feed* feed) noexcept nogil:
    """Run a copy, or a feed if there is one, through a slot until the data has landed."""
    # A slot and its helpers are taken only once the stream is ready to use them.
    cdef CUresult drained, status = stream_synchronize(copy.timeline, copy.stream)
    cdef Slot* slot = NULL
    if status != CUDA_SUCCESS:
        return status
    if not copy.upload:
        slot = try_side_slot(copy.timeline.context, copy.host.nbytes, NULL)
    if slot == NULL:
        slot = main_slot(copy.timeline.context)
    if slot == NULL:
        return _stage_unpinned(copy, feed)
    status = convey(copy, feed, slot.memory, slot.size)
    if copy.upload or status != CUDA_SUCCESS:
        drained = stream_synchronize(copy.timeline, copy.stream)
        if drained != CUDA_SUCCESS:
            _abandon(slot, copy)
            return drained
    return_slot(slot, NULL, False)
    return status


cdef CUresult copy_later(
    Copy* copy, Pinning pinning, Relay* relay, bint host_ready, bint* host_in_use
) noexcept nogil:
    """Queue a copy. Unless `host_ready`, the array may be touched only in stream order."""
    cdef CUresult status = CUDA_SUCCESS
    host_in_use[0] = not (
        copy.upload and host_ready and _upload_aside(copy, pinning, &status))
    if host_in_use[0] and not queue_relay(copy, relay, &status):
        return stage(copy, NULL)  # it waits, as the driver's own copy would
    return status


cdef int _transfer(Stream stream, uint64_t address, object array, bint upload) except -1:
    """Copy for a sleeping pool, on a default stream."""
    cdef Py_buffer view
    cdef Layout host
    cdef Copy copy = Copy(&host, address, stream._handle, stream._timeline, upload)
    cdef bint pushed
    cdef CUresult status
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    describe(&host, <char*>view.buf, view.itemsize, view.ndim, view.shape, view.strides)
    with nogil:
        status = enter(copy.timeline.context, &pushed)
        if status == CUDA_SUCCESS:
            status = copy_now(&copy, PAGEABLE)
        leave(pushed)
    PyBuffer_Release(&view)
    return check(status, "copying a pool's contents")


hooks.transfer = <void*>_transfer
