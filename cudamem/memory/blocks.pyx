"""The block operations that are off the warm path."""

from libc.stdlib cimport calloc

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


cdef Span* add_span(
    Arena* arena, Lane* lane, Backing backing, uint64_t address, uint64_t size
) noexcept nogil:
    """Add an address range to `lane` as one free block. Needs a spare node."""
    cdef Span* span = new Span()
    cdef Block* block = new_node(arena)
    span.head.address = block.address = address
    span.head.backing = block.backing = backing
    span.size = block.size = size
    span.head.before = span.head.after = block
    block.before = block.after = &span.head
    block.epoch = 0
    relist(lane, block)
    arena.spans.insert(span)
    arena.address_space += size
    return span


cdef void remove_span(Arena* arena, Block* whole) noexcept nogil:
    """Forget the span that the free block `whole` fills."""
    cdef Span* span = <Span*>whole.before
    unlist(whole)
    drop_node(arena, whole)
    arena.spans.erase(span)
    arena.address_space -= span.size
    del span


cdef void give_whole(Arena* arena, Lane* lane, Block* block, uint64_t epoch) noexcept nogil:
    """Like `give`, for a block that may be stitched."""
    cdef Block* piece = block.pieces
    cdef Block* following
    if piece == NULL:
        give(arena, lane, block, epoch)
        return
    (<Stitch*>block.stitch).live = False
    drop_node(arena, block)
    while piece != NULL:
        following = piece.next
        give(arena, lane, piece, epoch)
        piece = following


cdef void move_blocks(
    Arena* arena, Lane* source, Lane* target, Backing backing, uint64_t epoch
) noexcept nogil:
    cdef Block* block
    while not source.index[<int>backing].empty():
        block = source.index[<int>backing].best_fit(0)
        unlist(block)
        give(arena, target, block, epoch)


cdef void list_blocks(
    Lane* lane, Backing backing, uint64_t min_size, vector[BlockPointer]* found
) noexcept nogil:
    """Append the lane's blocks of at least `min_size`, smallest first."""
    cdef Block* block = lane.index[<int>backing].best_fit(min_size)
    while block != NULL:
        found.push_back(block)
        block = lane.index[<int>backing].after(block)


cdef void list_all_blocks(Lane* lane, vector[BlockPointer]* found) noexcept nogil:
    list_blocks(lane, PAGES, 0, found)
    list_blocks(lane, SLABS, 0, found)
    list_blocks(lane, WHOLE_SLABS, 0, found)


cdef void add_reserved(Arena* arena, uint64_t size) noexcept nogil:
    arena.reserved += size
    arena.reserved_high = max(arena.reserved_high, arena.reserved)
