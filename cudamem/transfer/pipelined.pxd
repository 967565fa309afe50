from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.runtime.sync.registry cimport Timeline
from cudamem.transfer.strided cimport Layout


cdef enum:  # for `upload`
    DOWNLOAD
    UPLOAD


cdef struct Copy:  # between a host array and the device, on a stream whose context is current
    Layout* host
    uint64_t device
    CUstream stream
    Timeline* timeline
    bint upload


cdef struct Feed:  # an upload from something other than the array, to more than one address
    bint (*fill)(void* state, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil
    CUresult (*send)(void* state, uint64_t offset, uint64_t nbytes, char* packed) noexcept nogil
    void* state
    uint64_t nbytes  # lowered to what was sent, if that takes longer than `time_limit` seconds
    double time_limit
    uint64_t disk_piece  # if `fill` waits for a disk, the bytes to ask of it at a time; else 0

cdef enum:
    ONE_PIECE = 192 << 10  # up to here a second transfer costs more than its overlap gains
    # Streaming stores are the quicker for each thread, but more threads than this fill the memory
    # bus with them. Those do better to leave what they gather in the shared cache.
    FEW_THREADS = 8

cdef bint uploads_past_cache(uint64_t nbytes) noexcept nogil
cdef bint is_untouched(uint64_t low, uint64_t high) noexcept nogil
cdef CUresult queue_dma(Copy*, uint64_t offset, char* host, uint64_t nbytes) noexcept nogil
cdef CUresult run_pipelined(Copy*, Feed*, char* ring, uint64_t ring_size) noexcept nogil
