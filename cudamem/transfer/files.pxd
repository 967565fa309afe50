from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUresult
from cudamem.transfer.pipelined cimport Copy

# A reader's outcome is 0, an errno, or one of these.
cdef enum:
    CUT_SHORT = -1
    REPLACED = -2
    MODIFIED = -3

cdef int read_exactly(int descriptor, uint64_t offset, uint64_t nbytes, char* target) noexcept nogil
cdef void guard_maps() noexcept
cdef void guard_freed_memory() noexcept
cdef int read_guarded(void (*work)(void*) noexcept nogil, void* argument) noexcept nogil
cdef object reading_error(int outcome, object path)


cdef struct Extent:
    uint64_t end  # of its bytes, with all the extents laid end to end
    uint64_t nbytes
    uint64_t offset  # in the file
    uint64_t device


cdef cppclass FileUpload:
    Copy copy  # its layout gives the byte order, and without a descriptor it is the memory map
    int descriptor
    vector[Extent] extents
    uint64_t done  # bytes
    atomic[int] outcome  # of reading

cdef CUresult upload_next_part(FileUpload*) noexcept nogil
