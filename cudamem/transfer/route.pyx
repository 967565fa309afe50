"""Choosing the route of a copy between the device and a host array.

Pinned memory goes directly. Other memory is staged: through a side buffer if it fits, else by a
pipelined copy if the caller waits, or a stream-ordered one if it does not. A pipelined upload takes
a side buffer as its ring if one is free.
"""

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
from cudamem.driver.loader cimport cu
from cudamem.runtime.sync.registry cimport Timeline
from cudamem.runtime.sync.timeline cimport stream_synchronize
from cudamem.runtime.units cimport ALIGNMENT, round_up
from cudamem.transfer.pipelined cimport ONE_PIECE, queue_dma, run_pipelined
from cudamem.transfer.staging cimport (
    LARGEST_SIDE_BUFFER,
    StagingBuffer,
    main_staging,
    return_staging,
    try_side_staging,
    wait_for_own_side_staging,
)
from cudamem.transfer.stream_ordered cimport queue_stream_ordered
from cudamem.transfer.strided cimport MAX_SWAPPED_ITEM, is_plain, scatter

cdef enum:
    INLINE = 32 << 10  # the driver sends this much along with the command, so that it lands sooner
    SMALL = 64 << 10  # up to here the driver's own staging is quick, and no upload waits
    UNPINNED_RING = 8 << 20


cdef Pinning _pinning_of(Layout* host) noexcept nogil:
    cdef unsigned kind = 0
    cdef uint64_t start = 0, size = 0
    cdef CUpointer_attribute[3] asked = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                         CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                         CU_POINTER_ATTRIBUTE_RANGE_SIZE]
    cdef void* answers[3]
    answers[0], answers[1], answers[2] = &kind, &start, &size
    if not is_plain(host) or cu.cuPointerGetAttributes(1, asked, answers, host.low) != CUDA_SUCCESS:
        return NEEDS_STAGING
    if kind == 0:
        return PAGEABLE
    cu.cuPointerGetAttributes(3, asked, answers, host.low)
    return PINNED if kind == CU_MEMORYTYPE_HOST and host.high <= start + size else NEEDS_STAGING


cdef bint is_pageable(Layout* host) noexcept nogil:
    """Whether the driver knows neither end of an array."""
    cdef unsigned first = 0, last = 0
    cdef CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    cdef void* answers[2]
    answers[0], answers[1] = &first, &last
    return not (cu.cuPointerGetAttributes(1, &asked, &answers[0], host.low) or first
                or cu.cuPointerGetAttributes(1, &asked, &answers[1], host.high - 1) or last)


cdef Route choose_route(Layout* host, CopyRequest request, Pinning* pinning) noexcept nogil:
    if request.first_contents and request.blocking and host.nbytes <= SMALL:
        pinning[0] = NOT_QUERIED
    else:
        pinning[0] = _pinning_of(host)
    if pinning[0] == PINNED:
        return DIRECT
    return STAGED_BLOCKING if request.blocking else STAGED_ASYNC


cdef bint _copy_directly(Copy* copy, CUresult* status) noexcept nogil:
    status[0] = queue_dma(copy, 0, copy.host.base, copy.host.nbytes)
    return status[0] != CUDA_ERROR_INVALID_VALUE  # as when the array's end has been registered


cdef inline uint64_t _room_for(Layout* host) noexcept nogil:
    """Pieces are cut between items, which can leave a part of the staging buffer unused."""
    return round_up(
        host.nbytes if host.itemsize == 1 else 2 * host.nbytes + MAX_SWAPPED_ITEM, ALIGNMENT)


cdef bint upload_from_side_buffer(Copy* copy, Pinning pinning, CUresult* status) noexcept nogil:
    """Take the array's bytes now and leave the rest to the stream, if there is room for them."""
    cdef uint64_t nbytes = copy.host.nbytes, room = _room_for(copy.host)
    cdef StagingBuffer* staging = try_side_staging(copy.timeline.context, room, copy.timeline)
    if staging == NULL:
        if pinning == NOT_QUERIED:
            pinning = _pinning_of(copy.host)
        return pinning == PAGEABLE and nbytes <= SMALL and _copy_directly(copy, status)
    # The ring is large enough never to wrap.
    status[0] = run_pipelined(copy, NULL, staging.memory + staging.taken, staging.size)
    staging.taken += room
    return_staging(staging, copy.timeline, nbytes > SMALL)
    return True


