from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.transfer.pipelined cimport Copy
from cudamem.transfer.strided cimport Layout


# It must stay where it is, like its layout, until the stream has run the copy.
cdef struct StreamOrderedCopy:
    Layout* host
    bint upload
    void* runner
    uint64_t chunk  # bytes
    uint64_t chunks
    uint64_t reached  # host functions that have run

cdef bint queue_stream_ordered(Copy*, StreamOrderedCopy*, CUresult* status) noexcept nogil
