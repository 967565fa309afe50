from libc.stdint cimport uint64_t

from cudamem.runtime.timeline cimport Ticket, Tickets, Timeline


cdef struct Range:
    uint64_t low
    uint64_t high
    bint write

cdef struct Use:
    Ticket ticket
    bint write
    uint64_t inherited  # the last epoch at which it took the place of another timeline's use

# Changes whenever anything but the epoch of a sole use does.
cdef uint64_t generation

cdef void find_conflicts(Range, Timeline* ignored, Tickets* found) noexcept
cdef void find_inherited(Range, Timeline*, Tickets* found) noexcept
cdef Use* note_use(Range, Ticket, Tickets* awaited) noexcept
cdef void forget_range(uint64_t low, uint64_t high, Tickets* found) noexcept
