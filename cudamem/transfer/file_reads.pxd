from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUresult
from cudamem.transfer.casts cimport FloatType
from cudamem.transfer.direct_reads cimport Window
from cudamem.transfer.pipelined cimport Copy


cdef struct Extent:  # its sizes count the target's bytes, which a cast makes differ from the file's
    uint64_t end  # with all the extents laid end to end
    uint64_t nbytes
    uint64_t offset  # in the file
    uint64_t target  # an address


cdef struct Scratch:  # the memory that one thread reads through
    char* uncast
    Window window


cdef cppclass FileRead:
    Copy copy  # its layout gives the byte order, and without a descriptor it is the memory map
    int descriptor
    vector[Extent] extents
    FloatType stored  # for a read without a cast, both are one byte long
    FloatType wanted
    bint casts
    bint direct  # whether O_DIRECT may be used; after `start_reading`, whether it is
    uint64_t done  # bytes
    atomic[int] outcome  # of reading
    mutex lock
    vector[Scratch] idle  # guarded by `lock`

# Between these two, call one of the others until `done` reaches the end of the extents.
cdef void start_reading(FileRead*) noexcept nogil
cdef void finish_reading(FileRead*) noexcept nogil
cdef CUresult upload_next_part(FileRead*) noexcept nogil
cdef void read_next_part_to_host(FileRead*) noexcept nogil
