"""Collators: how the rows of a reader become the arrays of a batch."""

cimport cython
from libc.errno cimport ENOMEM
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport free, malloc

from cudamem.buffers.items cimport ItemType, item_type
from cudamem.data.readers cimport locate_all
from cudamem.data.storage cimport Span, read_spans, request_spans
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.cpu cimport copy_past_cache
from cudamem.runtime.units cimport KIB

from math import prod


cdef enum:
    SCATTERED_ROWS = 128  # at most in a piece, since each may be a trip to the disk
    IGNORED = -100  # the label that PyTorch's cross entropy leaves out


cdef ItemType _item_at_import(str name):
    cdef RuntimeLock _runtime = lock_runtime()
    return item_type(name)


cdef ItemType _INT64 = _item_at_import("int64"), _INT32 = _item_at_import("int32")


cdef class Collator:
    """One of these serves many batches at once, so what belongs to a batch is in its `Share`."""

    def __cinit__(self, Reader reader not None, *_):
        cdef RuntimeLock _runtime = lock_runtime()
        self.reader = reader

    cdef list lay_out(self, Share* share):
        """Cut up the work on `share`'s rows, and return each array's shape and ItemType."""
        raise NotImplementedError

    cdef int fill(self, Share* share, uint64_t start, uint64_t end, Spans* spans,
                  Part** culprit) noexcept nogil:
        """Do some units of the work, and return the outcome of reading. `spans` is empty room."""
        return 0

    cdef object finish(self, Share* share):
        """Complete the filled arrays, and return any host value that goes with them."""
        return None


