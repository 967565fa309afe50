from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUstream
from cudamem.runtime.sync.registry cimport Timeline
from cudamem.runtime.threads cimport Task
from cudamem.transfer.strided cimport Layout


cdef cppclass Lane:  # the way from one device
    Timeline* timeline
    CUstream stream
    uint64_t scratch  # two pieces of its memory, if any of its arrays is strided
    mutex queueing  # keeps one thread's uses of the scratch together in the stream


cdef cppclass Source:
    uint64_t end  # its offset in the file, plus its size
    Layout layout
    Lane* lane  # NULL for host memory
    vector[char] mask  # of one item's bytes, with 0 for its padding; empty if it has none


cdef cppclass FileWrite:
    int descriptor
    vector[Source] sources  # none is empty
    uint64_t piece  # bytes
    char* staging  # a piece for each thread, aligned for direct I/O
    int threads  # with one, the file is written from start to end
    Task task
    atomic[int] started  # threads
    atomic[uint64_t] claimed  # bytes
    atomic[bint] stopped
    atomic[int] outcome  # as a reader's
    atomic[int] status  # the driver's

cdef int reserve(int descriptor, uint64_t nbytes) noexcept nogil
cdef void start_write(FileWrite*) noexcept
cdef bint write_for(FileWrite*, double duration) noexcept nogil
cdef void finish_write(FileWrite*) noexcept nogil
