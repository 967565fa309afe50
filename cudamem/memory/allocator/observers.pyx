"""Watching a pool: who owns what, its ranges, the rows of a trace, and the invariant checker."""

from posix.unistd cimport ftruncate, lseek, write

from libc.errno cimport EINTR, EINVAL, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdio cimport SEEK_CUR, snprintf
from libc.string cimport strcpy
from libcpp.atomic cimport atomic
from libcpp.string cimport string
from libcpp.vector cimport vector

from cudamem.memory.allocator.allocation cimport BACKING_COUNT, Backing
from cudamem.memory.allocator.blocks cimport (
    MAX_OWNERS,
    UNLIMITED,
    BlockPointer,
    FreeList,
    list_blocks,
    visit_stitch,
)
from cudamem.memory.allocator.pages cimport mapped_runs
from cudamem.runtime.units cimport ALIGNMENT, seconds

import re

cdef enum:
    MAX_NAME = 64
    MAX_ROW = 256
    # Rows are written at once, so that a process that is killed loses none. To bound the cost,
    # a long burst of them gets one write in each interval.
    BURST_WRITES = 4096
    WRITE_INTERVAL_US = 1000
    GZIP_HEAD = 15  # a member's header, and that of one stored block
    MAX_STORED = 65535

cdef char _names[MAX_OWNERS][MAX_NAME + 1]
cdef dict _numbers = {}
owner_names = []
cdef atomic[long] _next_write_us  # for all pools together
cdef uint32_t _crc_table[256]


cdef int owner_number(object name) except -1:
    """The small number that stands for an owner's name in every pool."""
    if not isinstance(name, str):
        raise TypeError(f"owner must be a str, not {type(name).__name__}")
    if name not in _numbers:
        if not re.fullmatch(rf"\w[\w .:/-]{{0,{MAX_NAME - 1}}}", name, re.ASCII):
            raise ValueError(f"owner must be 1 to {MAX_NAME} ASCII letters, digits, spaces or "
                             f"'_.:/-', not {name!r}")
        if len(owner_names) == MAX_OWNERS:
            raise ValueError(f"there can be at most {MAX_OWNERS} owners; name kinds, not buffers")
        encoded = name.encode()
        strcpy(_names[len(owner_names)], encoded)
        _numbers[name] = len(owner_names)
        owner_names.append(name)
    return _numbers[name]


cdef void _fill_crc_table() noexcept:
    cdef uint32_t byte, crc
    for byte in range(256):
        crc = byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0xEDB88320U if crc & 1 else 0U)
        _crc_table[byte] = crc


cdef void _seal_gzip_member(string* member) noexcept nogil:
    """Complete a member whose rows are stored as they are, which takes no zlib (RFC 1951, 1952)."""
    cdef uint32_t size = member.size() - GZIP_HEAD, crc = 0xFFFFFFFFU
    cdef size_t at
    for at in range(GZIP_HEAD, member.size()):
        crc = _crc_table[<unsigned char>(crc ^ member[0][at])] ^ (crc >> 8)
    cdef uint32_t lengths = size | ~size << 16
    cdef uint64_t trailer = <uint64_t>size << 32 | <uint32_t>~crc
    for at in range(4):
        member[0][GZIP_HEAD - 4 + at] = <char>(lengths >> 8 * at)
    for at in range(8):
        member.push_back(<char>(trailer >> 8 * at))


cdef void begin_trace(Arena* arena, const char* heading, bint gzipped) noexcept nogil:
    """Put `heading` before the first rows. A gzipped trace keeps a member's head in its buffer."""
    arena.trace_rows.clear()
    if gzipped:
        arena.trace_rows.append(<const char*>b"\x1f\x8b\x08\0\0\0\0\0\0\xff\x01\0\0\0\0", GZIP_HEAD)
    arena.trace_rows.append(heading)
    _next_write_us.store(0)


cdef void flush_trace(Arena* arena) noexcept nogil:
    """Write the buffered rows. The first write replaces what the file held."""
    cdef size_t done = 0
    cdef ssize_t count
    cdef bint gzipped = not arena.trace_rows.empty() and arena.trace_rows[0] == 0x1F
    if gzipped:
        _seal_gzip_member(&arena.trace_rows)
    if lseek(arena.trace_fd, 0, SEEK_CUR) == 0:
        if ftruncate(arena.trace_fd, 0) < 0 and errno != EINVAL:  # which a device gives
            arena.trace_errno = errno
    while done < arena.trace_rows.size() and not arena.trace_errno:
        count = write(arena.trace_fd, arena.trace_rows.data() + done,
                      arena.trace_rows.size() - done)
        if count >= 0:
            done += count
        elif errno != EINTR:
            arena.trace_errno = errno
    arena.trace_rows.resize(GZIP_HEAD if gzipped else 0)


cdef bint _claim_write(long now_us) noexcept nogil:
    cdef long due = max(_next_write_us.load(), now_us - BURST_WRITES * WRITE_INTERVAL_US)
    if due <= now_us:
        _next_write_us.store(due + WRITE_INTERVAL_US)
    return due <= now_us


