cimport cython
from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from cudamem.io.descriptors cimport File, FilePointer, OpenFile
from cudamem.transfer.strided cimport Layout


cdef struct Part:  # a shard
    uint64_t end  # the row after its last
    uint64_t rows
    Layout* layout  # of the array; for a file, only its byte order
    bint in_memory
    File* file  # NULL for an array that maps none
    uint64_t offset
    uint64_t stride
    uint64_t row_bytes  # as stored
    int widen_from  # the size of a stored integer that becomes an int64, negative if signed; or 0


cdef cppclass Field:  # a column
    vector[Part] parts
    uint64_t row_bytes  # as delivered
    uint64_t itemsize


@cython.final
cdef class Storage:
    cdef vector[Field] fields
    cdef uint64_t rows
    cdef bint shuffled
    cdef bint mappable
    cdef bint on_disk
    cdef bint in_memory
    cdef bint can_be_freed
    cdef atomic[FilePointer] unchecked  # a list of the files read since `check_files`
    cdef dict files
    cdef list held

    cdef OpenFile file_of(self, object shard)
    cdef Part part_of(self, object column, object shard) except *


cdef Part* part_at(Field*, uint64_t row) noexcept nogil
cdef void note_read(Part*, atomic[FilePointer]* unchecked) noexcept nogil
cdef int check_map(Part*, uint64_t row, uint64_t nbytes, bint last) noexcept nogil
cdef int read_rows(Part*, uint64_t row, uint64_t skip, uint64_t nbytes, char* target) noexcept nogil
