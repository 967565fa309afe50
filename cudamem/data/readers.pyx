"""Readers: where a row's items are stored. Every source and every order is a tree of these.

They trust their arguments, which the sources have checked.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.algorithm cimport upper_bound
from libcpp.vector cimport vector

from cudamem.data.orders cimport Order
from cudamem.data.shuffle cimport uint128
from cudamem.data.storage cimport OpenColumn, Span
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime

import numpy as np


cdef class Reader:
    """Rows, each a list of spans. This class has none."""

    cdef uint64_t locate(self, uint64_t row, uint64_t most, Spans* spans) noexcept nogil:
        """Add the spans of 1 to `most` rows from `row`, and return the number of rows.

        No span is empty. One may cover several rows.
        """
        return most

    @cython.boundscheck(False)
    def lengths(self, uint64_t rows):
        """Return the number of items in each of the first rows."""
        cdef RuntimeLock _runtime = lock_runtime()
        found = np.zeros(rows, np.int64)
        cdef int64_t[::1] lengths = found
        cdef Spans spans
        cdef uint64_t row
        with nogil:
            for row in range(rows):
                spans.clear()
                self.locate(row, 1, &spans)
                for span in spans:
                    lengths[row] += span.count
        return found


cdef const int64_t* _address(const int64_t[::1] array) except? NULL:
    return &array[0] if array.shape[0] else NULL


cdef inline uint64_t _count_up_to(const int64_t* rising, uint64_t size,
                                  int64_t value) noexcept nogil:
    return upper_bound(rising, rising + size, value) - rising


cdef inline uint64_t _add_cut(Reader documents, uint64_t document, uint64_t skip, uint64_t most,
                              Spans* spans) noexcept nogil:
    """Add up to `most` items from `skip` into a document that is longer, and return how many."""
    documents.locate(document, 1, spans)
    cdef Span* span = &spans.back()
    span.start += skip
    span.count = min(span.count - skip, most)
    return span.count


@cython.final
cdef class Regular(Reader):
    """A column, cut into rows of `width` items."""

    cdef OpenColumn stored
    cdef uint64_t width

    def __cinit__(self, OpenColumn stored not None, uint64_t width):
        cdef RuntimeLock _runtime = lock_runtime()
        self.stored, self.width, self.most_spans = stored, width, 1

    cdef uint64_t locate(self, uint64_t row, uint64_t most, Spans* spans) noexcept nogil:
        if not self.stored.column.parts.empty():
            spans.push_back(Span(&self.stored.column, row * self.width, most * self.width, NULL))
        return most


@cython.final
cdef class Ragged(Reader):
    """A column, cut into rows at `offsets`."""

    cdef OpenColumn stored
    cdef object held
    cdef const int64_t* offsets

    def __cinit__(self, OpenColumn stored not None, offsets):
        cdef RuntimeLock _runtime = lock_runtime()
        self.stored, self.held, self.offsets = stored, offsets, _address(offsets)
        self.most_spans = 1

    cdef uint64_t locate(self, uint64_t row, uint64_t most, Spans* spans) noexcept nogil:
        cdef uint64_t start = self.offsets[row], end = self.offsets[row + most]
        if start < end:
            spans.push_back(Span(&self.stored.column, start, end - start, NULL))
        return most


@cython.final
cdef class Ordered(Reader):
    """Another reader's rows in an order. Past its end, the order starts over."""

    cdef Reader inner
    cdef Order order

    def __cinit__(self, Reader inner not None, Order order not None):
        cdef RuntimeLock _runtime = lock_runtime()
        self.inner, self.order, self.most_spans = inner, order, inner.most_spans

    cdef uint64_t locate(self, uint64_t row, uint64_t most, Spans* spans) noexcept nogil:
        cdef uint64_t length = self.order.length
        cdef uint64_t run = self.order.run_at(row if row < length else row % length, &row)
        return self.inner.locate(row, min(run, most), spans)


