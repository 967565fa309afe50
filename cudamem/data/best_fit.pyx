"""Planning which documents share a row, by best fit, longest first.

Neighbours are packed first, so that a row's documents lie close together in storage. Those that
found no full row there are then packed all together. Saved loader states depend on the result.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cython.operator cimport dereference
from libc.stdint cimport int64_t
from libcpp.algorithm cimport sort
from libcpp.map cimport map
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime

import numpy as np

cdef enum:
    NEIGHBOURHOOD = 256  # rows
    FULL = 256  # a row counts as full with one part in this many left

ctypedef pair[int64_t, int64_t] Item  # the room that it leaves in an empty row, and its document


cdef struct Bin:
    int64_t room
    int64_t alike  # the next bin with the same room, or -1


cdef int _fit(vector[Item]& items, int64_t length, vector[Bin]& bins,
              int64_t* bin_of) except -1 nogil:
    """Put each item into the fullest new bin that has room for it."""
    cdef map[int64_t, int64_t] by_room
    cdef map[int64_t, int64_t].iterator found
    cdef int64_t size, number
    sort(items.begin(), items.end())
    for item in items:
        size = length - item.first
        found = by_room.lower_bound(size)
        if found == by_room.end():
            number = bins.size()
            bins.push_back(Bin(length, -1))
        else:
            number = dereference(found).second
            dereference(found).second = bins[number].alike
            if bins[number].alike < 0:
                by_room.erase(found)
        bin_of[item.second] = number
        bins[number].room -= size
        if bins[number].room:
            found = by_room.insert(Item(bins[number].room, -1)).first
            bins[number].alike = dereference(found).second
            dereference(found).second = number
    return 0


@cython.boundscheck(False)
cdef int64_t _assign(const int64_t[::1] lengths, int64_t length, int64_t* bin_of) except -1:
    """Give a bin to each document's part that does not fill rows. Returns the number of bins."""
    cdef vector[Item] items, left_over
    cdef vector[Bin] bins
    cdef int64_t document = 0, tokens, size
    while document < lengths.shape[0]:
        PyErr_CheckSignals()
        with nogil:
            items.clear()
            tokens = 0
            while document < lengths.shape[0] and tokens < NEIGHBOURHOOD * length:
                size = lengths[document] % length
                if size:
                    items.push_back(Item(length - size, document))
                tokens += size
                document += 1
            _fit(items, length, bins, bin_of)
            for item in items:
                if bins[bin_of[item.second]].room > length // FULL:
                    left_over.push_back(item)
    with nogil:
        _fit(left_over, length, bins, bin_of)
    return bins.size()


@cython.boundscheck(False)
def best_fit(const int64_t[::1] lengths not None, int64_t length):
    """Return `members`, `firsts` and `row_starts`, for bins in the order of their first documents.

    Bin b holds `members[firsts[b]:firsts[b + 1]]`, and begins at row `row_starts[b]`. A member
    is what a document has beyond whole rows. Those rows are a bin of their own, of `~document`.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    cdef vector[int64_t] bin_of = vector[int64_t](lengths.shape[0], -1), renamed, sizes, rows
    cdef int64_t document, number, bins = 0
    renamed.resize(_assign(lengths, length, bin_of.data()), -1)
    for document in range(lengths.shape[0]):
        if lengths[document] >= length:
            sizes.push_back(1)
            rows.push_back(lengths[document] // length)
        if bin_of[document] >= 0:
            if renamed[bin_of[document]] < 0:
                renamed[bin_of[document]] = sizes.size()
                sizes.push_back(0)
                rows.push_back(1)
            sizes[renamed[bin_of[document]]] += 1

    firsts, row_starts = _running_sum(sizes), _running_sum(rows)
    members = np.empty(firsts[-1], np.int64)
    cdef int64_t[::1] placed = members, filled = firsts.copy()
    for document in range(lengths.shape[0]):
        if lengths[document] >= length:
            placed[filled[bins]] = ~document
            bins += 1
        if bin_of[document] >= 0:
            number = renamed[bin_of[document]]
            placed[filled[number]] = document
            filled[number] += 1
            bins = max(bins, number + 1)
    return members, firsts, row_starts


cdef object _running_sum(vector[int64_t]& values):
    sums = np.zeros(values.size() + 1, np.int64)
    cdef int64_t[::1] view = sums
    cdef size_t index
    for index in range(values.size()):
        view[index + 1] = view[index] + values[index]
    return sums
