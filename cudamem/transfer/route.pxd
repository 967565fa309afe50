from cudamem.driver.cuda cimport CUresult
from cudamem.transfer.pipelined cimport Copy, Feed
from cudamem.transfer.stream_ordered cimport StreamOrderedCopy
from cudamem.transfer.strided cimport Layout


cdef enum Pinning:
    PINNED  # the device can reach it as it is
    PAGEABLE  # the driver can stage it
    NEEDS_STAGING  # strided, in another byte order, or partly pinned
    NOT_QUERIED  # a small first upload skips the driver's query, which costs more than staging


cdef enum Route:
    DIRECT  # one transfer, by `queue_dma`
    STAGED_BLOCKING  # by `copy_blocking`
    STAGED_ASYNC  # by `copy_async`


cdef struct CopyRequest:
    bint upload
    bint blocking  # the host array is done with on return
    bint first_contents  # of a buffer that was made for this copy

cdef Route choose_route(Layout*, CopyRequest, Pinning* pinning) noexcept nogil
cdef bint is_pageable(Layout*) noexcept nogil
cdef bint upload_from_side_buffer(Copy*, Pinning, CUresult* status) noexcept nogil
cdef CUresult copy_pipelined(Copy*, Feed*) noexcept nogil
cdef CUresult copy_blocking(Copy*, Pinning) noexcept nogil
cdef CUresult copy_async(
    Copy*, Pinning, StreamOrderedCopy*, bint host_ready, bint* host_in_use) noexcept nogil
