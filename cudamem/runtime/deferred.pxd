from cudamem.runtime.timeline cimport Tickets


cdef enum Patience:
    NEVER  # in a destructor or an allocation: no call that concerns the whole device
    POLL  # such calls if the device proves idle, so that they do not wait
    IDLE  # the device has just been synchronised
    WAIT  # wait for whatever it takes

ctypedef void (*Chore)(Patience) noexcept

cdef int defer(Tickets*, object keep, object action, bint stalls) except -1
cdef void bound_backlog() noexcept
cdef void reap(Patience) noexcept
cdef void add_chore(Chore) noexcept
cdef void tidy(Patience) noexcept
