"""The resources that have no pool: each allocation and free is a driver call."""

cimport cython
from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport (
    CU_MEMHOSTALLOC_DEVICEMAP,
    CU_MEMHOSTALLOC_PORTABLE,
    CU_MEMHOSTALLOC_WRITECOMBINED,
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUresult,
    CUstream,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu, warn
from cudamem.memory.allocator.allocation cimport Allocation
from cudamem.memory.allocator.arena cimport Shortage
from cudamem.memory.allocator.slabs cimport allocate_slab
from cudamem.memory.pinned cimport the_pinned_pool
from cudamem.memory.pool cimport begin_alias_call, end_alias_call
from cudamem.memory.reclaim cimport allocate_or_reclaim
from cudamem.runtime.device cimport DeviceState, any_device
from cudamem.runtime.stream cimport Stream, private_stream
from cudamem.runtime.sync.hazards cimport WRITE, Range, find_conflicts
from cudamem.runtime.sync.registry cimport (
    Context,
    SyncSet,
    context_is_alive,
    enter_context,
    enter_relaxed,
)
from cudamem.runtime.sync.release_queue cimport (
    DEVICE_IDLE,
    NEXT_HOUSEKEEPING,
    WAIT,
    Release,
    limit_backlog,
    release_due,
)
from cudamem.runtime.sync.timeline cimport poll_all
from cudamem.runtime.units cimport KIB, SMALL_PAGE

cdef enum:
    # So that the backlog of small ones is bounded in number too.
    LEAST_MANAGED_WEIGHT = 256 * KIB
    LEAST_PINNED_WEIGHT = SMALL_PAGE


@cython.internal
cdef class DriverFree(Release):
    """A free by one driver call, in the context of the allocation."""

    cdef Context* context
    cdef DeviceState device  # keeps a borrowed context alive
    cdef uint64_t address
    cdef uint64_t nbytes

    cdef DriverFree of(self, Allocation* allocation, Stream stream):
        self.context, self.device = allocation.context, None if stream is None else stream._device
        self.address, self.nbytes = allocation.address, allocation.nbytes
        return self

    cdef DriverFree when_idle(self, uint64_t least_weight):
        """For a call that waits for the whole device."""
        self.condition, self.weight = DEVICE_IDLE, max(self.nbytes, least_weight)
        return self

    cdef CUresult call(self) noexcept nogil:
        return cu.cuMemFree(self.address)

    cdef CUresult free(self) noexcept:
        cdef ContextGuard entered = enter_context(self.context)
        with nogil:
            return entered.status or self.call()


@cython.final
@cython.internal
cdef class ManagedFree(DriverFree):
    cdef bint run(self) except -1:
        warn(self.free(), "freeing managed memory")
        return True


@cython.final
@cython.internal
cdef class UnpooledFree(DriverFree):
    cdef CUstream idle_stream

    cdef CUresult call(self) noexcept nogil:
        # cuMemFree would wait for the whole device. This waits for an idle stream of our own.
        if cu.cuMemFreeAsync(self.address, self.idle_stream) == CUDA_SUCCESS:
            return cu.cuStreamSynchronize(self.idle_stream)
        return cu.cuMemFree(self.address)

    cdef bint run(self) except -1:
        if self.device.private_stream is not None:  # else the device was reset, and nothing is left
            self.idle_stream = (<Stream>self.device.private_stream)._handle
            warn(self.free(), "freeing device memory")
        return True


@cython.final
@cython.internal
cdef class WriteCombinedFree(DriverFree):
    cdef CUresult call(self) noexcept nogil:
        return cu.cuMemFreeHost(<void*>self.address)

    cdef bint run(self) except -1:
        cdef CUresult status = self.free()
        the_pinned_pool().uncount_outside(self.nbytes)
        warn(status, "unpinning host memory")
        return True


@cython.final
@cython.internal
cdef class Unregistration(DriverFree):
    """It keeps the array that was registered."""

    cdef CUresult call(self) noexcept nogil:
        return cu.cuMemHostUnregister(<void*>self.address)

    cdef bint run(self) except -1:
        cdef CUresult status
        if self.condition == NEXT_HOUSEKEEPING:
            return not context_is_alive(self.context)
        # Until now the array has counted as pinned, and may have been copied as such.
        find_conflicts(Range(self.address, self.address + self.nbytes, WRITE), NULL, &self.work)
        if not poll_all(&self.work):
            return False
        status = self.free()
        if status == CUDA_SUCCESS or status == CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED:
            warn(status, "unpinning host memory")
            return True
        # The array stays until a reset unpins it. If it were freed, copies of the next array at its
        # address would use the old pages.
        self.condition, self.weight = NEXT_HOUSEKEEPING, 0
        warn(status, "unpinning host memory")
        return not context_is_alive(self.context)


cdef CUresult _allocate_plain(void* state, Shortage* shortage) noexcept nogil:
    cdef Allocation* allocation = <Allocation*>state
    shortage.device = allocation.context.primary
    shortage.hopeless = allocation.nbytes > allocation.context.total_memory
    return allocate_slab(allocation.context, allocation.nbytes, &allocation.address)


cdef CUresult _allocate_managed(void* state, Shortage* shortage) noexcept nogil:
    cdef Allocation* allocation = <Allocation*>state
    cdef ContextGuard entered = enter_relaxed(allocation.context)
    shortage.device = allocation.context.primary
    return entered.status or cu.cuMemAllocManaged(
        <CUdeviceptr*>&allocation.address, allocation.nbytes, allocation.flags)


cdef CUresult _allocate_write_combined(void* state, Shortage* shortage) noexcept nogil:
    cdef Allocation* allocation = <Allocation*>state
    cdef ContextGuard entered = enter_relaxed(allocation.context)
    return entered.status or cu.cuMemHostAlloc(
        <void**>&allocation.address, allocation.nbytes,
        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED)


cdef CUresult _register(void* state, Shortage* shortage) noexcept nogil:
    cdef Allocation* allocation = <Allocation*>state
    cdef ContextGuard entered = enter_relaxed(allocation.context)
    return entered.status or cu.cuMemHostRegister(
        <void*>allocation.address, allocation.nbytes, allocation.flags)


@cython.final
@cython.internal
cdef class UnpooledMemory(Resource):
    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1:
        """If the allocation has an address, that is taken over."""
        private_stream(stream._device)
        allocation.context = stream._device.context
        if allocation.address:
            return 0
        cdef CUresult status = <CUresult>allocate_or_reclaim(_allocate_plain, allocation)
        if status == CUDA_SUCCESS:
            return 0
        action = f"allocating {allocation.nbytes} unpooled bytes on device "
        return check(status, f"{action}{allocation.context.ordinal}".encode())

    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users):
        return UnpooledFree().of(allocation, stream)


