from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.runtime.timeline cimport Context, Tickets, Timeline

cdef CUresult capture_timeline(Context*, CUstream, Timeline** found) noexcept nogil
cdef CUresult timeline_in_hand(Context*, CUstream, Timeline** found) noexcept nogil
cdef void add_running_captures(Context*, CUstream, Tickets*) noexcept nogil