cdef bint _upload_through_side_ring(Copy* copy, CUresult* status) noexcept nogil:
    """Use a whole side buffer as a ring, waiting for the stream only as far as that needs room.

    The last transfers are still running on return, so the next upload fills the other meanwhile.
    """
    cdef Timeline* timeline = copy.timeline
    cdef StagingBuffer* staging = try_side_staging(timeline.context, LARGEST_SIDE_BUFFER, NULL)
    if staging == NULL and wait_for_own_side_staging(LARGEST_SIDE_BUFFER, timeline):
        staging = try_side_staging(timeline.context, LARGEST_SIDE_BUFFER, NULL)
    if staging == NULL:
        return False
    status[0] = run_pipelined(copy, NULL, staging.memory, staging.size)
    staging.taken = min(_room_for(copy.host), staging.size)
    return_staging(staging, timeline, fence_now=True)
    return True


cdef void _abandon(StagingBuffer* staging, Copy* copy) noexcept nogil:
    """Give a staging buffer back after a failure, when a transfer may yet run."""
    staging.taken = staging.size
    return_staging(staging, copy.timeline, fence_now=True)


cdef bint _download_whole(Copy* copy, CUresult* status) noexcept nogil:
    """Download with one transfer and one wait, if a side buffer is free."""
    cdef StagingBuffer* staging = try_side_staging(copy.timeline.context, copy.host.nbytes, NULL)
    if staging == NULL:
        return False
    status[0] = queue_dma(copy, 0, staging.memory, copy.host.nbytes)
    if status[0] == CUDA_SUCCESS:
        status[0] = stream_synchronize(copy.timeline, copy.stream)
    if status[0] == CUDA_SUCCESS:
        scatter(copy.host, 0, copy.host.nbytes, staging.memory)
        return_staging(staging, NULL, fence_now=False)
    else:
        _abandon(staging, copy)
    return True


cdef CUresult copy_blocking(Copy* copy, Pinning pinning) noexcept nogil:
    """Copy, and be done with the host array on return."""
    cdef CUresult status = CUDA_SUCCESS
    cdef bint done
    if copy.upload:
        done = ((pinning == PAGEABLE and copy.host.nbytes <= INLINE
                 and _copy_directly(copy, &status))
                or upload_from_side_buffer(copy, pinning, &status)
                or _upload_through_side_ring(copy, &status))
    else:
        done = copy.host.nbytes <= ONE_PIECE and _download_whole(copy, &status)
    return status if done else copy_pipelined(copy, NULL)


cdef CUresult _pipelined_unpinned(Copy* copy, Feed* feed) noexcept nogil:
    """Use a pageable ring, which the driver stages itself, and is done with as calls return."""
    cdef char* ring = <char*>malloc(UNPINNED_RING)
    if ring == NULL:
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef CUresult status = run_pipelined(copy, feed, ring, UNPINNED_RING)
    cdef CUresult drained = stream_synchronize(copy.timeline, copy.stream)
    free(ring)
    return drained or status


cdef CUresult copy_pipelined(Copy* copy, Feed* feed) noexcept nogil:
    """Run a copy, or a feed if there is one, through a staging buffer until the data has landed."""
    # A staging buffer and its helpers are taken only once the stream is ready to use them.
    cdef CUresult drained, status = stream_synchronize(copy.timeline, copy.stream)
    cdef StagingBuffer* staging = NULL
    if status != CUDA_SUCCESS:
        return status
    if not copy.upload:
        staging = try_side_staging(copy.timeline.context, copy.host.nbytes, NULL)
    if staging == NULL:
        staging = main_staging(copy.timeline.context)
    if staging == NULL:
        return _pipelined_unpinned(copy, feed)
    status = run_pipelined(copy, feed, staging.memory, staging.size)
    if copy.upload or status != CUDA_SUCCESS:
        drained = stream_synchronize(copy.timeline, copy.stream)
        if drained != CUDA_SUCCESS:
            _abandon(staging, copy)
            return drained
    return_staging(staging, NULL, fence_now=False)
    return status


cdef CUresult copy_async(
    Copy* copy, Pinning pinning, StreamOrderedCopy* ordered, bint host_ready, bint* host_in_use
) noexcept nogil:
    """Queue a copy. Unless `host_ready`, the array may be touched only in stream order."""
    cdef CUresult status = CUDA_SUCCESS
    host_in_use[0] = not (
        copy.upload and host_ready and upload_from_side_buffer(copy, pinning, &status))
    if host_in_use[0] and not queue_stream_ordered(copy, ordered, &status):
        return copy_pipelined(copy, NULL)  # it waits, as the driver's own copy would
    return status
