"""Orders: the row at each position, found with no state, so that any position can come first.

Saved loader states are positions in these, so their values must never change.
"""

cimport cython
from libc.stdint cimport int64_t

from cudamem.data.shuffle cimport Shuffle, epoch_key, random_at, set_shuffle, shuffled, uint128
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime

from math import gcd


cdef class Order:
    """`length` positions, each with a row. This class has them in order."""

    def __cinit__(self, uint64_t length, *_):
        cdef RuntimeLock _runtime = lock_runtime()
        self.length = length

    cdef uint64_t run_at(self, uint64_t position, uint64_t* row) noexcept nogil:
        """Set `row`, and return how many consecutive rows are known to start there."""
        row[0] = position
        return self.length - position

    def rows(self, uint64_t first, uint64_t count):
        """Return the rows at `count` positions from `first`."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t position, row = 0
        if not first <= first + count <= self.length:
            raise IndexError(f"an order of {self.length} has no position {first + count - 1}")
        found = []
        for position in range(first, first + count):
            self.run_at(position, &row)
            found.append(row)
        return found


@cython.final
cdef class Sliced(Order):
    """Every `step`th row from `start`."""

    cdef int64_t start, step

    def __cinit__(self, length, int64_t start, int64_t step):
        cdef RuntimeLock _runtime = lock_runtime()
        self.start, self.step = start, step

    cdef uint64_t run_at(self, uint64_t position, uint64_t* row) noexcept nogil:
        row[0] = self.start + <int64_t>position * self.step
        return self.length - position if self.step == 1 else 1


@cython.final
cdef class Listed(Order):
    """The rows that an array names."""

    cdef const int64_t[::1] indices

    def __cinit__(self, length, const int64_t[::1] indices not None):
        cdef RuntimeLock _runtime = lock_runtime()
        self.indices = indices

    @cython.boundscheck(False)
    @cython.initializedcheck(False)
    cdef uint64_t run_at(self, uint64_t position, uint64_t* row) noexcept nogil:
        row[0] = self.indices[position]
        return 1


@cython.final
cdef class Shuffled(Order):
    """Each row once, anywhere."""

    cdef Shuffle shuffle

    def __cinit__(self, length, uint64_t seed, uint64_t epoch):
        cdef RuntimeLock _runtime = lock_runtime()
        set_shuffle(&self.shuffle, self.length, epoch_key(seed, epoch))

    cdef uint64_t run_at(self, uint64_t position, uint64_t* row) noexcept nogil:
        row[0] = shuffled(&self.shuffle, position)
        return 1


@cython.final
cdef class Drawn(Order):
    """Rows drawn with replacement. `totals` is the running sum of their weights, and ends at 1."""

    cdef const double[::1] totals
    cdef uint64_t key

    def __cinit__(self, length, uint64_t seed, uint64_t epoch, const double[::1] totals not None):
        cdef RuntimeLock _runtime = lock_runtime()
        self.totals, self.key = totals, epoch_key(seed, epoch)

    @cython.boundscheck(False)
    @cython.initializedcheck(False)
    cdef uint64_t run_at(self, uint64_t position, uint64_t* row) noexcept nogil:
        cdef double point = <double>(random_at(self.key, position) >> 11) / <double>(1ULL << 53)
        cdef uint64_t low = 0, high = self.length - 1, middle
        while low < high:
            middle = (low + high) // 2
            if self.totals[middle] <= point:
                low = middle + 1
            else:
                high = middle
        row[0] = low
        return 1


@cython.final
cdef class Blocks(Order):
    """Each row once, in windows that hold one block of consecutive rows from each lane.

    The lanes are equal stretches of the rows, so a window is an even sample of sorted data. Each
    is a ring, cut into blocks from a random start. What is left of the lanes makes the last window.
    A window's rows are `mixed`, or else come block after block, which is how to read them.
    """

    cdef uint64_t key, lanes, block, whole_windows, stride
    cdef bint mixed

    def __cinit__(self, length, uint64_t seed, uint64_t epoch, uint64_t lanes, uint64_t block,
                  bint mixed):
        cdef RuntimeLock _runtime = lock_runtime()
        self.key, self.lanes, self.block, self.mixed = epoch_key(seed, epoch), lanes, block, mixed
        self.whole_windows = length // (<object>lanes * block)
        # Stepping by the golden ratio keeps successive windows far apart within each lane.
        self.stride = <object>self.whole_windows * 618 // 1000 + 1
        while self.whole_windows and gcd(self.stride, self.whole_windows) > 1:
            self.stride += 1

    cdef uint64_t run_at(self, uint64_t position, uint64_t* row) noexcept nogil:
        cdef uint64_t lanes = self.lanes, full = lanes * self.block
        cdef uint64_t window = position // full, place = position % full
        cdef uint64_t size = min(full, self.length - window * full), lane, index, run = 1
        cdef Shuffle shuffle
        if self.mixed:
            set_shuffle(&shuffle, size, random_at(self.key, lanes + window))
            place = shuffled(&shuffle, place)
            lane, index = place % lanes, place // lanes
        else:
            lane = _share_at(size, lanes, place)
            index = place - _share_start(size, lanes, lane)
            run = _share_start(size, lanes, lane + 1) - place
        if window < self.whole_windows:
            window = <uint64_t>(<uint128>window * self.stride % self.whole_windows)
        cdef uint64_t start = _share_start(self.length, lanes, lane)
        cdef uint64_t ring = _share_start(self.length, lanes, lane + 1) - start
        index = (random_at(self.key, lane) % ring + window * self.block + index) % ring
        row[0] = start + index
        return min(run, ring - index)


cdef inline uint64_t _share_start(uint64_t total, uint64_t shares, uint64_t share) noexcept nogil:
    """Where a share begins, when the first ones are longer by one."""
    return share * (total // shares) + min(share, total % shares)


cdef inline uint64_t _share_at(uint64_t total, uint64_t shares, uint64_t place) noexcept nogil:
    cdef uint64_t size = total // shares, longer = total % shares
    return place // (size + 1) if place < longer * (size + 1) else (place - longer) // size
