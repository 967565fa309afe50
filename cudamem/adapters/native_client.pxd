from libc.stdint cimport uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from cudamem.capi cimport cudamem_stats
from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.driver.guards cimport LightLock
from cudamem.memory.allocator.allocation cimport Allocation, Backing
from cudamem.memory.allocator.arena cimport Shortage
from cudamem.memory.allocator.blocks cimport Arena


cdef struct DeviceUsage:  # what one client has on one device
    Arena* arena  # holds a reference
    Backing backing
    uint64_t used
    uint64_t used_high
    uint64_t allocations
    uint64_t total_allocations
    uint64_t limit


cdef cppclass ClientAllocation:
    Allocation allocation
    Arena* arena  # holds a reference
    bint lasting_streams  # the client's handles stay valid
    uint64_t latest_capture  # when it was allocated
    ClientAllocation* former  # one that had this address before a reset, and is not yet freed


cdef cppclass NativeClient:  # what cudamem.h calls a client; never destroyed
    LightLock lock
    int owner_id
    unsigned flags
    vector[DeviceUsage] devices
    unordered_map[uint64_t, ClientAllocation] live  # by address


cdef struct ClientRequest:
    NativeClient* client
    uint64_t nbytes
    int device
    CUstream stream
    uint64_t* address  # for the answer


cdef void client_bind(NativeClient*, int device, Arena*, Backing) noexcept nogil
cdef CUresult client_device(NativeClient*, int* device) noexcept nogil
cdef CUresult client_allocate_cached(ClientRequest*) noexcept nogil
cdef CUresult client_attempt(void* request, Shortage*) noexcept nogil
cdef CUresult client_free(NativeClient*, uint64_t address) noexcept nogil
cdef CUresult client_record(NativeClient*, uint64_t address, CUstream) noexcept nogil
cdef CUresult client_stats(NativeClient*, int device, cudamem_stats*, bint reset) noexcept nogil
cdef CUresult client_limit(NativeClient*, int device, uint64_t nbytes) noexcept nogil
cdef CUresult client_trim(NativeClient*, int device) noexcept nogil