cdef void _add_row(Arena* arena, Block* block, bint allocated) noexcept nogil:
    cdef char[MAX_ROW] row
    cdef double now = seconds()
    # Whole numbers only: the C library would write a decimal comma in some locales.
    cdef unsigned long micros = <unsigned long>((now - arena.trace_start) * 1e6)
    cdef const char* op = "alloc"
    if not allocated:
        op = "free"
    snprintf(row, sizeof(row), "%s,%lu,%lu,%s,%lu.%06lu,%lu,%d\n", op,
             <unsigned long>(block.serial - arena.trace_after - 1), <unsigned long>block.requested,
             _names[block.owner_id], micros // 1000000, micros % 1000000,
             <unsigned long>arena.reserved, arena.trace_version)
    arena.trace_rows.append(<const char*>row)
    if _claim_write(<long>(now * 1e6)) or arena.trace_rows.size() + MAX_ROW > MAX_STORED:
        flush_trace(arena)


cdef void observe(Arena* arena, Block* block, bint allocated) noexcept nogil:
    """Called under the lock after an allocation and before a free, if the arena is `observed`."""
    if arena.trace_fd >= 0 and block.serial > arena.trace_after:
        _add_row(arena, block, allocated)
    if arena.auditing and arena.first_fault == NULL:
        arena.first_fault = find_fault(arena)


cdef void list_ranges(Arena* arena, RangeVisitor visit, void* argument) noexcept nogil:
    """Tell `visit` of a device arena's memory, as `range_watcher` would have been told."""
    cdef vector[uint64_t] runs
    cdef size_t run
    mapped_runs(arena, 0, UNLIMITED, &runs)
    for run in range(0, runs.size(), 2):
        visit(argument, arena.context.ordinal, runs[run], runs[run + 1] - runs[run], True)
    for segment in arena.segments:
        if segment != arena.page_segment:
            visit(argument, arena.context.ordinal, segment.head.address, segment.size, True)
    for entry in arena.stitches:
        if entry.second.block != NULL:
            visit_stitch(arena, entry.second.block, True, visit, argument)


cdef struct Totals:
    uint64_t free_blocks
    uint64_t free_bytes
    uint64_t taken_bytes
    uint64_t gap_bytes


cdef const char* _walk_segment(
    Arena* arena, Block* head, uint64_t size, Totals* seen
) noexcept nogil:
    cdef Block* block = head.after
    cdef uint64_t address = head.address
    while block != head:
        if block.address != address or block.after.before != block:
            return "neighbouring blocks overlap or leave a hole"
        if block.size == 0 or block.size % ALIGNMENT or block.backing != head.backing:
            return "a block has the wrong size or backing"
        if block.free_list != NULL and block.free_list == block.after.free_list:
            return "neighbouring free blocks were not merged"
        seen.free_blocks += block.free_list != NULL
        if block.free_list == &arena.gaps:
            seen.gap_bytes += block.size
        elif block.free_list != NULL:
            seen.free_bytes += block.size
        else:
            seen.taken_bytes += block.size
        address += block.size
        block = block.after
    if address != head.address + size:
        return "a segment's blocks do not add up to it"
    return NULL


cdef bint _index_is_sound(FreeList* free_list, Backing backing, uint64_t* count) noexcept nogil:
    cdef vector[BlockPointer] blocks
    cdef uint64_t total = 0, previous = 0
    list_blocks(free_list, backing, 0, &blocks)
    for block in blocks:
        if block.free_list != free_list or block.size < previous:
            return False
        previous = block.size
        total += block.size
    count[0] += blocks.size()
    return total == free_list.nbytes[<int>backing]


cdef bint _list_is_sound(FreeList* free_list, uint64_t* count) noexcept nogil:
    cdef int backing
    for backing in range(<int>BACKING_COUNT):
        if not _index_is_sound(free_list, <Backing>backing, count):
            return False
    return True


cdef const char* find_fault(Arena* arena) noexcept nogil:
    """The first invariant that the arena breaks, or NULL. Its lock is held."""
    cdef Totals seen = Totals(0, 0, 0, 0)
    cdef uint64_t indexed = 0, page_bytes = 0, owned = 0, pending = 0, end = 0
    cdef const char* fault
    cdef int owner
    for segment in arena.segments:
        fault = _walk_segment(arena, &segment.head, segment.size, &seen)
        if fault != NULL:
            return fault
    for entry in arena.free_lists:
        if not _list_is_sound(entry.second, &indexed):
            return "a free list's index is out of order or miscounted"
    if not (_list_is_sound(&arena.clean, &indexed) and _list_is_sound(&arena.gaps, &indexed)):
        return "the index of clean blocks or of gaps is out of order or miscounted"
    if indexed != seen.free_blocks:
        return "a free block is in no index"
    if seen.free_bytes + seen.taken_bytes != arena.reserved:
        return "the blocks do not add up to the reserved bytes"

    for page in arena.pages:
        if page.first < end or not (page.second.mapped or arena.asleep):
            return "pages overlap, or one is not mapped"
        end = page.first + page.second.size
        page_bytes += page.second.size
    if page_bytes != arena.page_bytes or (
            arena.page_segment != NULL and page_bytes + seen.gap_bytes != arena.page_segment.size):
        return "pages and gaps do not add up to the address range"

    for owner in range(MAX_OWNERS):
        owned += arena.used_by_owner[owner]
    for block in arena.pending:
        pending += block.size
    if owned != arena.used:
        return "the owners' bytes do not add up to the used bytes"
    if not arena.used <= arena.handed_out == seen.taken_bytes - pending:
        return "the blocks handed out do not add up to the used bytes"
    return NULL


_fill_crc_table()
owner_number("cudamem")
