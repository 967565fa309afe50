from libc.stdint cimport uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from cudamem.capi cimport cudamem_stats
from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.memory.blocks cimport Arena, Backing, Block, LightLock
from cudamem.runtime.timeline cimport Tickets, Timeline


cdef struct Share:  # a client's standing on one device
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
    Tickets recorded  # only the timelines count
    Lent* former  # a block that had this address before a reset, and is not yet freed


cdef cppclass Account:  # what cudamem.h calls a client; never destroyed
    LightLock lock
    int owner
    unsigned flags
    vector[Share] shares
    unordered_map[uint64_t, Lent] lent


cdef void account_bind(Account*, int device, Arena*, Backing) noexcept nogil
cdef CUresult account_device(Account*, int* device) noexcept nogil
# Unless `patient`, it gives NOT_READY rather than do anything slow.
cdef CUresult account_allocate(
    Account*, uint64_t* address, uint64_t nbytes, int device, CUstream, bint patient) noexcept nogil
cdef CUresult account_free(Account*, uint64_t address) noexcept nogil
cdef CUresult account_record(Account*, uint64_t address, CUstream) noexcept nogil
cdef CUresult account_stats(Account*, int device, cudamem_stats*, bint reset) noexcept nogil
cdef CUresult account_limit(Account*, int device, uint64_t nbytes) noexcept nogil
cdef CUresult account_trim(Account*, int device) noexcept nogil
