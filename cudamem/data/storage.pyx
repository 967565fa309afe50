"""Reading any items of a loader's files and arrays, without the GIL."""

cimport cython
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t
from libcpp.algorithm cimport sort

from cudamem.buffers.host cimport HostSide, host_side
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.io.descriptors cimport find_change, has_shrunk, read_file, request_file, request_memory
from cudamem.memory.allocator.address_space cimport spare_addresses
from cudamem.runtime.cpu cimport end_streaming, prefetch, stream_bytes
from cudamem.runtime.ranges cimport range_at
from cudamem.transfer.files cimport CUT_SHORT, read_guarded, reading_error
from cudamem.transfer.strided cimport gather, is_plain, swap_bytes

import os
import resource

import numpy as np

from cudamem.runtime.host import usable_memory


ctypedef fused Narrow:
    int8_t
    int16_t
    int32_t
    uint8_t
    uint16_t
    uint32_t

cdef uint64_t _PAGE = resource.getpagesize()

cdef enum:
    SMALL_GAP = 16 << 10  # storage reads through one of these faster than it skips it
    WIDENING_WORDS = 4096  # of narrow integers at a time, which stay in the core's cache
    WIDE_WORDS = 2048  # likewise, of the integers that they become
    LOOKAHEAD = 4  # spans
    LONG_SPAN = 64 << 10  # page faults would read it from storage in several steps, and overshoot


