from libc.stdint cimport uint64_t

from cudamem.runtime.timeline cimport Ticket, Tickets, Timeline


cdef struct Range:
    uint64_t low
    uint64_t high
    bint write

cdef void find_conflicts(Range, Timeline* ignored, Tickets* found) noexcept
cdef void note_use(Range, Ticket, Tickets* awaited) noexcept
cdef void forget_range(uint64_t low, uint64_t high, Tickets* found) noexcept
