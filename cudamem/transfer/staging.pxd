from libc.stdint cimport uint64_t
from libcpp.mutex cimport mutex

from cudamem.runtime.sync.registry cimport Context, SyncPoint, Timeline


cdef cppclass StagingBuffer:
    mutex lock
    uint64_t size
    char* memory
    Context* pinned_in
    int refusals  # requests to turn down before pinning, which was refused, is tried again
    uint64_t taken  # bytes at the start that queued uploads still read
    SyncPoint last_use  # holds a reference, unless its timeline is NULL

# Each gives a pinned staging buffer for `return_staging`, or NULL.
cdef StagingBuffer* main_staging(Context*) noexcept nogil
cdef StagingBuffer* try_side_staging(Context*, uint64_t size, Timeline* user) noexcept nogil
cdef StagingBuffer* stream_ordered_staging(Timeline*, int* number) noexcept nogil
cdef bint wait_for_own_side_staging(uint64_t size, Timeline* user) noexcept nogil
cdef void return_staging(StagingBuffer*, Timeline* user, bint fence_now) noexcept nogil

cdef enum:
    STREAM_ORDERED_BUFFERS = 4
    LARGEST_SIDE_BUFFER = 32 << 20
