"""The pages backing: physical pages mapped into one reserved address range.

A page keeps its home address for life, so blocks split and merge as in any heap. When no free
block is large enough, idle pages from several are mapped a second time, side by side, at a new
address: a stitch. Where a block goes never depends on which stitches exist, so they are a pure
cache, and a program that repeats itself finds every one of them there the next time.

Everything here needs the arena's lock.
"""

from cython.operator cimport dereference, predecrement, preincrement
from libc.string cimport memset
from libcpp.algorithm cimport sort
from libcpp.map cimport map
from libcpp.pair cimport pair

from cudamem.driver.cuda cimport (
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_MEM_ALLOC_GRANULARITY_RECOMMENDED,
    CU_MEM_ALLOCATION_TYPE_PINNED,
    CU_MEM_LOCATION_TYPE_DEVICE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUmemAllocationProp,
)
from cudamem.driver.loader cimport cu
from cudamem.memory.blocks cimport (
    MIB,
    PAGES,
    BlockPointer,
    Page,
    Stitch,
    StitchPointer,
    add_reserved,
    add_span,
    carve,
    give,
    list_blocks,
    new_node,
    remove_span,
    reserve_nodes,
    round_up,
)
from cudamem.runtime.timeline cimport enter, leave, tickets_clear, tickets_poll

cdef enum:
    MAX_STITCHED_PAGES = 32768

ctypedef map[uint64_t, Page].iterator PageCursor
ctypedef pair[uint64_t, uint64_t] Numbers


cdef CUmemAllocationProp _properties(Arena* arena) noexcept nogil:
    cdef CUmemAllocationProp properties
    memset(&properties, 0, sizeof(properties))
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = arena.context.ordinal
    properties.allocFlags.gpuDirectRDMACapable = arena.rdma
    return properties


cdef CUresult _reserve_range(Arena* arena) noexcept nogil:
    cdef int rdma = 0
    cdef size_t granularity = 0
    cdef CUdeviceptr address = 0
    cdef CUresult status = cu.cuDeviceGetAttribute(
        &rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, arena.context.device)
    arena.rdma = rdma != 0
    cdef CUmemAllocationProp properties = _properties(arena)
    if status == CUDA_SUCCESS:
        status = cu.cuMemGetAllocationGranularity(
            &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)
    if status != CUDA_SUCCESS:
        return status
    arena.granularity = granularity
    # Twice the device, so that there is room at the end however trimming has scattered the gaps.
    cdef uint64_t size = round_up(2 * arena.context.total_memory, granularity)
    status = cu.cuMemAddressReserve(&address, size, 0, 0, 0)
    if status == CUDA_SUCCESS:
        arena.page_span = add_span(arena, &arena.gaps, PAGES, address, size)
    return status


cdef uint64_t _page_size(Arena* arena, uint64_t address, uint64_t backed) noexcept nogil:
    # Mapping costs the same whatever the size, while each end of a free block strands part of a
    # page. So pages grow with the pool, and the waste stays a small share of it.
    cdef uint64_t size = 2 * MIB if backed < 512 * MIB else 4 * MIB
    if backed >= 2048 * <uint64_t>MIB:
        size = 8 * MIB
    size = round_up(size, arena.granularity)
    while size > arena.granularity and (address - arena.page_span.head.address) % size:
        size //= 2
    return size


cdef Numbers _whole_pages(Arena* arena, Block* block) noexcept nogil:
    """The start and length of the pages that lie wholly inside `block`."""
    cdef uint64_t end = block.address + block.size
    cdef PageCursor first = arena.pages.lower_bound(block.address)
    cdef PageCursor last = arena.pages.lower_bound(end)
    if first == last:
        return Numbers(0, 0)
    predecrement(last)
    if dereference(last).first + dereference(last).second.size > end:
        end = dereference(last).first
    return Numbers(dereference(first).first, end - dereference(first).first)


cdef uint64_t _idle_page_bytes(Arena* arena, Lane* lane) noexcept nogil:
    cdef vector[BlockPointer] blocks
    cdef uint64_t total = 0
    list_blocks(lane, PAGES, arena.granularity, &blocks)
    for block in blocks:
        total += _whole_pages(arena, block).second
    return total


cdef CUresult _open_page(Arena* arena, uint64_t address, Page* page) noexcept nogil:
    cdef CUmemAllocationProp properties = _properties(arena)
    cdef CUresult status = CUDA_SUCCESS
    if not page.created:
        status = cu.cuMemCreate(&page.handle, page.size, &properties, 0)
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


cdef inline CUresult _allow(Arena* arena, uint64_t address, uint64_t size) noexcept nogil:
    return cu.cuMemSetAccess(address, size, arena.access.data(), arena.access.size())


