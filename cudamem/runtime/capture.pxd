from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.runtime.timeline cimport Context, Tickets, Timeline

cdef CUresult timeline_in_hand(Context*, CUstream, Timeline** found) noexcept nogil
cdef void finish_capture(uint64_t capture_id) noexcept nogil
cdef uint64_t latest_capture() noexcept nogil
cdef void add_running_captures(Context*, CUstream, uint64_t after, Tickets*) noexcept nogil
