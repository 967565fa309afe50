from cudamem.runtime.sync.registry cimport SyncSet


cdef enum WaitPolicy:
    NO_WAIT  # in a destructor or an allocation: no call that concerns the whole device
    IF_IDLE  # such calls if the device proves idle, so that they do not wait
    SYNCHRONIZED  # the device has just been synchronised
    WAIT  # wait for whatever it takes

ctypedef void (*Chore)(WaitPolicy) noexcept

cdef int defer(SyncSet*, object keep, object action, bint stalls) except -1
cdef void bound_backlog() noexcept
cdef void release_due(WaitPolicy) noexcept
cdef void add_chore(Chore) noexcept
cdef void housekeeping(WaitPolicy) noexcept
