# The shuffle, computed for one index at a time. Saved loader states depend on every bit of it.

from libc.stdint cimport uint64_t


cdef extern from *:
    ctypedef unsigned long long uint128 "unsigned __int128"


cdef struct Shuffle:
    uint64_t rows
    int rounds
    int low_bits
    uint64_t low_mask
    uint64_t high_mask
    uint64_t keys[16]


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    # SplitMix64's finaliser.
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef inline uint64_t random_at(uint64_t key, uint64_t index) noexcept nogil:
    """A number of the SplitMix64 sequence that starts from `key`."""
    return scramble(key + (index + 1) * 0x9E3779B97F4A7C15ULL)


cdef inline uint64_t epoch_key(uint64_t seed, uint64_t epoch) noexcept nogil:
    return scramble(random_at(seed, 0) + epoch)


cdef inline void set_shuffle(Shuffle* order, uint64_t rows, uint64_t key) noexcept nogil:
    cdef uint64_t one = 1
    cdef int bits = 6, index
    while one << bits < rows:
        bits += 1
    order.rows = rows
    order.rounds = 16 if bits < 14 else 8  # narrow halves mix slowly
    order.low_bits = bits // 2
    order.low_mask = (one << bits // 2) - 1
    order.high_mask = (one << bits - bits // 2) - 1
    for index in range(order.rounds):
        order.keys[index] = random_at(key, index)


cdef inline uint64_t shuffled(Shuffle* order, uint64_t position) noexcept nogil:
    """The row at a position, which is less than the number of rows.

    A Feistel network permutes the next power of two, again and again until it gives a real row.
    """
    cdef uint64_t row = position, low, high
    cdef int index
    while True:
        low, high = row & order.low_mask, row >> order.low_bits
        for index in range(0, order.rounds, 2):
            high = (high + scramble(low ^ order.keys[index])) & order.high_mask
            low = (low + scramble(high ^ order.keys[index + 1])) & order.low_mask
        row = high << order.low_bits | low
        if row < order.rows:
            return row
