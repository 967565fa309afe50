from libc.stdint cimport uint64_t

from cudamem.runtime.registry cimport Context

cdef void expect_capture() noexcept nogil
cdef void expect_instantiation() noexcept nogil
cdef bint is_capture_expected() noexcept nogil
cdef void end_expected_capture() noexcept nogil
cdef bint begin_context_event(Context*) noexcept nogil
cdef void end_context_event() noexcept nogil
cdef uint64_t possible_captures() noexcept nogil
cdef void rule_out_captures(Context*, uint64_t count) noexcept nogil
