from cudamem.runtime.timeline cimport Tickets


cdef enum Patience:
    POLL  # never wait
    IDLE  # the device has just been synchronised
    WAIT  # wait for whatever it takes

ctypedef void (*Chore)(Patience) noexcept

cdef int defer(Tickets*, object keep, object action, bint stalls) except -1
cdef void reap(Patience) noexcept
cdef void add_chore(Chore) noexcept
cdef void tidy(Patience) noexcept
