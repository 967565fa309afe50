from libc.stdint cimport uint64_t

from cudamem.runtime.sync.registry cimport Context, SyncSet, Timeline, release_timeline


cdef enum Backing:
    PAGES
    SLABS
    WHOLE_SLABS  # never split, since a legacy IPC handle stands for a slab's start
    SHARED_SLABS  # of pinned memory that a fork shares and does not copy, like cuMemHostAlloc's
    UNFORKED_SLABS  # of pinned memory that a fork lacks; it has huge pages, which shared cannot
    BACKING_COUNT


# One piece of memory that has been handed out, to a buffer or to a native client.
cdef cppclass Allocation:
    # What the caller asks for.
    uint64_t nbytes
    Backing backing  # which a pool changes to the one that it used
    int owner_id  # its number, for statistics
    unsigned flags  # the driver's, for memory from no pool
    Timeline* timeline  # of the allocation stream, with a reference; NULL for most host memory

    # What the resource answers.
    uint64_t address
    void* block  # if it is from a pool
    Context* context  # whose reset destroys it; NULL if `timeline` or the pool tells
    uint64_t ready_epoch  # of `timeline`: the work that every first use must follow

    # Who may be using it.
    bint on_allocation_stream
    bint on_unknown_streams  # it was exported
    SyncSet recorded  # other streams, oldest first; only the timelines count

# Given the timeline that a stream had, a new reference to the one that it has now. NULL if its
# handle may be dead, or is not worth asking about.
ctypedef Timeline* (*FollowStream)(void* holder, Timeline* known) noexcept nogil

cdef void add_recorded_stream(Allocation*, Timeline*) noexcept nogil
cdef void add_recorded_work(Allocation*, FollowStream, void* holder, SyncSet* work) noexcept nogil
cdef void add_stream_work(Allocation*, FollowStream, void* holder, SyncSet* work) noexcept nogil


cdef inline bint has_other_users(Allocation* allocation) noexcept nogil:
    return allocation.on_unknown_streams or not allocation.recorded.empty()


cdef inline void forget_users(Allocation* allocation) noexcept nogil:
    release_timeline(allocation.timeline)
    allocation.timeline = NULL
    allocation.recorded.clear()
