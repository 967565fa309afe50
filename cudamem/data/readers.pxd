from libc.stdint cimport uint64_t

from cudamem.data.storage cimport Spans


cdef class Reader:
    cdef readonly uint64_t most_spans  # in one row

    cdef uint64_t locate(self, uint64_t row, uint64_t most, Spans* spans) noexcept nogil


cdef inline void locate_all(Reader reader, uint64_t row, uint64_t count,
                            Spans* spans) noexcept nogil:
    cdef uint64_t end = row + count
    while row < end:
        row += reader.locate(row, end - row, spans)
