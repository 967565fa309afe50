cimport cython
from libc.stdint cimport int64_t, uint64_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from cudamem.io.descriptors cimport File, FilePointer, OpenFile
from cudamem.transfer.strided cimport Layout


cdef struct Part:  # a shard
    uint64_t start  # its first item, among all of the column's
    uint64_t end
    Layout* layout  # of the array; for a file, only its byte order
    bint in_memory
    bint on_disk
    File* file  # NULL for an array that maps none
    uint64_t offset
    uint64_t itemsize  # as stored
    int widen_from  # the size of a stored integer that becomes an int64, negative if signed; or 0


cdef cppclass Column:
    vector[Part] parts
    uint64_t itemsize  # as delivered
    atomic[FilePointer]* unchecked
    atomic[int64_t] unread  # bytes of the files that we have mapped, less those read since


cdef struct Span:  # consecutive items of a column, and where in a batch they go
    Column* column
    uint64_t start
    uint64_t count
    char* target

ctypedef vector[Span] Spans


@cython.final
cdef class Storage:
    cdef bint mappable
    cdef readonly bint on_disk
    cdef bint in_memory
    cdef bint can_be_freed
    cdef atomic[FilePointer] unchecked  # a list of the files read since `check_files`
    cdef dict files
    cdef dict byte_orders

    cdef OpenFile file_of(self, object shard)


@cython.final
cdef class OpenColumn:
    cdef Column column
    cdef Storage storage
    cdef list held

    cdef Part part_of(self, object shard, object dtype, bint scattered) except *


cdef int read_spans(Spans*, Part** culprit, bint past_cache) noexcept nogil
cdef void request_spans(Spans*) noexcept nogil