@cython.final
@cython.internal
cdef class ManagedMemory(Resource):
    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1:
        limit_backlog()
        allocation.context = stream._device.context
        cdef CUresult status = <CUresult>allocate_or_reclaim(_allocate_managed, allocation)
        if status == CUDA_SUCCESS:
            return 0
        return check(status, f"allocating {allocation.nbytes} managed bytes".encode())

    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users):
        return ManagedFree().of(allocation, stream).when_idle(LEAST_MANAGED_WEIGHT)


@cython.final
@cython.internal
cdef class WriteCombinedMemory(Resource):
    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1:
        limit_backlog()
        the_pinned_pool().count_outside(allocation.nbytes)
        try:
            allocation.context = any_device().context
            return check(<CUresult>allocate_or_reclaim(_allocate_write_combined, allocation),
                         "pinning write-combined memory")
        except BaseException:
            the_pinned_pool().uncount_outside(allocation.nbytes)
            raise

    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users):
        return WriteCombinedFree().of(allocation, stream).when_idle(LEAST_PINNED_WEIGHT)


@cython.final
@cython.internal
cdef class RegisteredMemory(Resource):
    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1:
        """The allocation comes with its address."""
        limit_backlog()
        allocation.context = any_device().context
        cdef CUresult status = <CUresult>allocate_or_reclaim(_register, allocation)
        if status == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
            release_due(WAIT)  # an earlier registration may be waiting for its moment to end
            status = <CUresult>allocate_or_reclaim(_register, allocation)
        return check(status, "registering host memory")

    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users):
        return Unregistration().of(allocation, stream).when_idle(LEAST_PINNED_WEIGHT)


@cython.final
@cython.internal
cdef class BorrowedMemory(Resource):
    """Memory that was wrapped from an address, which may be in a pool's block."""

    cdef int begin_call(self, uint64_t address) except -1:
        return begin_alias_call(address)

    cdef void end_call(self, uint64_t address) noexcept:
        end_alias_call(address)


unpooled_memory, managed_memory = UnpooledMemory(), ManagedMemory()
write_combined_memory, registered_memory = WriteCombinedMemory(), RegisteredMemory()
borrowed_memory = BorrowedMemory()
registered_memory.owns_memory = borrowed_memory.owns_memory = False
