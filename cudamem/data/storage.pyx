"""Reading any row of a loader's files and arrays, without the GIL."""

cimport cython
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

from cudamem.buffers.host cimport HostSide, host_side
from cudamem.io.descriptors cimport find_change, has_shrunk, read_file
from cudamem.memory.allocator.address_space cimport spare_addresses
from cudamem.runtime.threads cimport thread_limit
from cudamem.transfer.files cimport CUT_SHORT, reading_error
from cudamem.transfer.pipelined cimport FEW_THREADS
from cudamem.transfer.strided cimport gather, swap_bytes

import os
import resource
from math import prod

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
    SMALL_ROW = 32 << 10  # below this, a system call for each takes longer than copying it


@cython.final
@cython.no_gc
cdef class Storage:
    """Columns of equal length, ready for threads to read. `shuffled` says how they will be."""

    def __cinit__(self, columns, bint shuffled):
        cdef Field* field
        cdef Part part
        self.files, self.held, self.shuffled = {}, [], shuffled
        # Past that, a map would cost page tables and read around rows that are evicted unused.
        self.mappable = min(usable_memory() // 2, spare_addresses() // 4) > sum(
            {shard.path: shard.rows * shard.stride for column in columns for shard in column.shards
             }.values())
        self.can_be_freed = any([shard.movable for column in columns for shard in column.shards])
        self.fields.resize(len(columns))
        for index, column in enumerate(columns):
            field = &self.fields[index]
            field.itemsize = column.dtype.itemsize
            field.row_bytes = prod(column.shape) * column.dtype.itemsize
            rows = 0
            for shard in column.shards:
                if shard.rows:
                    part = self.part_of(column, shard)
                    rows += shard.rows
                    part.end = rows
                    field.parts.push_back(part)
            if rows >= 2 ** 62 or (index and rows != self.rows):
                raise ValueError(f"a column cannot have {rows} rows beside {self.rows}")
            self.rows = rows

    def check_files(self):
        """Raise if a file that rows have come from since the last call was written to."""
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
        self.on_disk = True
        return opened

    cdef Part part_of(self, object column, object shard) except *:
        cdef Part part
        cdef HostSide host
        cdef OpenFile opened = None if shard.path is None else self.file_of(shard)
        stored, array, items = shard.dtype, shard.array, prod(column.shape)
        part.rows, part.offset, part.stride = shard.rows, shard.offset, shard.stride
        part.row_bytes = items * stored.itemsize
        part.widen_from = _widening(stored, column.dtype)
        part.file = <File*>NULL if opened is None else &opened.file
        if array is None and opened is None:
            raise ValueError("a shard needs an array or a path")
        if array is None and self.shuffled and self.mappable and 0 < part.row_bytes < SMALL_ROW:
            opened.map()
            if part.offset + (part.rows - 1) * part.stride + part.row_bytes <= opened.file.size:
                array = np.ndarray((shard.rows, items), stored, opened, shard.offset,
                                   (shard.stride, stored.itemsize))
        part.in_memory = array is not None
        if array is None:
            opened.keep_open(self.shuffled)
            host = host_side(np.empty(0, stored))
        else:
            host = host_side(array)
            if host.layout.nbytes != part.rows * part.row_bytes:
                raise ValueError("the array has changed its size since the source was made")
            host.layout.past_cache = not part.widen_from and (
                thread_limit <= FEW_THREADS or part.row_bytes < SMALL_ROW)
            self.in_memory = True
        self.held.append(host)
        part.layout = &host.layout
        return part


cdef int _widening(object stored, object delivered) except? -1:
    if stored.itemsize == delivered.itemsize:
        return 0
    if delivered != np.int64 or stored.kind not in "iu":
        raise TypeError(f"{stored} cannot be read as {delivered}")
    return -stored.itemsize if stored.kind == "i" else stored.itemsize


cdef Part* part_at(Field* field, uint64_t row) noexcept nogil:
    cdef size_t low = 0, high = field.parts.size() - 1, middle
    while low < high:
        middle = (low + high) // 2
        if field.parts[middle].end <= row:
            low = middle + 1
        else:
            high = middle
    return &field.parts[low]


cdef inline void _widen_each(char* target, Narrow* narrow, uint64_t count) noexcept nogil:
    cdef Narrow value
    cdef int64_t wide
    cdef uint64_t index
    for index in range(count):
        memcpy(&value, narrow + index, sizeof(value))
        wide = value
        memcpy(target + 8 * index, &wide, 8)


cdef void _widen(char* target, char* narrow, uint64_t count, int kind) noexcept nogil:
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


cdef void note_read(Part* part, atomic[FilePointer]* unchecked) noexcept nogil:
    """After reading from a part, have the next `check_files` look at its file."""
    cdef File* file = part.file
    if file == NULL or not file.identified or file.listed.load() or file.listed.exchange(True):
        return
    file.next_listed = unchecked.load()
    while not unchecked.compare_exchange_weak(file.next_listed, file):
        pass


cdef int check_map(Part* part, uint64_t row, uint64_t nbytes, bint last) noexcept nogil:
    """After `nbytes` from a row, catch a cut within a page: the rest of that page gives zeros.

    A strided map may touch its last page at any row, so it is checked at the `last` of a run.
    """
    cdef Layout* layout = part.layout
    if not part.in_memory or part.file == NULL:
        return 0
    cdef volatile char* end = <volatile char*>(layout.high - 1)
    cdef volatile char _byte = end[0]  # a bus error, unless the cut is in the very last page
    cdef bint near_end = last if not layout.axes.empty() else (
        (part.end - row) * part.row_bytes < nbytes + _PAGE)
    return CUT_SHORT if near_end and has_shrunk(part.file) else 0


cdef int read_rows(
    Part* part, uint64_t row, uint64_t skip, uint64_t nbytes, char* target
) noexcept nogil:
    """Deliver `nbytes` from `skip` bytes into a row. They may run on into rows that adjoin it.

    A part that is `in_memory` must be read inside `read_guarded`.
    """
    cdef uint64_t index = row - (part.end - part.rows), count = nbytes // 8, width
    cdef char* stored = target
    cdef int outcome = 0
    if part.widen_from:  # read into the far end, so that widening never overtakes
        width = abs(part.widen_from)
        stored += count * (8 - width)
        skip, nbytes = skip // 8 * width, count * width
    if part.in_memory:
        gather(part.layout, index * part.row_bytes + skip, nbytes, stored)
    else:
        outcome = read_file(part.file, part.offset + index * part.stride + skip, nbytes, stored)
        swap_bytes(part.layout, stored, nbytes)
    if part.widen_from:
        _widen(target, stored, count, part.widen_from)
    return outcome
