from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.driver.guards cimport ScopeGuard
from cudamem.runtime.sync.registry cimport Context

cdef CUresult add_probe(Context*, CUstream capturing, uint64_t capture_id) noexcept nogil
cdef bint capture_is_running(uint64_t capture_id) noexcept nogil
cdef bint any_capture_running() noexcept nogil
cdef void release_ended_probes() noexcept nogil
cdef void drop_spare_probes() noexcept nogil

cdef void announce_capture() noexcept nogil
cdef void retract_capture() noexcept nogil
cdef ScopeGuard allow_context_wait() noexcept nogil


cdef void expect_instantiation() noexcept nogil
cdef bint is_capture_expected() noexcept nogil
cdef ScopeGuard allow_context_event(Context*) noexcept nogil
cdef uint64_t possible_captures() noexcept nogil
cdef void rule_out_captures(Context*, uint64_t count) noexcept nogil
