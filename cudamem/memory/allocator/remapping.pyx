"""Moving idle pages to where they are needed.

When no free block is large enough, idle pages from several are mapped a second time, side by side,
at a new address: a stitch. Their home mappings stay, so nothing waits. Where a block goes never
depends on which stitches exist, so they are a pure cache, and a program that repeats itself finds
every one of them there the next time.

Everything here needs the arena's lock.
"""

from cython.operator cimport dereference, predecrement, preincrement
from libcpp.algorithm cimport sort
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS, CUdeviceptr
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport cu
from cudamem.memory.allocator.allocation cimport PAGES
from cudamem.memory.allocator.blocks cimport (
    BlockPointer,
    Stitch,
    StitchPointer,
    carve,
    list_blocks,
    new_node,
    note_stitch,
    reserve_nodes,
)
from cudamem.runtime.sync.registry cimport enter_context
from cudamem.runtime.sync.timeline cimport poll_all

cdef enum:
    MAX_STITCHED_PAGES = 32768

cdef struct Piece:
    Block* block
    Run run

cdef cppclass Supply:  # what a free list can contribute to a stitch
    vector[Piece] wholes
    uint64_t whole_bytes
    Piece head  # the end of a page that a live block shares, which can begin a stitch
    Piece tail  # the start of one, which can end it


cdef Run whole_pages(Arena* arena, Block* block) noexcept nogil:
    """The pages that lie wholly inside `block`. It starts at 0 if no page starts there."""
    cdef uint64_t end = block.address + block.size
    cdef PageCursor first = arena.pages.lower_bound(block.address)
    cdef PageCursor last = arena.pages.lower_bound(end)
    if first == last:
        return Run(0, 0)
    predecrement(last)
    if dereference(last).first + dereference(last).second.size > end:
        end = dereference(last).first
    return Run(dereference(first).first, end - dereference(first).first)


cdef inline PageCursor _page_at(Arena* arena, uint64_t address) noexcept nogil:
    cdef PageCursor cursor = arena.pages.upper_bound(address)
    return predecrement(cursor)


cdef uint64_t _home_address(Arena* arena, uint64_t address) noexcept nogil:
    cdef uint64_t offset
    cdef size_t run
    if (arena.page_segment == NULL
            or address - arena.page_segment.head.address < arena.page_segment.size):
        return address
    for entry in arena.stitches:
        offset = address - entry.second.address
        if offset < entry.second.size:
            for run in range(0, entry.second.runs.size(), 2):
                if offset < entry.second.runs[run + 1] - entry.second.runs[run]:
                    return entry.second.runs[run] + offset
                offset -= entry.second.runs[run + 1] - entry.second.runs[run]
    return address


cdef Page* page_under(Arena* arena, uint64_t address, uint64_t* start) noexcept nogil:
    """The page at `address`, at home or in a stitch, and where it starts there. NULL for none."""
    cdef uint64_t home = _home_address(arena, address)
    if arena.pages.empty() or home < dereference(arena.pages.begin()).first:
        return NULL
    cdef PageCursor cursor = _page_at(arena, home)
    cdef uint64_t offset = home - dereference(cursor).first
    if offset >= dereference(cursor).second.size:
        return NULL
    start[0] = address - offset
    return &dereference(cursor).second


cdef void _survey(Arena* arena, FreeList* free_list, uint64_t size, Supply* supply) noexcept nogil:
    cdef vector[BlockPointer] blocks
    cdef Run run
    cdef uint64_t rest
    supply.whole_bytes = supply.head.run.length = supply.tail.run.length = 0
    list_blocks(free_list, PAGES, arena.granularity, &blocks)
    for block in blocks:
        run = whole_pages(arena, block)
        if run.start == 0:  # it lies inside one page
            continue
        rest = block.address + block.size - run.start - run.length
        if run.start - block.address > supply.head.run.length:
            supply.head = Piece(block, Run(block.address, run.start - block.address))
        if rest > supply.tail.run.length:
            supply.tail = Piece(block, Run(run.start + run.length, rest))
        if run.length:
            supply.wholes.push_back(Piece(block, run))
            supply.whole_bytes += run.length
    # Only a page of its own tells a stitch from another that is live.
    if supply.head.run.length + supply.tail.run.length >= size:
        supply.head.run.length = supply.tail.run.length = 0


