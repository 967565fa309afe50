from libc.stdint cimport uint64_t

from cudamem.adapters.native_client cimport NativeClient
from cudamem.capi cimport cudamem_client
from cudamem.driver.cuda cimport CUstream
from cudamem.transfer.strided cimport Layout


cdef enum:
    # Below this the driver is as quick, once helper threads have to be woken.
    SMALLEST_ROUTED = 1 << 20


cdef struct Routed:  # another library's copy
    Layout* host
    uint64_t address  # on the device
    int device
    CUstream stream
    bint upload
    int waiting  # as cudamem.h names it; a download is always synchronous

cdef int route_copy(NativeClient*, Routed) noexcept nogil
cdef void count_routed(bint upload, uint64_t nbytes, double duration) noexcept nogil
cdef void advise_new_memory(void* start, size_t nbytes) noexcept nogil
cdef int api_upload(
    cudamem_client*, void* target, const void* source, size_t nbytes, int device, void* stream,
    int waiting) noexcept nogil
cdef int api_download(
    cudamem_client*, void* target, const void* source, size_t nbytes, int device, void* stream
) noexcept nogil
