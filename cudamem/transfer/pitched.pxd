from libc.stdint cimport int64_t, uint64_t

from cudamem.driver.cuda cimport CUdevice, CUresult, CUstream
from cudamem.transfer.strided cimport Layout


cdef struct PitchedPlan:
    Layout* layout
    bint packing  # from the strided array to contiguous bytes, rather than the reverse
    int64_t max_pitch
    bint doubles  # broadcast axes are read once, and then repeated among the packed bytes
    bint mirrors  # long reversed axes are copied forwards, and turned round among the packed bytes


cdef CUresult plan_pitched(PitchedPlan*, Layout*, bint packing, CUdevice) noexcept nogil
cdef CUresult queue_pitched(
    PitchedPlan*, uint64_t packed, uint64_t scratch, CUstream
) noexcept nogil
cdef CUresult queue_packed_range(
    Layout*, uint64_t offset, uint64_t nbytes, uint64_t packed, CUdevice, CUstream
) noexcept nogil
