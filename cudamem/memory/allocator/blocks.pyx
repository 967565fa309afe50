"""The block operations that are off the fast path."""

from libc.stdlib cimport calloc

from cudamem.memory.allocator.allocation cimport BACKING_COUNT

cdef enum:
    NODES_PER_CHUNK = 512


cdef bint reserve_nodes(Arena* arena, size_t count) noexcept nogil:
    """Make sure of `count` spare nodes. False if the host is out of memory."""
    cdef Block* node = arena.spare
    cdef size_t index, total
    while node != NULL and count:
        node = node.next
        count -= 1
    if count:
        total = count + NODES_PER_CHUNK
        node = <Block*>calloc(total, sizeof(Block))
        if node == NULL:
            return False
        arena.node_chunks.push_back(node)
        for index in range(total):
            drop_node(arena, node + index)
    return True


cdef Segment* add_segment(
    Arena* arena, FreeList* free_list, Backing backing, uint64_t address, uint64_t size
) noexcept nogil:
    """Add an address range to `free_list` as one free block. Needs a spare node."""
    cdef Segment* segment = new Segment()
    cdef Block* block = new_node(arena)
    segment.head.address = block.address = address
    segment.head.backing = block.backing = backing
    segment.size = block.size = size
    segment.head.before = segment.head.after = block
    block.before = block.after = &segment.head
    block.epoch = 0
    relist(free_list, block)
    arena.segments.insert(segment)
    arena.address_space += size
    return segment


cdef void remove_segment(Arena* arena, Block* whole) noexcept nogil:
    """Forget the segment that the free block `whole` fills."""
    cdef Segment* segment = <Segment*>whole.before
    unlist(whole)
    drop_node(arena, whole)
    arena.segments.erase(segment)
    arena.address_space -= segment.size
    del segment


cdef void insert_free_pieces(
    Arena* arena, FreeList* free_list, Block* block, uint64_t epoch
) noexcept nogil:
    """Like `insert_free`, for a block that may be stitched."""
    cdef Block* piece = block.pieces
    cdef Block* following
    if piece == NULL:
        insert_free(arena, free_list, block, epoch)
        return
    note_stitch(arena, block, made=False)
    (<Stitch*>block.stitch).block = NULL
    drop_node(arena, block)
    while piece != NULL:
        following = piece.next
        insert_free(arena, free_list, piece, epoch)
        piece = following


cdef void move_blocks(
    Arena* arena, FreeList* source, FreeList* target, Backing backing, uint64_t epoch
) noexcept nogil:
    cdef Block* block
    while not source.index[<int>backing].empty():
        block = source.index[<int>backing].best_fit(0)
        unlist(block)
        insert_free(arena, target, block, epoch)


cdef void list_blocks(
    FreeList* free_list, Backing backing, uint64_t min_size, vector[BlockPointer]* found
) noexcept nogil:
    """Append the free list's blocks of at least `min_size`, smallest first."""
    cdef Block* block = free_list.index[<int>backing].best_fit(min_size)
    while block != NULL:
        found.push_back(block)
        block = free_list.index[<int>backing].after(block)


cdef void list_all_blocks(FreeList* free_list, vector[BlockPointer]* found) noexcept nogil:
    cdef int backing
    for backing in range(<int>BACKING_COUNT):
        list_blocks(free_list, <Backing>backing, 0, found)


cdef inline RangeVisitor _watcher(Arena* arena) noexcept nogil:
    return range_watcher.load() if arena.shared.load() else <RangeVisitor>NULL


cdef void add_reserved(Arena* arena, uint64_t address, uint64_t size) noexcept nogil:
    cdef RangeVisitor visit = _watcher(arena)
    arena.reserved += size
    arena.reserved_high = max(arena.reserved_high, arena.reserved)
    if visit != NULL:
        visit(NULL, arena.context.ordinal, address, size, True)


cdef void remove_reserved(Arena* arena, uint64_t address, uint64_t size) noexcept nogil:
    cdef RangeVisitor visit = _watcher(arena)
    arena.reserved -= size
    if visit != NULL:
        visit(NULL, arena.context.ordinal, address, size, False)


cdef void visit_stitch(
    Arena* arena, Block* whole, bint made, RangeVisitor visit, void* argument
) noexcept nogil:
    """Report a stitched block as memory that moves from its pieces to its own address, or back."""
    cdef Block* piece = whole.pieces
    if not made:
        visit(argument, arena.context.ordinal, whole.address, whole.size, False)
    while piece != NULL:
        visit(argument, arena.context.ordinal, piece.address, piece.size, not made)
        piece = piece.next
    if made:
        visit(argument, arena.context.ordinal, whole.address, whole.size, True)


cdef void note_stitch(Arena* arena, Block* whole, bint made) noexcept nogil:
    cdef RangeVisitor visit = _watcher(arena)
    if visit != NULL:
        visit_stitch(arena, whole, made, visit, NULL)
