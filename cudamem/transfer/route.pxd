from cudamem.driver.cuda cimport CUresult
from cudamem.transfer.pipelined cimport Copy, Feed
from cudamem.transfer.stream_ordered cimport StreamOrderedCopy
from cudamem.transfer.strided cimport Layout


cdef enum Pinning:
    PINNED  # the device can reach it as it is
    PAGEABLE  # the driver can stage it
    AWKWARD  # strided, in another byte order, or partly pinned
    UNASKED  # a small upload is staged whichever it is, which takes the caller least time


cdef enum:
    DIRECT = 64 << 10  # up to here the driver's own staging is quick, and no upload waits

cdef Pinning pinning_of(Layout*) noexcept nogil
cdef CUresult stage(Copy*, Feed*) noexcept nogil
cdef CUresult copy_now(Copy*, Pinning) noexcept nogil
cdef CUresult copy_later(
    Copy*, Pinning, StreamOrderedCopy*, bint host_ready, bint* host_in_use) noexcept nogil