@cython.final
cdef class Interleaved(Reader):
    """`counts` rows of each reader, evenly spread. One that has fewer `rows` starts over.

    Two halves of the readers share out the positions as a line is drawn on pixels, and so on down.
    """

    cdef tuple held
    cdef vector[PyObject*] readers
    cdef vector[uint64_t] rows, totals

    def __cinit__(self, readers, rows, counts):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Reader reader
        self.held, self.rows = tuple(readers), rows
        self.totals.push_back(0)
        for reader, count in zip(self.held, counts, strict=True):
            self.readers.push_back(<PyObject*>reader)
            self.totals.push_back(self.totals.back() + count)
            self.most_spans = max(self.most_spans, reader.most_spans)

    cdef uint64_t locate(self, uint64_t row, uint64_t most, Spans* spans) noexcept nogil:
        cdef size_t low = 0, high = self.readers.size(), middle
        cdef uint64_t total, left, before
        cdef uint128 scaled
        while high - low > 1:
            middle = (low + high) // 2
            total = self.totals[high] - self.totals[low]
            left = self.totals[middle] - self.totals[low]
            scaled = <uint128>row * left + total // 2
            before = <uint64_t>(scaled // total)
            if scaled + left >= <uint128>(before + 1) * total:
                row, high = before, middle
            else:
                row, low = row - before, middle
        return (<Reader>self.readers[low]).locate(row % self.rows[low], 1, spans)


@cython.final
cdef class Joined(Reader):
    """Documents end to end, which end at the tokens `ends`, cut into rows of `length`."""

    cdef Reader documents
    cdef object held
    cdef const int64_t* ends
    cdef uint64_t count, length

    def __cinit__(self, Reader documents not None, ends, uint64_t length, uint64_t most_spans):
        cdef RuntimeLock _runtime = lock_runtime()
        self.documents, self.length, self.most_spans = documents, length, most_spans
        self.held, self.ends, self.count = ends, _address(ends), len(ends)

    cdef uint64_t locate(self, uint64_t row, uint64_t most, Spans* spans) noexcept nogil:
        cdef uint64_t token = row * self.length, document, start
        cdef uint64_t end = min(token + self.length, <uint64_t>self.ends[self.count - 1])
        document = _count_up_to(self.ends, self.count, token)
        while token < end:
            if <uint64_t>self.ends[document] > token:
                start = self.ends[document - 1] if document else 0
                token += _add_cut(self.documents, document, token - start, end - token, spans)
            document += 1
        return 1


@cython.final
cdef class Fitted(Reader):
    """Documents in the rows that `best_fit` has planned for them."""

    cdef Reader documents
    cdef tuple held
    cdef const int64_t* members
    cdef const int64_t* firsts
    cdef const int64_t* row_starts
    cdef uint64_t bins, length

    def __cinit__(self, Reader documents not None, tuple plan, uint64_t length,
                  uint64_t most_spans):
        cdef RuntimeLock _runtime = lock_runtime()
        self.documents, self.length, self.most_spans = documents, length, most_spans
        members, firsts, row_starts = self.held = plan
        self.members, self.firsts = _address(members), _address(firsts)
        self.row_starts, self.bins = _address(row_starts), len(row_starts) - 1

    cdef uint64_t locate(self, uint64_t row, uint64_t most, Spans* spans) noexcept nogil:
        cdef uint64_t number = _count_up_to(self.row_starts, self.bins, row) - 1, whole
        cdef int64_t index, member
        cdef Span* span
        for index in range(self.firsts[number], self.firsts[number + 1]):
            member = self.members[index]
            if member < 0:
                whole = (row - self.row_starts[number]) * self.length
                _add_cut(self.documents, ~member, whole, self.length, spans)
            else:
                self.documents.locate(member, 1, spans)
                span = &spans.back()
                whole = span.count - span.count % self.length
                span.start, span.count = span.start + whole, span.count - whole
        return 1
