# A pool's bookkeeping, all on the host, and the splitting and merging of blocks. These are inline
# because they are the fast path. Everything here needs the arena's lock.

from libc.stdint cimport uint64_t
from libcpp cimport bool
from libcpp.atomic cimport atomic
from libcpp.map cimport map
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUmemAccessDesc, CUmemGenericAllocationHandle
from cudamem.driver.guards cimport LightLock
from cudamem.memory.allocator.allocation cimport BACKING_COUNT, Backing
from cudamem.runtime.sync.registry cimport Context, SyncSet, Timeline, retain_timeline
from cudamem.runtime.units cimport ALIGNMENT, round_up


cdef extern from "cudamem/extent_index.hpp" namespace "cudamem" nogil:
    cdef cppclass ExtentIndex[Node]:
        bint empty()
        void insert(Node*)
        void erase(Node*)
        void resize(Node*, uint64_t address, uint64_t size)
        Node* best_fit(uint64_t)
        Node* after(Node*)


cdef extern from "<stdint.h>":
    const uint64_t UNLIMITED "UINT64_MAX"


cdef enum:
    MAX_OWNERS = 256

cdef struct Block:
    uint64_t address
    uint64_t size
    Block* before  # neighbours by address: a ring through the segment's head
    Block* after
    void* free_list  # the FreeList that it is free in, else NULL
    uint64_t epoch  # of that free list's timeline, when the block was last used
    Block* left
    Block* right
    Block* parent
    Backing backing
    int owner_id
    uint64_t requested
    uint64_t serial
    Block* next  # among spare nodes, returned blocks, or the pieces of a stitched block
    Block* pieces  # of a stitched block, which itself is in no segment
    void* stitch
    SyncSet* points  # while it is pending


cdef cppclass Segment:  # the pages' address range, or one slab
    Block head  # of size 0, and never free
    uint64_t size
    Context* context


cdef cppclass FreeList:  # the blocks that one stream may reuse at once
    Timeline* timeline
    uint64_t nbytes[<int>BACKING_COUNT]  # for each Backing
    ExtentIndex[Block] index[<int>BACKING_COUNT]


cdef struct Page:
    uint64_t size
    CUmemGenericAllocationHandle handle
    bint created
    bint mapped
    bint shareable  # it can be exported as a file descriptor


cdef cppclass Stitch:  # a second, contiguous mapping of pages that lie apart
    vector[uint64_t] runs  # the start and end of each run of pages
    uint64_t address
    uint64_t size
    uint64_t mapped  # bytes from `address`
    size_t page_count
    bint usable  # false after a failure that also kept it from being dropped
    Block* block  # that lies in it; NULL while it is idle
    uint64_t last_used
    SyncSet points

ctypedef FreeList* FreeListPointer
ctypedef Segment* SegmentPointer
ctypedef Block* BlockPointer
ctypedef Stitch* StitchPointer
ctypedef Timeline* TimelinePointer
ctypedef void (*RangeVisitor)(
    void* argument, int device, uint64_t address, uint64_t size, bool mapped) noexcept nogil

cdef atomic[RangeVisitor] range_watcher  # is told where shared arenas' memory comes and goes


cdef cppclass Arena:
    LightLock lock
    atomic[BlockPointer] contended_frees  # freed while another thread held the lock
    Block* spare
    FreeList* recent_list
    uint64_t used
    uint64_t handed_out  # the sizes of the blocks that `used` lies in
    uint64_t used_high
    uint64_t demand_high  # like used_high, but reset by trimming and not by the user
    uint64_t reserved
    uint64_t reserved_high
    uint64_t max_size
    uint64_t release_threshold
    uint64_t allocations
    uint64_t total_allocations
    uint64_t padding  # added to each block, for guard bytes
    bint observed  # recording or auditing, so each change takes a detour
    bint asleep
    bint lost_to_reset  # asleep for good, since its device was reset

    Context* context  # NULL for pinned host memory
    unordered_map[TimelinePointer, FreeListPointer] free_lists
    FreeList clean  # blocks that no work is waiting on
    vector[BlockPointer] pending  # freed, but last used on several streams
    unordered_set[SegmentPointer] segments
    vector[BlockPointer] node_chunks
    uint64_t address_space
    uint64_t held_outside  # bytes that count against the limit, though in no block
    bint at_limit  # it was the limit, and not the driver, that last refused to grow
    uint64_t used_by_owner[MAX_OWNERS]

    Segment* page_segment
    FreeList gaps  # the parts of page_segment without pages
    map[uint64_t, Page] pages
    map[uint64_t, Page] discarded  # in gaps, until the driver has taken them back
    uint64_t page_bytes
    uint64_t trimmed_bytes  # of pages, ever
    uint64_t granularity
    bint rdma
    bint shareable  # new pages are
    atomic[long] page_holds  # by other processes, or by `sleep` while it copies
    vector[CUmemAccessDesc] access
    map[vector[uint64_t], StitchPointer] stitches
    size_t stitched_pages
    uint64_t address_budget  # idle stitches are dropped to keep `address_space` within it

    atomic[int] references
    atomic[bint] abandoned
    atomic[bint] shared  # other libraries may allocate from it
    bint auditing
    const char* first_fault
    int trace_fd
    int trace_version
    int trace_errno
    uint64_t trace_after  # the last serial from before the recording
    double trace_start
    string trace_rows


