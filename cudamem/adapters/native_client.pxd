from libc.stdint cimport uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from cudamem.capi cimport cudamem_stats
from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.memory.allocator.blocks cimport Arena, Backing, Block, LightLock
from cudamem.runtime.sync.registry cimport SyncSet, Timeline


cdef struct DeviceUsage:  # a client's standing on one device
    Arena* arena  # holds a reference
    Backing backing
    uint64_t used
    uint64_t used_high
    uint64_t allocations
    uint64_t total_allocations
    uint64_t limit


cdef cppclass Lent:
    Block* block
    Arena* arena
    Timeline* home
    uint64_t latest_capture  # when it was allocated
    SyncSet recorded  # only the timelines count
    Lent* former  # a block that had this address before a reset, and is not yet freed


cdef cppclass NativeClient:  # what cudamem.h calls a client; never destroyed
    LightLock lock
    int owner
    unsigned flags
    vector[DeviceUsage] devices
    unordered_map[uint64_t, Lent] lent


cdef void client_bind(NativeClient*, int device, Arena*, Backing) noexcept nogil
cdef CUresult client_device(NativeClient*, int* device) noexcept nogil
# Unless `patient`, it gives NOT_READY rather than do anything slow.
cdef CUresult client_allocate(
    NativeClient*, uint64_t* address, uint64_t nbytes, int device, CUstream,
    bint patient) noexcept nogil
cdef CUresult client_free(NativeClient*, uint64_t address) noexcept nogil
cdef CUresult client_record(NativeClient*, uint64_t address, CUstream) noexcept nogil
cdef CUresult client_stats(NativeClient*, int device, cudamem_stats*, bint reset) noexcept nogil
cdef CUresult client_limit(NativeClient*, int device, uint64_t nbytes) noexcept nogil
cdef CUresult client_trim(NativeClient*, int device) noexcept nogil