cdef CUresult _fill_gap(Arena* arena, Lane* lane, Block* gap, uint64_t need) noexcept nogil:
    """Back the start of `gap` with pages, `need` bytes if it is that long, or with none."""
    cdef uint64_t start = gap.address, filled = 0, size
    cdef uint64_t room = min(gap.size, arena.max_size - arena.reserved)
    cdef CUresult status = CUDA_SUCCESS
    cdef PageCursor cursor
    while status == CUDA_SUCCESS and filled < min(need, gap.size):
        size = _page_size(arena, start + filled, arena.page_bytes + filled)
        while size > room - filled:
            size //= 2
        arena.pages[start + filled] = Page(size, 0, False, False)
        status = _open_page(arena, start + filled, &arena.pages[start + filled])
        filled += size
    if status == CUDA_SUCCESS:
        status = _allow(arena, start, filled)
    if status != CUDA_SUCCESS:
        cursor = arena.pages.find(start)
        while cursor != arena.pages.end() and dereference(cursor).first < start + filled:
            _close_page(dereference(cursor).first, &dereference(cursor).second)
            cursor = arena.pages.erase(cursor)
        return status
    give(arena, lane, carve(arena, gap, start, filled), 0)
    arena.page_bytes += filled
    add_reserved(arena, filled)
    return CUDA_SUCCESS


cdef CUresult _grow(Arena* arena, Lane* lane, uint64_t size) noexcept nogil:
    cdef size_t free = 0, total = 0
    cdef CUresult status = CUDA_SUCCESS if arena.page_span != NULL else _reserve_range(arena)
    if status != CUDA_SUCCESS:
        return status
    cdef uint64_t need = size - _idle_page_bytes(arena, lane)
    cdef Block* gap = arena.gaps.index[0].best_fit(need)
    if gap == NULL:
        gap = arena.gaps.index[0].best_fit(0)
    elif gap.before.lane == lane:
        need = min(need, size - gap.before.size)
    need = round_up(need, arena.granularity)
    if gap == NULL or arena.reserved + need > arena.max_size:
        return CUDA_ERROR_OUT_OF_MEMORY
    # Finding out page by page would take long, and starve everyone else meanwhile.
    if need >= 1024 * MIB and cu.cuMemGetInfo(&free, &total) == CUDA_SUCCESS and need > free:
        return CUDA_ERROR_OUT_OF_MEMORY
    return _fill_gap(arena, lane, gap, need)


cdef CUresult grow_pages(Arena* arena, Lane* lane, uint64_t size) noexcept nogil:
    """Add to `lane` pages toward a block of `size`, which it can neither fit nor stitch."""
    cdef bint pushed
    if not reserve_nodes(arena, 2):
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef CUresult status = enter(arena.context, &pushed)
    if status == CUDA_SUCCESS:
        status = _grow(arena, lane, size)
    leave(pushed)
    return status


cdef CUresult _map_stitch(Arena* arena, Stitch* item) noexcept nogil:
    cdef PageCursor cursor
    cdef CUresult status
    cdef uint64_t offset = 0
    cdef size_t run
    item.page_count = 0
    for run in range(0, item.runs.size(), 2):
        cursor = arena.pages.find(item.runs[run])
        while cursor != arena.pages.end() and dereference(cursor).first < item.runs[run + 1]:
            page = dereference(cursor).second
            if offset == item.mapped:
                status = cu.cuMemMap(item.address + offset, page.size, 0, page.handle, 0)
                if status != CUDA_SUCCESS:
                    return status
                item.mapped += page.size
            offset += page.size
            item.page_count += 1
            preincrement(cursor)
    return _allow(arena, item.address, item.size)


cdef CUresult _unmap_stitch(Stitch* item) noexcept nogil:
    cdef CUresult status = cu.cuMemUnmap(item.address, item.mapped) if item.mapped else CUDA_SUCCESS
    if status == CUDA_SUCCESS:
        item.mapped = 0
    return status


cdef CUresult _drop_stitch(Arena* arena, Stitch* item) noexcept nogil:
    cdef CUresult status = _unmap_stitch(item)
    if status == CUDA_SUCCESS:
        status = cu.cuMemAddressFree(item.address, item.size)
        arena.stitches.erase(item.runs)
        arena.stitched_pages -= item.page_count
        arena.address_space -= item.size
        tickets_clear(&item.tickets)
        del item
    return status


cdef void _evict_stitches(Arena* arena) noexcept nogil:
    cdef vector[pair[uint64_t, StitchPointer]] idle
    for entry in arena.stitches:
        if not entry.second.live:
            idle.push_back(pair[uint64_t, StitchPointer](entry.second.last_used, entry.second))
    sort(idle.begin(), idle.end())
    for oldest in idle:
        if arena.stitched_pages <= MAX_STITCHED_PAGES:
            break
        if tickets_poll(&oldest.second.tickets):
            _drop_stitch(arena, oldest.second)


