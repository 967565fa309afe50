"""The pages backing: physical pages mapped into one reserved address range.

A page keeps its home address for life, so blocks split and merge as in any heap. The parts of the
range that have no pages are blocks too, in a free list of gaps. Everything here needs the arena's
lock.
"""

from cython.operator cimport dereference, predecrement, preincrement
from libc.string cimport memset
from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport (
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    CU_MEM_ALLOC_GRANULARITY_RECOMMENDED,
    CU_MEM_ALLOCATION_TYPE_PINNED,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    CU_MEM_LOCATION_TYPE_DEVICE,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_PERMITTED,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUmemAllocationProp,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, relax_capture_mode
from cudamem.driver.loader cimport cu
from cudamem.memory.allocator.address_space cimport spare_addresses
from cudamem.memory.allocator.allocation cimport PAGES
from cudamem.memory.allocator.blocks cimport (
    UNLIMITED,
    Block,
    BlockPointer,
    Page,
    add_reserved,
    add_segment,
    carve,
    insert_free,
    list_blocks,
    remove_reserved,
    remove_segment,
    reserve_nodes,
    room_to_grow,
)
from cudamem.memory.allocator.remapping cimport (
    PageCursor,
    Run,
    drop_stitches_over,
    stitchable_bytes,
    whole_pages,
)
from cudamem.runtime.sync.registry cimport enter_context
from cudamem.runtime.units cimport MIB, round_up


cdef extern from "cuda.h":
    const CUresult CUDA_ERROR_OPERATING_SYSTEM

cdef enum:
    CHURN = 512 * MIB  # trimmed in all; what a pool would hold before its pages reach 8 MiB

cdef atomic[uint64_t] _range_count  # of arenas that have an address range


cdef uint64_t _next_range_limit() noexcept nogil:
    """A process has 128 TiB of addresses. At 8 TiB / n, a million pools would not use them up."""
    return (<uint64_t>8 << 40) // (_range_count.load() + 1)


cdef CUmemAllocationProp _properties(Arena* arena) noexcept nogil:
    cdef CUmemAllocationProp properties
    memset(&properties, 0, sizeof(properties))
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = arena.context.ordinal
    properties.allocFlags.gpuDirectRDMACapable = arena.rdma
    return properties


cdef CUresult _ask_about_pages(Arena* arena) noexcept nogil:
    cdef int rdma = 0, shareable = 0
    cdef size_t granularity = 0
    cdef CUresult status = cu.cuDeviceGetAttribute(
        &rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, arena.context.device)
    status = status or cu.cuDeviceGetAttribute(
        &shareable, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        arena.context.device)
    arena.rdma = rdma != 0
    arena.shareable = shareable != 0
    cdef CUmemAllocationProp properties = _properties(arena)
    status = status or cu.cuMemGetAllocationGranularity(&granularity, &properties,
                                                        CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)
    if status == CUDA_SUCCESS:
        arena.granularity = granularity
    return status


cdef CUresult _reserve_range(Arena* arena) noexcept nogil:
    cdef CUdeviceptr address = 0
    cdef CUresult status = _ask_about_pages(arena)
    if status != CUDA_SUCCESS:
        return status
    # Twice the device, so that there is room at the end however trimming has scattered the gaps.
    cdef uint64_t size = min(2 * arena.context.total_memory, _next_range_limit())
    cdef uint64_t spare = spare_addresses()
    if spare != UNLIMITED:  # then a quarter is for stitches, and a quarter for everybody else
        size = min(size, spare // 2, arena.max_size)
    while True:
        size = round_up(max(size, arena.granularity), arena.granularity)
        status = cu.cuMemAddressReserve(&address, size, 0, 0, 0)
        if status != CUDA_ERROR_OUT_OF_MEMORY or size == arena.granularity:
            break
        size //= 2
    if status == CUDA_SUCCESS:
        arena.address_budget = size + spare // 4
        arena.page_segment = add_segment(arena, &arena.gaps, PAGES, address, size)
        _range_count.fetch_add(1)
    return status


cdef uint64_t _page_size(Arena* arena, uint64_t address, uint64_t need,
                         uint64_t filled) noexcept nogil:
    """The size of the next page, when `filled` of the `need` new bytes have theirs."""
    # Mapping costs the same whatever the size, while each end of a free block strands part of a
    # page. So pages grow with the pool, and the waste stays a small share of it. A program that
    # keeps emptying the cache would map small pages for ever, so they then grow with the request.
    cdef uint64_t size = 2 * MIB, pool_size = arena.page_bytes + need
    cdef bint churns = arena.trimmed_bytes >= CHURN
    while (size < 8 * MIB and arena.max_size > 512 * size
           and (pool_size >= 128 * size or (churns and need - filled >= 2 * size))):
        size *= 2
    if pool_size >= <uint64_t>8192 * MIB and arena.max_size == UNLIMITED:
        size *= 2
    size = round_up(size, arena.granularity)
    while size > arena.granularity and (address - arena.page_segment.head.address) % size:
        size //= 2
    return size


cdef inline Page _unmade_page(uint64_t size) noexcept nogil:
    return Page(size=size, handle=0, created=False, mapped=False, shareable=False)


cdef CUresult _create_page(Arena* arena, Page* page) noexcept nogil:
    cdef CUmemAllocationProp plain = _properties(arena), exportable = plain
    cdef CUresult status
    exportable.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    page.shareable = arena.shareable
    if page.shareable:
        status = cu.cuMemCreate(&page.handle, page.size, &exportable, 0)
        # A sandbox or a virtual machine may refuse descriptors that the device says it has.
        if not (status == CUDA_ERROR_NOT_SUPPORTED or status == CUDA_ERROR_NOT_PERMITTED
                or status == CUDA_ERROR_INVALID_VALUE or status == CUDA_ERROR_OPERATING_SYSTEM):
            return status
    page.shareable = False
    status = cu.cuMemCreate(&page.handle, page.size, &plain, 0)
    if status == CUDA_SUCCESS:
        arena.shareable = False
    return status


cdef CUresult _open_page(Arena* arena, uint64_t address, Page* page) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    if not page.created:
        status = _create_page(arena, page)
        page.created = status == CUDA_SUCCESS
    if page.created and not page.mapped:
        status = cu.cuMemMap(address, page.size, 0, page.handle, 0)
        page.mapped = status == CUDA_SUCCESS
    return status


cdef CUresult _close_page(uint64_t address, Page* page) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    if page.mapped:
        status = cu.cuMemUnmap(address, page.size)
        page.mapped = status != CUDA_SUCCESS
    if page.created and not page.mapped:
        status = cu.cuMemRelease(page.handle)
        page.created = status != CUDA_SUCCESS
    return status


cdef PageCursor _discard_page(Arena* arena, PageCursor cursor) noexcept nogil:
    """Take a page out of use, for `_close_discarded` to return. Gives the next page."""
    arena.discarded[dereference(cursor).first] = dereference(cursor).second
    return arena.pages.erase(cursor)


cdef CUresult _close_discarded(Arena* arena) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    cdef PageCursor cursor = arena.discarded.begin()
    while status == CUDA_SUCCESS and cursor != arena.discarded.end():
        status = _close_page(dereference(cursor).first, &dereference(cursor).second)
        if status == CUDA_SUCCESS:
            cursor = arena.discarded.erase(cursor)
    return status


cdef CUresult _fill_gap(
    Arena* arena, FreeList* free_list, Block* gap, uint64_t need
) noexcept nogil:
    """Back the start of `gap` with pages, `need` bytes if it is that long, or with none."""
    cdef uint64_t start = gap.address, filled = 0, size
    cdef uint64_t room = min(gap.size, room_to_grow(arena))
    cdef CUresult status = CUDA_SUCCESS
    cdef PageCursor cursor
    while status == CUDA_SUCCESS and filled < min(need, gap.size):
        size = _page_size(arena, start + filled, need, filled)
        while size > room - filled:
            size //= 2
        arena.pages[start + filled] = _unmade_page(size)
        status = _open_page(arena, start + filled, &arena.pages[start + filled])
        filled += size
    status = status or cu.cuMemSetAccess(start, filled, arena.access.data(), arena.access.size())
    if status != CUDA_SUCCESS:
        cursor = arena.pages.find(start)
        while cursor != arena.pages.end() and dereference(cursor).first < start + filled:
            cursor = _discard_page(arena, cursor)
        _close_discarded(arena)
        return status
    insert_free(arena, free_list, carve(arena, gap, start, filled), 0)
    arena.page_bytes += filled
    add_reserved(arena, start, filled)
    return CUDA_SUCCESS


cdef bint _device_lacks(Arena* arena, uint64_t nbytes) noexcept nogil:
    cdef size_t free = 0, total = 0
    cdef Page trial = _unmade_page(nbytes)
    if cu.cuMemGetInfo(&free, &total) != CUDA_SUCCESS or nbytes <= free:
        return False
    # Where the host shares the memory, as on GH200, its page cache is not free but can be had.
    cdef CUresult status = _create_page(arena, &trial)
    if status == CUDA_SUCCESS:
        cu.cuMemRelease(trial.handle)
    return status == CUDA_ERROR_OUT_OF_MEMORY


cdef CUresult _grow(Arena* arena, FreeList* free_list, uint64_t size) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS if arena.page_segment != NULL else _reserve_range(arena)
    status = status or _close_discarded(arena)
    if status != CUDA_SUCCESS:
        return status
    cdef uint64_t need = size - stitchable_bytes(arena, free_list, size)
    cdef Block* gap = arena.gaps.index[0].best_fit(need)
    if gap == NULL:
        gap = arena.gaps.index[0].best_fit(0)
    elif gap.before.free_list == free_list:
        need = min(need, size - gap.before.size)
    need = round_up(need, arena.granularity)
    arena.at_limit = need > room_to_grow(arena)
    if gap == NULL or arena.at_limit:
        return CUDA_ERROR_OUT_OF_MEMORY
    # Finding out page by page would take long, and starve everyone else meanwhile.
    if need >= 1024 * MIB and _device_lacks(arena, need):
        return CUDA_ERROR_OUT_OF_MEMORY
    return _fill_gap(arena, free_list, gap, need)


cdef CUresult grow_pages(Arena* arena, FreeList* free_list, uint64_t size) noexcept nogil:
    """Add to `free_list` pages toward a block of `size`, which it can neither fit nor stitch."""
    if not reserve_nodes(arena, 2):
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef ContextGuard entered = enter_context(arena.context)
    return entered.status or _grow(arena, free_list, size)


cdef CUresult _trim_block(
    Arena* arena, Block* block, uint64_t target, bint overshoot
) noexcept nogil:
    cdef Run whole = whole_pages(arena, block)
    cdef uint64_t end = whole.start + whole.length, start = end, size
    cdef PageCursor cursor = arena.pages.lower_bound(end)
    while start > whole.start and arena.reserved - (end - start) > target:
        size = dereference(predecrement(cursor)).second.size
        if not overshoot and arena.reserved - (end - start) - size < target:
            break
        start -= size
    if start == end:
        return CUDA_SUCCESS
    if not reserve_nodes(arena, 2):
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef CUresult status = drop_stitches_over(arena, start, end)
    if status == CUDA_SUCCESS:
        cursor = arena.pages.find(start)
        while cursor != arena.pages.end() and dereference(cursor).first < end:
            cursor = _discard_page(arena, cursor)
        insert_free(arena, &arena.gaps, carve(arena, block, start, end - start), 0)
        arena.page_bytes -= end - start
        arena.trimmed_bytes += end - start
        remove_reserved(arena, start, end - start)
    return status


cdef CUresult trim_pages(Arena* arena, uint64_t target, bint overshoot) noexcept nogil:
    """Release clean pages down to `target` reserved bytes; past it by one if `overshoot`."""
    cdef vector[BlockPointer] blocks
    cdef ContextGuard entered
    # Asleep and held, its pages are being copied for `sleep` or `wake`, idle ones included.
    if (arena.page_segment == NULL
            or (arena.asleep and arena.page_holds.load() and not arena.lost_to_reset)):
        return CUDA_SUCCESS
    list_blocks(&arena.clean, PAGES, arena.granularity, &blocks)
    cdef ScopeGuard _relaxed = relax_capture_mode()
    if not arena.lost_to_reset:
        entered = enter_context(arena.context)
    cdef CUresult status = entered.status
    for block in blocks:
        status = status or _trim_block(arena, block, target, overshoot)
    closed = _close_discarded(arena)
    status = status or closed
    if status == CUDA_SUCCESS and arena.pages.empty():
        status = cu.cuMemAddressFree(arena.page_segment.head.address, arena.page_segment.size)
        if status == CUDA_SUCCESS:
            remove_segment(arena, arena.page_segment.head.after)
            arena.page_segment = NULL
            _range_count.fetch_sub(1)
    return status


cdef void _list_runs(
    Arena* arena, uint64_t start, uint64_t end, bint closed_too, vector[uint64_t]* runs
) noexcept nogil:
    cdef PageCursor cursor = arena.pages.lower_bound(start)
    cdef uint64_t address
    while cursor != arena.pages.end() and dereference(cursor).first < end:
        address = dereference(cursor).first
        if closed_too or dereference(cursor).second.mapped:
            if runs.empty() or runs.back() != address:
                runs.push_back(address)
                runs.push_back(0)
            runs[0][runs.size() - 1] = address + dereference(cursor).second.size
        preincrement(cursor)


cdef void mapped_runs(
    Arena* arena, uint64_t start, uint64_t end, vector[uint64_t]* runs
) noexcept nogil:
    """Append the start and end of each unbroken run of the pages between two addresses."""
    _list_runs(arena, start, end, closed_too=True, runs=runs)


cdef CUresult _set_access(
    Arena* arena, uint64_t start, uint64_t end, CUmemAccessDesc* grants, size_t count
) noexcept nogil:
    cdef vector[uint64_t] runs
    cdef size_t run
    cdef CUresult status = CUDA_SUCCESS
    _list_runs(arena, start, end, closed_too=False, runs=&runs)
    for run in range(0, runs.size(), 2):
        status = status or cu.cuMemSetAccess(runs[run], runs[run + 1] - runs[run], grants, count)
    return status


cdef CUresult grant_pages(Arena* arena, CUmemAccessDesc grant) noexcept nogil:
    """Change one device's access to every mapping, even in a pool that is half asleep.

    The context is current.
    """
    cdef CUresult status = _set_access(arena, 0, UNLIMITED, &grant, 1)
    for entry in arena.stitches:
        if status == CUDA_SUCCESS and entry.second.mapped:
            status = cu.cuMemSetAccess(entry.second.address, entry.second.mapped, &grant, 1)
    return status


cdef CUresult close_pages(Arena* arena, uint64_t start, uint64_t end) noexcept nogil:
    """Release the memory of some pages, keeping the addresses. No work or stitch uses them."""
    cdef CUresult status = CUDA_SUCCESS
    cdef PageCursor cursor = arena.pages.lower_bound(start)
    while (status == CUDA_SUCCESS and cursor != arena.pages.end()
           and dereference(cursor).first < end):
        status = _close_page(dereference(cursor).first, &dereference(cursor).second)
        preincrement(cursor)
    return status


cdef CUresult open_pages(Arena* arena, uint64_t start, uint64_t end) noexcept nogil:
    """Undo `close_pages`, however far it got. The context is current."""
    cdef CUresult status = CUDA_SUCCESS
    cdef PageCursor cursor = arena.pages.lower_bound(start)
    while (status == CUDA_SUCCESS and cursor != arena.pages.end()
           and dereference(cursor).first < end):
        status = _open_page(arena, dereference(cursor).first, &dereference(cursor).second)
        preincrement(cursor)
    return status or _set_access(arena, start, end, arena.access.data(), arena.access.size())
