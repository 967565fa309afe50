from libc.stdint cimport uint64_t

from cudamem.runtime.sync.registry cimport Context, SyncSet


cdef enum WaitPolicy:  # what a caller allows of the driver calls that wait for the whole device
    NO_WAIT  # none: it is a destructor or an allocation
    IF_SURELY_IDLE  # those that certainly will not wait
    IF_IDLE  # also where other libraries' streams cannot be asked: a wait is better than a leak
    SYNCHRONIZED  # any, since the device has just been synchronised
    WAIT  # any, and waiting for queued work too


cdef enum ReleaseCondition:  # what a release needs, besides its work having finished
    NOTHING_MORE
    NO_CAPTURE  # it could ruin one
    DEVICE_IDLE  # the driver waits for the whole device
    NEXT_HOUSEKEEPING  # it is tried again at each housekeeping, until `run` returns True


cdef class Release:
    cdef SyncSet work
    cdef ReleaseCondition condition
    cdef uint64_t weight  # the bytes that it counts for in the backlog
    cdef object keep
    cdef size_t _unfinished  # points of `work`
    cdef uint64_t _unfenceable_round

    cdef bint run(self) except -1


cdef void defer(Release item, SyncSet* work) noexcept
cdef int keep_until(object keep, SyncSet* work) except -1
cdef void release_due(WaitPolicy) noexcept
cdef void retry_releases() noexcept
cdef void limit_backlog() noexcept
cdef void limit_unfenceable_releases() noexcept
cdef bint any_release_queued() noexcept nogil
cdef void wait_for_queued_work() noexcept nogil
cdef void wait_for_borrowed_contexts(Context* primary) noexcept nogil
