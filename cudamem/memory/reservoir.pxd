from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUmemoryPool, CUmemPool_attribute, CUresult, CUstream
from cudamem.memory.arena cimport Request
from cudamem.memory.blocks cimport Arena, Block, BlockPointer
from cudamem.runtime.timeline cimport Tickets, Timeline


cdef extern from "cuda.h" nogil:
    const CUmemPool_attribute CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    const CUmemPool_attribute CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    const CUmemPool_attribute CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    const CUmemPool_attribute CU_MEMPOOL_ATTR_USED_MEM_HIGH


cdef enum:
    STEP = 32 << 20  # in which the driver reserves


cdef cppclass Reservoir:
    Arena* arena  # holds no memory, only the counts and the lock that guards all of this
    CUmemoryPool handle  # NULL once it has been let go
    CUstream idle  # the device's private stream
    bint owned
    bint on_host
    bint retired
    atomic[bint] finished  # retired, and the driver has had every block back
    vector[BlockPointer] parked  # dropped, and counted in `held_outside` until the driver has them
    size_t survivors  # of the last look through `parked`
    Tickets frees  # those queued on streams, which the driver must see finish before it trims
    atomic[int] references


cdef struct Queue:  # a stream in hand
    Timeline* timeline
    CUstream handle
    bint may_wait  # for other streams


cdef Reservoir* reservoir_new(
    Arena*, CUmemoryPool, CUstream idle, bint owned, bint on_host) noexcept nogil
cdef CUresult reservoir_retire(Reservoir*) noexcept nogil
cdef void reservoir_release(Reservoir*) noexcept nogil
cdef CUresult reservoir_allocate(
    Reservoir*, Request*, Queue*, Queue* spare, Block** found) noexcept nogil
cdef CUresult reservoir_free(Reservoir*, Block*, Tickets*) noexcept nogil
cdef CUresult reservoir_trim(Reservoir*, uint64_t target) noexcept nogil
