# Every call from a layer to one above it. The module named beside each sets it as it is imported.

from cudamem.runtime.sync.registry cimport Context
from cudamem.runtime.sync.release_queue cimport WaitPolicy


cdef struct Upcalls:
    void (*join_copy_helpers)() noexcept nogil  # transfer/stream_ordered
    void (*trim_pools)(WaitPolicy) noexcept  # memory/reclaim
    int (*stop_pools)(Context* dead) except -1  # memory/pool
    object (*new_buffer)(object, object, object, int backing, int owner_id)  # buffers/device
    int (*rebind_clients)() except -1  # adapters/client

cdef Upcalls upcalls

# These two import their module when they are first called.
cdef object export_buffer(object buf)
cdef int empty_library_caches() except -1

cdef int notice_libraries() except -1
cdef void housekeeping(WaitPolicy) noexcept
cdef int after_reset(Context* dead) except -1
cdef int pools_changed() except -1
