"""The slabs backing: whole cuMemAlloc allocations, or pinned host memory."""

from posix.mman cimport munmap

from libcpp.vector cimport vector

from cudamem.driver.cuda cimport (
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUdeviceptr,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport cu
from cudamem.memory.allocator.allocation cimport (
    BACKING_COUNT,
    SHARED_SLABS,
    SLABS,
    UNFORKED_SLABS,
    WHOLE_SLABS,
)
from cudamem.memory.allocator.blocks cimport (
    BlockPointer,
    Segment,
    add_reserved,
    add_segment,
    list_blocks,
    remove_reserved,
    remove_segment,
    reserve_nodes,
    room_to_grow,
)
from cudamem.runtime.pinning cimport ABSENT, COPIED, SHARED, OnFork, pin_memory
from cudamem.runtime.sync.registry cimport enter_relaxed
from cudamem.runtime.units cimport ALIGNMENT, HUGE_PAGE, SMALL_PAGE, round_up


cdef CUresult allocate_slab(Context* context, uint64_t size, uint64_t* address) noexcept nogil:
    cdef ContextGuard entered = enter_relaxed(context)
    return entered.status or cu.cuMemAlloc(<CUdeviceptr*>address, size)


cdef inline OnFork _on_fork(Backing backing) noexcept nogil:
    return SHARED if backing == SHARED_SLABS else ABSENT if backing == UNFORKED_SLABS else COPIED


cdef CUresult grow_slabs(
    Arena* arena, Context* context, FreeList* free_list, Backing backing, uint64_t size
) noexcept nogil:
    """Add to `free_list` a slab that holds `size`. The arena's lock is held."""
    cdef uint64_t address = 0
    cdef uint64_t unit = SMALL_PAGE if arena.context == NULL else ALIGNMENT
    cdef uint64_t length = size if backing == WHOLE_SLABS else round_up(size, HUGE_PAGE)
    length = min(length, room_to_grow(arena) // unit * unit)
    cdef CUresult status
    arena.at_limit = length < size
    if arena.at_limit or not reserve_nodes(arena, 1):
        return CUDA_ERROR_OUT_OF_MEMORY
    if arena.context == NULL:
        status = pin_memory(context, length, _on_fork(backing), &address)
    else:
        status = allocate_slab(context, length, &address)
    if status == CUDA_SUCCESS:
        add_segment(arena, free_list, backing, address, length).context = context
        add_reserved(arena, address, length)
    return status


cdef CUresult _release(Arena* arena, Segment* slab) noexcept nogil:
    cdef ContextGuard entered = enter_relaxed(slab.context)
    cdef CUresult status = entered.status
    if status == CUDA_SUCCESS and arena.context != NULL:
        status = cu.cuMemFree(slab.head.address)
    elif status == CUDA_SUCCESS:
        status = cu.cuMemHostUnregister(<void*>slab.head.address)
    if status == CUDA_ERROR_CONTEXT_IS_DESTROYED:  # which took the slab, or its registration
        status = CUDA_SUCCESS
    if status == CUDA_SUCCESS and arena.context == NULL:
        munmap(<void*>slab.head.address, slab.size)
    return status


cdef CUresult trim_slabs(Arena* arena, uint64_t target, bint overshoot) noexcept nogil:
    """Like `trim_pages`, for wholly clean slabs. The driver waits for the device to go idle."""
    cdef vector[BlockPointer] blocks
    cdef CUresult status = CUDA_SUCCESS
    cdef int backing
    for backing in range(<int>SLABS, <int>BACKING_COUNT):
        list_blocks(&arena.clean, <Backing>backing, 0, &blocks)
    while status == CUDA_SUCCESS and not blocks.empty() and arena.reserved > target:
        block = blocks.back()
        blocks.pop_back()
        if block.before == block.after and (overshoot or arena.reserved - block.size >= target):
            status = _release(arena, <Segment*>block.before)
            if status == CUDA_SUCCESS:
                remove_reserved(arena, block.address, block.size)
                remove_segment(arena, block)
    return status
