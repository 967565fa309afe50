from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUmemoryPool, CUmemPool_attribute, CUresult, CUstream
from cudamem.memory.allocator.arena cimport Request, Shortage
from cudamem.memory.allocator.blocks cimport Arena, Block, BlockPointer
from cudamem.runtime.sync.registry cimport Context, SyncSet, Timeline
from cudamem.runtime.sync.release_queue cimport WaitPolicy


cdef extern from "cuda.h" nogil:
    const CUmemPool_attribute CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    const CUmemPool_attribute CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    const CUmemPool_attribute CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    const CUmemPool_attribute CU_MEMPOOL_ATTR_USED_MEM_HIGH


cdef enum:
    STEP = 32 << 20  # in which the driver reserves


cdef cppclass DriverPool:
    Arena* arena  # holds no memory, only the counts and the lock that guards all of this
    CUmemoryPool handle  # NULL once it has been let go
    CUstream idle_stream  # the device's private stream
    bint owned
    bint on_host
    bint retired
    atomic[bint] finished  # retired, and the driver has had every block back
    vector[BlockPointer] pending_frees  # counted in `held_outside` until the driver has them
    size_t survivors  # of an allocation's last look through `pending_frees`
    size_t unfinished  # and of anybody's last look for finished ones
    SyncSet queued_frees  # which the driver must see finish before it trims
    atomic[int] references


cdef struct QueueingStream:  # a caller's stream
    Timeline* timeline
    CUstream handle
    bint may_wait  # for other streams


cdef struct PoolRequest:
    DriverPool* pool
    Request request
    QueueingStream queue
    QueueingStream spare  # for use during a capture
    Block* block  # the answer


cdef DriverPool* driver_pool_new(
    Arena*, CUmemoryPool, CUstream idle_stream, bint owned, bint on_host) noexcept nogil
cdef CUresult driver_pool_retire(DriverPool*) noexcept nogil
cdef void driver_pool_release(DriverPool*) noexcept nogil
cdef CUresult driver_pool_allocate(void* pool_request, Shortage*) noexcept nogil
cdef CUresult driver_pool_free(DriverPool*, Block*, SyncSet*) noexcept nogil
cdef CUresult driver_pool_trim(DriverPool*, uint64_t target) noexcept nogil
cdef CUresult trim_driver_pools(WaitPolicy) noexcept nogil
cdef bint any_driver_pool() noexcept nogil
cdef void empty_driver_pool_caches(Context*, Arena* needy) noexcept nogil