cdef uint64_t stitchable_bytes(Arena* arena, FreeList* free_list, uint64_t size) noexcept nogil:
    """How much of a block of `size` the free list's idle pages could make up."""
    cdef Supply supply
    _survey(arena, free_list, size, &supply)
    return supply.whole_bytes + supply.head.run.length + supply.tail.run.length


cdef bint _shorter(const Piece& a, const Piece& b) noexcept nogil:
    return a.run.length < b.run.length or (a.run.length == b.run.length
                                           and a.run.start < b.run.start)


cdef bint _lower(const Piece& a, const Piece& b) noexcept nogil:
    return a.run.start < b.run.start


cdef bint _choose(Supply* supply, uint64_t size, vector[Piece]* pieces) noexcept nogil:
    """Pick pieces that add up to `size`, in the order of the stitch. False if there are too few."""
    cdef size_t index
    cdef uint64_t left = size
    if supply.whole_bytes + supply.head.run.length + supply.tail.run.length < size:
        return False
    if supply.whole_bytes + supply.tail.run.length < size:
        pieces.push_back(supply.head)
        left -= supply.head.run.length
    # The longest runs first, for few pieces; then the shortest that completes the block.
    sort(supply.wholes.begin(), supply.wholes.end(), _shorter)
    while left:
        if supply.wholes.empty():
            pieces.push_back(supply.tail)
        else:
            index = supply.wholes.size() - 1
            while index and supply.wholes[index - 1].run.length >= left:
                index -= 1
            pieces.push_back(supply.wholes[index])
            supply.wholes.pop_back()
        pieces.back().run.length = min(left, pieces.back().run.length)
        left -= pieces.back().run.length
    return True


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
    return cu.cuMemSetAccess(item.address, item.size, arena.access.data(), arena.access.size())


cdef CUresult _unmap_stitch(Stitch* item) noexcept nogil:
    cdef CUresult status = cu.cuMemUnmap(item.address, item.mapped) if item.mapped else CUDA_SUCCESS
    if status == CUDA_SUCCESS:
        item.mapped = 0
    return status


cdef CUresult _drop_stitch(Arena* arena, Stitch* item) noexcept nogil:
    cdef CUresult status = _unmap_stitch(item)
    if status == CUDA_SUCCESS:
        item.usable = False
        status = cu.cuMemAddressFree(item.address, item.size)
    if status == CUDA_SUCCESS:
        arena.stitches.erase(item.runs)
        arena.stitched_pages -= item.page_count
        arena.address_space -= item.size
        del item
    return status


cdef inline bint _has_room(Arena* arena, uint64_t size) noexcept nogil:
    return (arena.stitched_pages <= MAX_STITCHED_PAGES
            and arena.address_space + size <= arena.address_budget)


cdef void _evict_stitches(Arena* arena, uint64_t size, bint all_idle) noexcept nogil:
    """Drop idle stitches, oldest first, until a new one of `size` has room."""
    cdef vector[pair[uint64_t, StitchPointer]] idle
    for entry in arena.stitches:
        if entry.second.block == NULL:
            idle.push_back(pair[uint64_t, StitchPointer](entry.second.last_used, entry.second))
    sort(idle.begin(), idle.end())
    for oldest in idle:
        if not all_idle and _has_room(arena, size):
            break
        if poll_all(&oldest.second.points):
            _drop_stitch(arena, oldest.second)


