from cudamem.driver.cuda cimport CUresult
from cudamem.transfer.pipelined cimport Copy, Feed
from cudamem.transfer.stream_ordered cimport StreamOrderedCopy
from cudamem.transfer.strided cimport Layout


cdef enum Pinning:
    PINNED  # the device can reach it as it is
    PAGEABLE  # the driver can stage it
    AWKWARD  # strided, in another byte order, or partly pinned
    UNASKED  # a small upload is staged whichever it is, which takes the caller least time


cdef enum Route:
    DIRECT  # one transfer, by `queue_dma`
    STAGED_NOW  # by `copy_now`
    STAGED_LATER  # by `copy_later`


cdef struct CopyRequest:
    bint upload
    bint blocking  # the host array is done with on return
    bint first_contents  # of a buffer that was made for this copy

cdef Route choose_route(Layout*, CopyRequest, Pinning* pinning) noexcept nogil
cdef CUresult stage(Copy*, Feed*) noexcept nogil
cdef CUresult copy_now(Copy*, Pinning) noexcept nogil
cdef CUresult copy_later(
    Copy*, Pinning, StreamOrderedCopy*, bint host_ready, bint* host_in_use) noexcept nogil