cdef inline uint64_t block_size(Arena* arena, uint64_t nbytes) noexcept nogil:
    return round_up(nbytes + arena.padding, ALIGNMENT)


cdef inline uint64_t free_bytes(FreeList* free_list) noexcept nogil:
    return free_list.nbytes[0] + free_list.nbytes[1] + free_list.nbytes[2] + free_list.nbytes[3]


cdef inline uint64_t resident_bytes(Arena* arena) noexcept nogil:
    return arena.reserved - (arena.page_bytes if arena.asleep else 0)


cdef inline uint64_t room_to_grow(Arena* arena) noexcept nogil:
    return arena.max_size - min(arena.reserved + arena.held_outside, arena.max_size)


cdef inline Block* new_node(Arena* arena) noexcept nogil:
    cdef Block* node = arena.spare
    arena.spare = node.next
    return node


cdef inline void drop_node(Arena* arena, Block* node) noexcept nogil:
    node.next = arena.spare
    arena.spare = node


cdef inline FreeList* free_list_of(Arena* arena, Timeline* timeline) noexcept nogil:
    cdef FreeList* free_list = arena.recent_list
    if free_list.timeline == timeline:
        return free_list
    if timeline == NULL:
        return &arena.clean
    free_list = arena.free_lists[timeline]
    if free_list == NULL:
        free_list = new FreeList()
        free_list.timeline = retain_timeline(timeline)
        arena.free_lists[timeline] = free_list
    arena.recent_list = free_list
    return free_list


cdef inline void unlist(Block* block) noexcept nogil:
    """Take a free block out of its free list."""
    cdef FreeList* free_list = <FreeList*>block.free_list
    free_list.index[<int>block.backing].erase(block)
    free_list.nbytes[<int>block.backing] -= block.size
    block.free_list = NULL


cdef inline void relist(FreeList* free_list, Block* block) noexcept nogil:
    """Put a block in a free list, without looking for neighbours to merge with."""
    block.free_list = free_list
    free_list.index[<int>block.backing].insert(block)
    free_list.nbytes[<int>block.backing] += block.size


cdef inline void resize(Block* block, uint64_t address, uint64_t size) noexcept nogil:
    cdef FreeList* free_list = <FreeList*>block.free_list
    free_list.nbytes[<int>block.backing] += size - block.size
    free_list.index[<int>block.backing].resize(block, address, size)


cdef inline Block* take_front(Arena* arena, Block* block, uint64_t size) noexcept nogil:
    """Take the start of a free block, which goes on as the rest. Needs a spare node."""
    cdef Block* front = block
    if size == block.size:
        unlist(block)
    else:
        front = new_node(arena)
        front.address = block.address
        front.size = size
        front.epoch = block.epoch
        front.backing = block.backing
        front.free_list = NULL
        front.before = block.before
        front.after = block
        front.before.after = front
        block.before = front
        resize(block, block.address + size, block.size - size)
    front.pieces = NULL
    return front


cdef inline Block* carve(
    Arena* arena, Block* block, uint64_t address, uint64_t size
) noexcept nogil:
    """Take any part of a free block, which goes on as what follows. Needs two spare nodes."""
    if address != block.address:
        relist(<FreeList*>block.free_list, take_front(arena, block, address - block.address))
    return take_front(arena, block, size)


cdef inline void absorb(Arena* arena, Block* free, Block* other) noexcept nogil:
    """Extend a free block over an unlisted neighbour."""
    free.epoch = max(free.epoch, other.epoch)
    resize(free, min(free.address, other.address), free.size + other.size)
    other.before.after = other.after
    other.after.before = other.before
    drop_node(arena, other)


cdef inline void insert_free(
    Arena* arena, FreeList* free_list, Block* block, uint64_t epoch
) noexcept nogil:
    """Free an unlisted block into `free_list`, merging it with its neighbours there."""
    cdef Block* before = block.before
    cdef Block* after = block.after
    block.epoch = epoch
    if before.free_list == free_list:
        absorb(arena, before, block)
        if after.free_list == free_list:
            unlist(after)
            absorb(arena, before, after)
    elif after.free_list == free_list:
        absorb(arena, after, block)
    else:
        relist(free_list, block)


cdef bint reserve_nodes(Arena*, size_t count) noexcept nogil
cdef Segment* add_segment(
    Arena*, FreeList*, Backing, uint64_t address, uint64_t size) noexcept nogil
cdef void remove_segment(Arena*, Block* whole) noexcept nogil
cdef void insert_free_pieces(Arena*, FreeList*, Block*, uint64_t epoch) noexcept nogil
cdef void move_blocks(
    Arena*, FreeList* source, FreeList* target, Backing, uint64_t epoch) noexcept nogil
cdef void list_blocks(FreeList*, Backing, uint64_t min_size, vector[BlockPointer]*) noexcept nogil
cdef void list_all_blocks(FreeList*, vector[BlockPointer]*) noexcept nogil
cdef void add_reserved(Arena*, uint64_t address, uint64_t size) noexcept nogil
cdef void remove_reserved(Arena*, uint64_t address, uint64_t size) noexcept nogil
cdef void visit_stitch(Arena*, Block* whole, bint made, RangeVisitor, void*) noexcept nogil
cdef void note_stitch(Arena*, Block* whole, bint made) noexcept nogil