cdef CUresult _new_stitch(Arena* arena, vector[uint64_t]* runs, Stitch** made) noexcept nogil:
    cdef CUdeviceptr address = 0
    cdef uint64_t size = 0
    cdef size_t run
    cdef Stitch* item
    for run in range(0, runs.size(), 2):
        size += runs[0][run + 1] - runs[0][run]
    if not _has_room(arena, size):
        _evict_stitches(arena, size, all_idle=False)
    cdef CUresult status = cu.cuMemAddressReserve(&address, size, 0, 0, 0)
    if status == CUDA_ERROR_OUT_OF_MEMORY:
        _evict_stitches(arena, size, all_idle=True)
        status = cu.cuMemAddressReserve(&address, size, 0, 0, 0)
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


cdef CUresult _stitch_for(Arena* arena, vector[Piece]* pieces, Stitch** found) noexcept nogil:
    cdef vector[uint64_t] runs
    cdef PageCursor last
    for piece in pieces[0]:
        last = _page_at(arena, piece.run.start + piece.run.length - 1)
        runs.push_back(dereference(_page_at(arena, piece.run.start)).first)
        runs.push_back(dereference(last).first + dereference(last).second.size)
    found[0] = NULL
    if arena.stitches.count(runs):
        found[0] = arena.stitches[runs]
        if found[0].usable:
            return CUDA_SUCCESS
    cdef ContextGuard entered = enter_context(arena.context)
    cdef CUresult status = entered.status
    if status == CUDA_SUCCESS and found[0] != NULL:
        status = _drop_stitch(arena, found[0])
    return status or _new_stitch(arena, &runs, found)


cdef CUresult stitch(
    Arena* arena, FreeList* free_list, uint64_t size, Block** found
) noexcept nogil:
    """Make a block of `size` from the list's idle pages. `found` stays NULL if too few."""
    cdef Supply supply
    cdef vector[Piece] pieces
    cdef Stitch* item = NULL
    cdef Block* part
    if free_list.nbytes[<int>PAGES] < size:
        return CUDA_SUCCESS
    _survey(arena, free_list, size, &supply)
    if not _choose(&supply, size, &pieces):
        return CUDA_SUCCESS
    if not reserve_nodes(arena, 2 * pieces.size() + 1):
        return CUDA_ERROR_OUT_OF_MEMORY
    cdef CUresult status = _stitch_for(arena, &pieces, &item)
    if status != CUDA_SUCCESS:
        return status
    item.last_used = arena.total_allocations

    cdef Block* whole = new_node(arena)
    whole.address = item.address + pieces[0].run.start - item.runs[0]
    whole.size = size
    whole.backing = PAGES
    whole.epoch = 0
    whole.stitch = item
    whole.pieces = NULL
    # Carving leaves a block its end, so one that gives several pieces gives the lowest first.
    sort(pieces.begin(), pieces.end(), _lower)
    for piece in pieces:
        part = carve(arena, piece.block, piece.run.start, piece.run.length)
        part.next = whole.pieces
        whole.pieces = part
        whole.epoch = max(whole.epoch, part.epoch)
    found[0] = item.block = whole
    note_stitch(arena, whole, made=True)
    return CUDA_SUCCESS


cdef CUresult drop_stitches_over(Arena* arena, uint64_t start, uint64_t end) noexcept nogil:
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
        status = status or _drop_stitch(arena, item)
    return status


cdef CUresult unmap_stitches(Arena* arena) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    for entry in arena.stitches:
        status = status or _unmap_stitch(entry.second)
    return status


cdef CUresult remap_stitches(Arena* arena) noexcept nogil:
    """Map the stitches in use again after `unmap_stitches`, and drop the rest."""
    cdef vector[StitchPointer] stitches
    cdef CUresult status = CUDA_SUCCESS
    cdef bint needed
    for entry in arena.stitches:
        stitches.push_back(entry.second)
    for item in stitches:
        if status == CUDA_SUCCESS:
            needed = item.block != NULL or not poll_all(&item.points)  # as by a graph
            status = _map_stitch(arena, item) if needed else _drop_stitch(arena, item)
    return status
