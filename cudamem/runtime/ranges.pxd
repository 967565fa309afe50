from libc.stdint cimport uint64_t
from libcpp.vector cimport vector


cdef extern from "cudamem/ranges.hpp" namespace "cudamem" nogil:
    Range* range_at[Range](vector[Range]& ranges, uint64_t position)
