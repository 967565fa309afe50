from libc.stdint cimport uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from cudamem.capi cimport cudamem_stats
from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.driver.guards cimport LightLock
from cudamem.memory.allocator.allocation cimport Allocation, Backing
from cudamem.memory.allocator.arena cimport Shortage
from cudamem.memory.allocator.blocks cimport Arena
from cudamem.memory.allocator.trimming cimport ArenaPointer
from cudamem.runtime.sync.registry cimport Context, Timeline


cdef struct Source:  # where a client's new blocks come from
    Arena* arena  # holds a reference
    Backing backing
    bint scoped  # by `use_pool`


cdef struct DeviceUsage:  # what one client has on one device
    Source source
    uint64_t used
    uint64_t used_high
    uint64_t allocations
    uint64_t total_allocations
    uint64_t limit
    Timeline* default_stream  # made when first needed, if `owns_timelines`; holds a reference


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
    bint owns_timelines  # see `_own_timeline`
    bint names_peers  # it says which devices need each other's memory
    vector[DeviceUsage] devices
    unordered_map[uint64_t, ClientAllocation] live  # by address


cdef struct ClientRequest:
    NativeClient* client
    uint64_t nbytes
    int device
    CUstream stream
    uint64_t* address  # for the answer
    Source* segment_source  # for a block that is like cuMemAlloc's; else NULL


cdef void client_bind(NativeClient*, int device, Arena*, Backing) noexcept nogil
cdef CUresult client_device(NativeClient*, int* device) noexcept nogil
cdef CUresult client_context(NativeClient*, int device, Context** found) noexcept nogil
cdef Source client_source(NativeClient*, int device) noexcept nogil
cdef void list_shared_arenas(int device, vector[ArenaPointer]* found) noexcept nogil
cdef CUresult client_allocate_cached(ClientRequest*) noexcept nogil
cdef CUresult client_attempt(void* request, Shortage*) noexcept nogil
cdef CUresult client_free(NativeClient*, uint64_t address) noexcept nogil
cdef CUresult client_record(NativeClient*, uint64_t address, CUstream) noexcept nogil
cdef CUresult client_record_in(NativeClient*, uint64_t address, Context*, CUstream) noexcept nogil
cdef CUresult client_stats(NativeClient*, int device, cudamem_stats*, bint reset) noexcept nogil
cdef CUresult client_limit(NativeClient*, int device, uint64_t nbytes) noexcept nogil
cdef CUresult client_trim(NativeClient*, int device) noexcept nogil
