cimport cython
from libc.stdint cimport int64_t, uint64_t
from libcpp.atomic cimport atomic


cdef cppclass File:
    const char* path
    int descriptor  # -1 where it is opened for each read
    bint identified
    uint64_t device
    uint64_t inode
    uint64_t first_size
    int64_t modified_ns
    bint settled  # no other file can have been given that time
    uint64_t size  # of a mapped one, when we first saw it
    atomic[bint] listed  # among those that have been read since they were last checked
    File* next_listed

ctypedef File* FilePointer


@cython.final
cdef class OpenFile:
    cdef File file
    cdef bytes path
    cdef void* mapping

    cdef int keep_open(self, bint shuffled) except -1
    cdef int map_from(self, int descriptor) noexcept
    cdef int map(self) except -1
    cdef void note_size(self) noexcept


cdef int read_file(File*, uint64_t offset, uint64_t nbytes, char* target) noexcept nogil
cdef void request_file(File*, uint64_t offset, uint64_t nbytes) noexcept nogil
cdef void request_memory(char* start, uint64_t nbytes) noexcept nogil
cdef bint has_shrunk(File*) noexcept nogil
cdef int find_change(File*) noexcept nogil
