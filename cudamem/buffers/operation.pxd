from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport Buffer
from cudamem.buffers.ledger cimport Range
from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.timeline cimport Ticket, Tickets, Timeline


cdef cppclass Operation:
    PyObject* stream  # these are borrowed from the caller
    PyObject* roots[2]
    int root_count
    Range ranges[2]
    int range_count
    uint64_t nbytes
    CUstream handle
    Timeline* timeline
    Tickets awaited
    Ticket done  # no timeline until it has started
    bint pushed

# begin, then in a try: use..., and without the GIL start, the driver calls, stop; finally end.
cdef Stream choose_stream(Buffer buf, object stream)
cdef int begin(Operation*, Stream stream, uint64_t nbytes) except -1
cdef int use(Operation*, Buffer buf, bint write) except -1
cdef void use_range(Operation*, Range) noexcept
cdef CUresult start(Operation*) noexcept nogil
cdef void stop(Operation*) noexcept nogil
cdef void end(Operation*) noexcept

cdef void follow_consumers(Operation*, Buffer buf) noexcept
cdef int hand_over(Buffer buf, Stream stream, bint write) except -1
cdef int host_access(Range) except -1
cdef int refuse_capture(str what) except -1