cdef uint64_t _piece_bytes(uint64_t nbytes) noexcept:
    return min(max(nbytes // 32, <uint64_t>128 * KIB), <uint64_t>1024 * KIB)


cdef void _share_rows(Share* share, uint64_t row_bytes) noexcept:
    share.units = share.count if row_bytes else 0
    share.piece = _piece_bytes(share.count * row_bytes) // max(row_bytes, <uint64_t>1)
    share.piece = min(max(share.piece, <uint64_t>1), <uint64_t>SCATTERED_ROWS)


cdef inline void _set_all(int64_t* start, int64_t* end, int64_t value) noexcept nogil:
    while start < end:
        start[0] = value
        start += 1


@cython.final
cdef class Stacking(Collator):
    """One array, of rows that all have `shape`."""

    cdef ItemType item
    cdef tuple shape
    cdef uint64_t width
    cdef bint scattered

    def __cinit__(self, reader, dtype, tuple shape, bint scattered):
        cdef RuntimeLock _runtime = lock_runtime()
        self.item, self.shape, self.width = item_type(dtype), shape, prod(shape)
        self.scattered = scattered

    cdef list lay_out(self, Share* share):
        cdef uint64_t size = self.item.size
        if size and self.width:
            share.units = share.count * self.width
            share.piece = max(_piece_bytes(share.units * size) // size, <uint64_t>1)
            if share.piece >= self.width:
                share.piece -= share.piece % self.width
                if self.scattered:
                    share.piece = min(share.piece, SCATTERED_ROWS * self.width)
        return [((share.count, *self.shape), self.item)]

    cdef int fill(self, Share* share, uint64_t start, uint64_t end, Spans* spans,
                  Part** culprit) noexcept nogil:
        cdef uint64_t row = start // self.width, rows = (end - 1) // self.width + 1 - row
        cdef char* target = share.targets[0] + start * self.item.size
        cdef size_t index
        locate_all(self.reader, share.first + row, rows, spans)
        cdef Span* span = spans.data()
        span.start += start % self.width
        span.count -= start % self.width
        span[spans.size() - 1].count -= (row + rows) * self.width - end
        for index in range(spans.size()):
            span[index].target = target
            target += span[index].count * self.item.size
        return read_spans(spans, culprit, share.past_cache)


@cython.final
cdef class Padding(Collator):
    """Ids and a mask, as wide as the batch's longest document."""

    cdef uint64_t max_length, multiple
    cdef int64_t pad

    def __cinit__(self, reader, uint64_t max_length, int64_t pad, uint64_t multiple):
        cdef RuntimeLock _runtime = lock_runtime()
        self.max_length, self.pad, self.multiple = max_length, pad, multiple

    cdef list lay_out(self, Share* share):
        cdef Spans spans
        cdef uint64_t row, longest = 0
        for row in range(share.first, share.first + share.count):
            self.reader.locate(row, 1, &spans)
        for span in spans:
            longest = max(longest, min(span.count, self.max_length))
        share.width = (longest + self.multiple - 1) // self.multiple * self.multiple
        _share_rows(share, 16 * share.width)
        return [((share.count, share.width), _INT64)] * 2

    cdef int fill(self, Share* share, uint64_t start, uint64_t end, Spans* spans,
                  Part** culprit) noexcept nogil:
        cdef uint64_t row, count, before
        cdef int64_t* ids
        cdef int64_t* mask
        cdef Span* span
        for row in range(start, end):
            ids = <int64_t*>share.targets[0] + row * share.width
            mask = <int64_t*>share.targets[1] + row * share.width
            before, count = spans.size(), 0
            self.reader.locate(share.first + row, 1, spans)
            if spans.size() > before:
                span = &spans.back()
                span.count = count = min(span.count, self.max_length)
                span.target = <char*>ids
            _set_all(ids + count, ids + share.width, self.pad)
            _set_all(mask, mask + count, 1)
            _set_all(mask + count, mask + share.width, 0)
        return read_spans(spans, culprit, past_cache=False)


@cython.final
cdef class Packing(Collator):
    """Ids, labels, positions and the bounds of the sequences; and the longest one's length.

    Each span is a sequence, and so is a row's padding. Each row has `slots` of the bounds to
    itself until `finish` closes the gaps.
    """

    cdef uint64_t length, slots, bounds
    cdef int64_t pad

    def __cinit__(self, Reader reader, uint64_t length, int64_t pad, uint64_t most_rows):
        cdef RuntimeLock _runtime = lock_runtime()
        if <object>most_rows * length >= 2 ** 31:
            raise ValueError(f"a batch of {most_rows} rows of {length} tokens is too large for "
                             "cu_seqlens, which is int32")
        self.length, self.pad, self.slots = length, pad, min(reader.most_spans + 1, length)
        self.bounds = most_rows * self.slots + 1

    cdef list lay_out(self, Share* share):
        _share_rows(share, 24 * self.length)
        return [((share.count, self.length), _INT64)] * 3 + [((self.bounds,), _INT32)]

    cdef int fill(self, Share* share, uint64_t start, uint64_t end, Spans* spans,
                  Part** culprit) noexcept nogil:
        # Plain stores to the staging memory would first fetch each line of it.
        cdef int64_t* draft = <int64_t*>malloc(8 * self.length)
        cdef int outcome = ENOMEM if draft == NULL else 0
        while start < end and outcome == 0:
            outcome = self.fill_row(share, start, draft, spans, culprit)
            start += 1
        free(draft)
        return outcome

    cdef int fill_row(self, Share* share, uint64_t row, int64_t* draft, Spans* spans,
                      Part** culprit) noexcept nogil:
        """Compose the row's ids, labels and positions in `draft`, one after another."""
        cdef int32_t* bounds = <int32_t*>share.targets[3] + 1 + row * self.slots
        cdef uint64_t slot, index, count, at = 0, first = row * self.length
        spans.clear()
        self.reader.locate(share.first + row, 1, spans)
        for slot in range(self.slots):
            if slot < spans.size():
                spans[0][slot].target = <char*>(draft + at)
                at += spans[0][slot].count
            bounds[slot] = first + (at if slot < spans.size() else self.length)
        cdef int outcome = read_spans(spans, culprit, past_cache=False)
        if outcome:
            return outcome
        _set_all(draft + at, draft + self.length, self.pad)
        self.send(share.targets[0], row, draft)

        _set_all(draft + at, draft + self.length, IGNORED)
        draft[0] = IGNORED
        for slot in range(self.slots):
            if bounds[slot] - first < self.length:
                draft[bounds[slot] - first] = IGNORED
        self.send(share.targets[1], row, draft)

        at = 0
        for slot in range(self.slots):
            count = bounds[slot] - first - at
            for index in range(count):
                draft[at + index] = index
            at += count
        self.send(share.targets[2], row, draft)
        return 0

    cdef inline void send(self, char* array, uint64_t row, int64_t* draft) noexcept nogil:
        copy_past_cache(array + 8 * row * self.length, <char*>draft, 8 * self.length)

    cdef object finish(self, Share* share):
        cdef int32_t* bounds = <int32_t*>share.targets[3]
        cdef uint64_t index, kept = 0
        cdef int32_t longest = 0
        bounds[0] = 0
        for index in range(1, share.count * self.slots + 1):
            if bounds[index] > bounds[kept]:
                longest = max(longest, bounds[index] - bounds[kept])
                kept += 1
                bounds[kept] = bounds[index]
        for index in range(kept + 1, self.bounds):
            bounds[index] = bounds[kept]
        return longest


@cython.final
cdef class Requesting(Collator):
    """No arrays: it has the kernel read the rows into its cache, `block` rows at a time."""

    cdef uint64_t block

    def __cinit__(self, reader, uint64_t block):
        cdef RuntimeLock _runtime = lock_runtime()
        self.block = block

    cdef list lay_out(self, Share* share):
        share.units, share.piece = share.count, self.block
        return []

    cdef int fill(self, Share* share, uint64_t start, uint64_t end, Spans* spans,
                  Part** culprit) noexcept nogil:
        locate_all(self.reader, share.first + start, end - start, spans)
        request_spans(spans)
        return 0