cdef CUresult _new_stitch(Arena* arena, vector[uint64_t]* runs, Stitch** made) noexcept nogil:
    cdef CUdeviceptr address = 0
    cdef uint64_t size = 0
    cdef size_t run
    cdef Stitch* item
    if arena.stitched_pages > MAX_STITCHED_PAGES:
        _evict_stitches(arena)
    for run in range(0, runs.size(), 2):
        size += runs[0][run + 1] - runs[0][run]
    cdef CUresult status = cu.cuMemAddressReserve(&address, size, 0, 0, 0)
    if status != CUDA_SUCCESS:
        return status
    item = made[0] = new Stitch()
    item.runs = runs[0]
    item.address = address
    item.size = size
    arena.stitches[item.runs] = item
    arena.address_space += size
    status = _map_stitch(arena, item)
    arena.stitched_pages += item.page_count
    item.usable = status == CUDA_SUCCESS
    if not item.usable:
        _drop_stitch(arena, item)
    return status


cdef CUresult stitch(Arena* arena, Lane* lane, uint64_t size, Block** found) noexcept nogil:
    """Make a block of `size` from the lane's idle pages. `found` stays NULL if they are too few."""
    cdef vector[BlockPointer] blocks, chosen
    cdef vector[Numbers] order  # the length of each block's whole pages, and its place in `blocks`
    cdef vector[uint64_t] runs
    cdef uint64_t left = size, total = 0, start, length
    cdef size_t index
    cdef Stitch* item = NULL
    cdef Block* piece
    cdef bint pushed
    cdef CUresult status
    if lane.nbytes[<int>PAGES] < size:
        return CUDA_SUCCESS
    list_blocks(lane, PAGES, arena.granularity, &blocks)
    for index in range(blocks.size()):
        order.push_back(Numbers(_whole_pages(arena, blocks[index]).second, index))
        total += order.back().first
    if total < size:
        return CUDA_SUCCESS

    # The longest runs first, for few pieces; then the shortest that completes the block.
    sort(order.begin(), order.end())
    while left:
        index = order.size() - 1
        while index and order[index - 1].first >= left:
            index -= 1
        chosen.push_back(blocks[order[index].second])
        start = _whole_pages(arena, chosen.back()).first
        length = min(left, order[index].first)
        last = predecrement(arena.pages.lower_bound(start + length))
        runs.push_back(start)
        runs.push_back(dereference(last).first + dereference(last).second.size)
        left -= length
        order.pop_back()

    if not reserve_nodes(arena, 2 * chosen.size() + 1):
        return CUDA_ERROR_OUT_OF_MEMORY
    if arena.stitches.count(runs):
        item = arena.stitches[runs]
    if item == NULL or not item.usable:
        status = enter(arena.context, &pushed)
        if status == CUDA_SUCCESS and item != NULL:
            status = _drop_stitch(arena, item)
        if status == CUDA_SUCCESS:
            status = _new_stitch(arena, &runs, &item)
        leave(pushed)
        if status != CUDA_SUCCESS:
            return status
    item.live = True
    item.last_used = arena.total_allocations

    cdef Block* whole = new_node(arena)
    whole.address = item.address
    whole.size = left = size
    whole.backing = PAGES
    whole.epoch = 0
    whole.stitch = item
    whole.pieces = NULL
    for index in range(chosen.size()):
        length = min(left, runs[2 * index + 1] - runs[2 * index])
        piece = carve(arena, chosen[index], runs[2 * index], length)
        piece.next = whole.pieces
        whole.pieces = piece
        whole.epoch = max(whole.epoch, piece.epoch)
        left -= length
    found[0] = whole
    return CUDA_SUCCESS


cdef CUresult _drop_stitches_over(Arena* arena, uint64_t start, uint64_t end) noexcept nogil:
    # The pages are idle and their work is over, so the same holds for any stitch over them.
    cdef vector[StitchPointer] doomed
    cdef size_t run
    cdef CUresult status = CUDA_SUCCESS
    for entry in arena.stitches:
        for run in range(0, entry.second.runs.size(), 2):
            if entry.second.runs[run] < end and start < entry.second.runs[run + 1]:
                doomed.push_back(entry.second)
                break
    for item in doomed:
        if status == CUDA_SUCCESS:
            status = _drop_stitch(arena, item)
    return status


