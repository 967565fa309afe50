from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.runtime.registry cimport Context

cdef CUresult add_witness(Context*, CUstream capturing, uint64_t capture_id) noexcept nogil
cdef bint capture_is_running(uint64_t capture_id) noexcept nogil
cdef bint any_capture_running() noexcept nogil
cdef void dismiss_witnesses() noexcept nogil
cdef void drop_spare_witnesses() noexcept nogil

cdef void announce_capture() noexcept nogil
cdef void retract_capture() noexcept nogil
cdef bint begin_context_wait() noexcept nogil
cdef void end_context_wait() noexcept nogil
