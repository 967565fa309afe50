from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.runtime.timeline cimport Timeline
from cudamem.transfer.layout cimport Layout


cdef struct Copy:  # between a host array and the device, on a stream whose context is current
    Layout* host
    uint64_t device
    CUstream stream
    Timeline* timeline
    bint upload

cdef CUresult queue_dma(Copy*, uint64_t offset, char* host, uint64_t nbytes) noexcept nogil
cdef CUresult convey(Copy*, char* ring, uint64_t ring_size) noexcept nogil