cdef CUresult _trim_block(
    Arena* arena, Block* block, uint64_t target, bint overshoot
) noexcept nogil:
    cdef Numbers whole = _whole_pages(arena, block)
    cdef uint64_t end = whole.first + whole.second, start = end, size
    cdef PageCursor cursor = arena.pages.lower_bound(end)
    while start > whole.first and arena.reserved - (end - start) > target:
        size = dereference(predecrement(cursor)).second.size
        if not overshoot and arena.reserved - (end - start) - size < target:
            break
        start -= size
    if start == end:
        return CUDA_SUCCESS
    if not reserve_nodes(arena, 2):
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef CUresult status = _drop_stitches_over(arena, start, end)
    cdef uint64_t released = start
    cdef Page* page
    cursor = arena.pages.find(start)
    while status == CUDA_SUCCESS and released < end:
        page = &dereference(cursor).second
        status = _close_page(released, page)
        if not page.mapped:  # unusable now, even if the driver would not take it back
            _close_page(released, page)
            released += page.size
            cursor = arena.pages.erase(cursor)
    if released > start:
        give(arena, &arena.gaps, carve(arena, block, start, released - start), 0)
        arena.page_bytes -= released - start
        arena.reserved -= released - start
    return status


cdef CUresult trim_pages(Arena* arena, uint64_t target, bint overshoot) noexcept nogil:
    """Release clean pages down to `target` reserved bytes; past it by one if `overshoot`."""
    cdef vector[BlockPointer] blocks
    cdef bint pushed
    if arena.page_span == NULL:
        return CUDA_SUCCESS
    list_blocks(&arena.clean, PAGES, arena.granularity, &blocks)
    cdef CUresult status = enter(arena.context, &pushed)
    for block in blocks:
        if status == CUDA_SUCCESS:
            status = _trim_block(arena, block, target, overshoot)
    if status == CUDA_SUCCESS and arena.pages.empty():
        status = cu.cuMemAddressFree(arena.page_span.head.address, arena.page_span.size)
        if status == CUDA_SUCCESS:
            remove_span(arena, arena.page_span.head.after)
            arena.page_span = NULL
    leave(pushed)
    return status


cdef void mapped_runs(Arena* arena, vector[uint64_t]* runs) noexcept nogil:
    """Append the start and end of each unbroken run of pages."""
    for entry in arena.pages:
        if runs.empty() or runs.back() != entry.first:
            runs.push_back(entry.first)
            runs.push_back(0)
        runs[0][runs.size() - 1] = entry.first + entry.second.size


cdef CUresult _set_access(Arena* arena, CUmemAccessDesc* grants, size_t count) noexcept nogil:
    cdef vector[uint64_t] runs
    cdef size_t run
    cdef CUresult status = CUDA_SUCCESS
    mapped_runs(arena, &runs)
    for run in range(0, runs.size(), 2):
        if status == CUDA_SUCCESS:
            status = cu.cuMemSetAccess(runs[run], runs[run + 1] - runs[run], grants, count)
    return status


cdef CUresult grant_pages(Arena* arena, CUmemAccessDesc grant) noexcept nogil:
    """Change one device's access to every mapping. The context is current."""
    cdef CUresult status = _set_access(arena, &grant, 1)
    for entry in arena.stitches:
        if status == CUDA_SUCCESS and entry.second.mapped:
            status = cu.cuMemSetAccess(entry.second.address, entry.second.mapped, &grant, 1)
    return status


cdef CUresult sleep_pages(Arena* arena) noexcept nogil:
    """Release the memory of every page, keeping the addresses. The context is current and idle."""
    cdef CUresult status = CUDA_SUCCESS
    cdef PageCursor cursor = arena.pages.begin()
    for entry in arena.stitches:
        if status == CUDA_SUCCESS:
            status = _unmap_stitch(entry.second)
    while status == CUDA_SUCCESS and cursor != arena.pages.end():
        status = _close_page(dereference(cursor).first, &dereference(cursor).second)
        preincrement(cursor)
    return status


cdef CUresult wake_pages(Arena* arena) noexcept nogil:
    """Undo `sleep_pages`, however far it got. The context is current."""
    cdef CUresult status = CUDA_SUCCESS
    cdef vector[StitchPointer] stitches
    cdef PageCursor cursor = arena.pages.begin()
    while status == CUDA_SUCCESS and cursor != arena.pages.end():
        status = _open_page(arena, dereference(cursor).first, &dereference(cursor).second)
        preincrement(cursor)
    if status == CUDA_SUCCESS:
        status = _set_access(arena, arena.access.data(), arena.access.size())
    for entry in arena.stitches:
        stitches.push_back(entry.second)
    for item in stitches:
        if status == CUDA_SUCCESS:
            status = _map_stitch(arena, item) if item.live else _drop_stitch(arena, item)
    return status
