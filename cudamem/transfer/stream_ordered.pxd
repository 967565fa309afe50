from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult
from cudamem.transfer.pipelined cimport Copy
from cudamem.transfer.strided cimport Layout


cdef enum:
    LANES = 2


cdef struct Lane:  # the part of a copy that one stream moves
    Layout* host
    bint upload
    void* runner
    char* memory  # two chunks of a staging buffer
    uint64_t start  # in the array
    uint64_t chunk  # bytes
    uint64_t chunks
    uint64_t reached  # host functions that have run


# It must stay where it is, like its layout, until the stream has run the copy.
cdef struct StreamOrderedCopy:
    Lane lanes[LANES]

cdef bint queue_stream_ordered(Copy*, StreamOrderedCopy*, CUresult* status) noexcept nogil