@cython.final
@cython.no_gc
cdef class Storage:
    """The open files of one loader, which hold `file_bytes` in all."""

    def __cinit__(self, file_bytes):
        cdef RuntimeLock _runtime = lock_runtime()
        self.files, self.byte_orders = {}, {}
        # Past that, a map would cost page tables and read around rows that are evicted unused.
        self.mappable = min(usable_memory() // 2, spare_addresses() // 4) > file_bytes

    def check_files(self):
        """Raise if a file that rows have come from since the last call was written to."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef File* file = self.unchecked.exchange(NULL)
        cdef File* following
        cdef File* changed = NULL
        cdef int outcome = 0
        if file == NULL:
            return
        with nogil:
            while file != NULL:
                following = file.next_listed
                file.listed.store(False)
                if outcome == 0:
                    outcome, changed = find_change(file), file
                file = following
        if outcome:
            raise reading_error(outcome, os.fsdecode(<bytes>changed.path))

    cdef OpenFile file_of(self, object shard):
        key = shard.path, shard.identity, shard.array is None
        cdef OpenFile opened = self.files.get(key)
        if opened is None:
            opened = self.files[key] = OpenFile(shard.path, shard.identity)
            if shard.array is not None:
                opened.note_size()
        return opened


@cython.final
@cython.no_gc
cdef class OpenColumn:
    """A column, for threads that read its rows `scattered` or in order."""

    def __cinit__(self, Storage storage not None, column, bint scattered):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Part part
        self.storage, self.held = storage, []
        self.column.itemsize, self.column.unchecked = column.dtype.itemsize, &storage.unchecked
        items = 0
        for shard in column.shards:
            if items + shard.items >= 2 ** 63:
                raise ValueError(f"a source cannot have {items + shard.items} items")
            if shard.items and self.column.itemsize:
                part = self.part_of(shard, column.dtype, scattered)
                part.start, part.end = items, items + shard.items
                items += shard.items
                self.column.parts.push_back(part)

    cdef Part part_of(self, object shard, object dtype, bint scattered) except *:
        cdef Part part
        cdef HostSide host
        cdef Storage storage = self.storage
        cdef OpenFile opened = None if shard.path is None else storage.file_of(shard)
        stored, array = shard.dtype, shard.array
        part.offset, part.itemsize = shard.offset, stored.itemsize
        part.widen_from = _widening(stored, dtype)
        part.file = <File*>NULL if opened is None else &opened.file
        part.on_disk = opened is not None or shard.mapped
        if array is None and opened is None:
            raise ValueError("a shard needs an array or a path")
        if array is None and scattered and storage.mappable:
            opened.map()
            if part.offset + shard.items * part.itemsize <= opened.file.size:
                array = np.ndarray(shard.items, stored, opened, shard.offset)
                self.column.unread.fetch_add(array.nbytes)
        part.in_memory = array is not None
        if array is None:
            opened.keep_open(scattered)
            if stored not in storage.byte_orders:
                storage.byte_orders[stored] = host_side(np.empty(0, stored))
            host = storage.byte_orders[stored]
        else:
            host = host_side(array)
            if host.layout.nbytes != shard.items * part.itemsize:
                raise ValueError("the array has changed its size since the source was made")
            self.held.append(host)
        part.layout = &host.layout
        storage.in_memory |= part.in_memory
        storage.on_disk |= part.on_disk
        storage.can_be_freed |= shard.movable
        return part


cdef int _widening(object stored, object delivered) except? -1:
    if stored.itemsize == delivered.itemsize:
        return 0
    if delivered != np.int64 or stored.kind not in "iu":
        raise TypeError(f"{stored} cannot be read as {delivered}")
    return -stored.itemsize if stored.kind == "i" else stored.itemsize


cdef inline void _widen_each(int64_t* target, Narrow* narrow, uint64_t count) noexcept nogil:
    cdef uint64_t index
    for index in range(count):
        target[index] = narrow[index]


cdef void _widen(int64_t* target, void* narrow, uint64_t count, int kind) noexcept nogil:
    if kind == 2:
        _widen_each(target, <uint16_t*>narrow, count)
    elif kind == 4:
        _widen_each(target, <uint32_t*>narrow, count)
    elif kind == 1:
        _widen_each(target, <uint8_t*>narrow, count)
    elif kind == -4:
        _widen_each(target, <int32_t*>narrow, count)
    elif kind == -2:
        _widen_each(target, <int16_t*>narrow, count)
    else:
        _widen_each(target, <int8_t*>narrow, count)


cdef void _widen_past_cache(char* target, char* narrow, uint64_t count, int kind) noexcept nogil:
    cdef int64_t wide[WIDE_WORDS]
    cdef uint64_t some
    while count:
        some = min(count, <uint64_t>WIDE_WORDS)
        _widen(wide, narrow, some, kind)
        stream_bytes(target, <char*>wide, 8 * some, NULL, 0)
        count, narrow, target = count - some, narrow + abs(kind) * some, target + 8 * some


cdef int _read_stored(Part* part, uint64_t offset, uint64_t nbytes, char* target) noexcept nogil:
    if part.in_memory:
        gather(part.layout, offset, nbytes, target)
        return 0
    cdef int outcome = read_file(part.file, part.offset + offset, nbytes, target)
    swap_bytes(part.layout, target, nbytes)
    return outcome


cdef int _read_part(Part* part, uint64_t index, uint64_t count, char* target,
                    bint past_cache) noexcept nogil:
    cdef uint64_t narrow[WIDENING_WORDS]
    cdef uint64_t size = part.itemsize, some
    cdef int outcome = 0
    if not part.widen_from:
        return _read_stored(part, index * size, count * size, target)
    while count and outcome == 0:
        some = min(count, sizeof(narrow) // size)
        outcome = _read_stored(part, index * size, some * size, <char*>narrow)
        if past_cache:
            _widen_past_cache(target, <char*>narrow, some, part.widen_from)
        else:
            _widen(<int64_t*>target, narrow, some, part.widen_from)
        index, count, target = index + some, count - some, target + 8 * some
    return outcome


cdef void _note_read(File* file, atomic[FilePointer]* unchecked) noexcept nogil:
    """Have the next `check_files` look at a file."""
    if file.listed.load() or file.listed.exchange(True):
        return
    file.next_listed = unchecked.load()
    while not unchecked.compare_exchange_weak(file.next_listed, file):
        pass


cdef int _check_map(Part* part, uint64_t end, bint last) noexcept nogil:
    """After reading a user's map up to an item, catch a cut within a page, whose rest gives zeros.

    A strided map may touch its last page at any item, so it is checked at the `last` of a run.
    """
    cdef Layout* layout = part.layout
    cdef volatile char* top = <volatile char*>(layout.high - 1)
    cdef volatile char _byte = top[0]  # a bus error, unless the cut is in the very last page
    cdef bint near_end = last if not layout.axes.empty() else (
        (part.end - end) * part.itemsize < _PAGE)
    return CUT_SHORT if near_end and has_shrunk(part.file) else 0


cdef struct Extent:  # the start of a span, in memory
    Part* part
    char* start  # NULL unless it is contiguous there
    uint64_t nbytes


cdef inline Extent _extent(Part* part, Span* span) noexcept nogil:
    if not part.in_memory or not part.layout.axes.empty():
        return Extent(part, NULL, 0)
    return Extent(part, part.layout.base + (span.start - part.start) * part.itemsize,
                  min(span.count, part.end - span.start) * part.itemsize)


cdef inline Extent _expect(Span* span, Span* end) noexcept nogil:
    """Find a span and start on it, since its pages are in no TLB, and perhaps not yet in RAM."""
    if span >= end:
        return Extent(NULL, NULL, 0)
    cdef Extent extent = _extent(range_at[Part](span.column.parts, span.start), span)
    if extent.nbytes >= LONG_SPAN and span.column.unread.load() > 0:  # later it only costs time
        span.column.unread.fetch_sub(extent.nbytes)
        request_memory(extent.start, extent.nbytes)
    if extent.nbytes:
        prefetch(extent.start, min(extent.nbytes, <uint64_t>128))
        prefetch(extent.start + min(extent.nbytes, _PAGE) - 1, 1)
    return extent


cdef struct Reading:
    Span* span
    Span* end
    Part* part
    bint past_cache
    int outcome


cdef int _read_span(Reading* reading, Extent extent, Extent following) noexcept nogil:
    cdef Span* span = reading.span
    cdef Part* part
    cdef uint64_t count
    cdef int outcome = 0
    while True:
        part = reading.part = extent.part
        count = min(span.count, part.end - span.start)
        if reading.past_cache and part.in_memory and is_plain(part.layout) and not part.widen_from:
            stream_bytes(span.target, extent.start, extent.nbytes,
                         following.start, following.nbytes)
        else:
            outcome = _read_part(part, span.start - part.start, count, span.target,
                                 reading.past_cache)
        span.start, span.count = span.start + count, span.count - count
        span.target += count * span.column.itemsize
        if part.file != NULL and part.file.identified:
            _note_read(part.file, span.column.unchecked)
        elif part.file != NULL:
            outcome = _check_map(part, span.start, span.count or following.part != part)
        if outcome or span.count == 0:
            return outcome
        extent = _extent(part + 1, span)


cdef void _read_all(void* argument) noexcept nogil:
    cdef Reading* reading = <Reading*>argument
    cdef Extent ahead[LOOKAHEAD]
    cdef Extent extent
    cdef int turn
    for turn in range(LOOKAHEAD):
        ahead[turn] = _expect(reading.span + turn, reading.end)
    turn = 0
    while reading.outcome == 0 and reading.span < reading.end:
        extent = ahead[turn]
        ahead[turn] = _expect(reading.span + LOOKAHEAD, reading.end)
        turn = (turn + 1) % LOOKAHEAD
        reading.outcome = _read_span(reading, extent, ahead[turn])
        reading.span += 1


cdef int read_spans(Spans* spans, Part** culprit, bint past_cache) noexcept nogil:
    """Deliver each span, none of them empty, to its target. This uses them up."""
    cdef Reading reading = Reading(spans.data(), spans.data() + spans.size(), NULL, past_cache, 0)
    cdef int outcome = 0 if spans.empty() else read_guarded(_read_all, &reading)
    end_streaming()
    culprit[0] = reading.part
    return outcome if outcome else reading.outcome


cdef bint _is_before(const Span& first, const Span& second) noexcept nogil:
    return first.column < second.column if first.column != second.column else (
        first.start < second.start)


cdef void _request(Column* column, uint64_t start, uint64_t end) noexcept nogil:
    cdef Part* part = range_at[Part](column.parts, start)
    cdef uint64_t offset, nbytes
    while start < end:
        offset = (start - part.start) * part.itemsize
        nbytes = (min(end, part.end) - start) * part.itemsize
        if not part.in_memory:
            request_file(part.file, part.offset + offset, nbytes)
        elif part.on_disk and part.layout.axes.empty():
            request_memory(part.layout.base + offset, nbytes)
        start = part.end
        part += 1


cdef void request_spans(Spans* spans) noexcept nogil:
    """Have the kernel start reading spans into its cache, in as few runs as they allow."""
    sort(spans.begin(), spans.end(), _is_before)
    cdef Column* column = NULL
    cdef uint64_t start = 0, end = 0
    for span in spans[0]:
        if span.column != column or span.start > end + SMALL_GAP // column.itemsize:
            if column != NULL:
                _request(column, start, end)
            column, start, end = span.column, span.start, 0
        end = max(end, span.start + span.count)
    if column != NULL:
        _request(column, start, end)
