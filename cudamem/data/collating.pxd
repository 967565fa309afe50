from libc.stdint cimport uint64_t

from cudamem.data.readers cimport Reader
from cudamem.data.storage cimport Part, Spans

cdef enum:
    MOST_ARRAYS = 4


cdef struct Share:  # what one collator makes of one batch
    uint64_t first  # row
    uint64_t count
    uint64_t units  # of work: rows, or the items of rows that are large
    uint64_t piece  # units that a thread takes at a time
    uint64_t width
    bint past_cache  # how rows that need no further work are written
    char* targets[MOST_ARRAYS]


cdef class Collator:
    cdef Reader reader

    cdef list lay_out(self, Share*)
    cdef int fill(self, Share*, uint64_t start, uint64_t end, Spans*, Part**) noexcept nogil
    cdef object finish(self, Share*)
