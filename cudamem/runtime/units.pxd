# Bytes and seconds.

from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from libc.stdint cimport uint64_t

cdef enum:
    KIB = 1 << 10
    MIB = 1 << 20
    HUGE_PAGE = 2 * MIB
    SMALL_PAGE = 4 * KIB
    ALIGNMENT = 512  # as textures need, and CuPy's and PyTorch's own pools give


cdef inline uint64_t round_up(uint64_t size, uint64_t unit) noexcept nogil:
    return (size + unit - 1) // unit * unit


cdef inline double seconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9
