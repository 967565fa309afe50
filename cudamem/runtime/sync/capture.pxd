from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.runtime.sync.registry cimport Context, SyncSet, Timeline

cdef CUresult timeline_of_handle(Context*, CUstream, Timeline** found) noexcept nogil
cdef CUresult notice_capture(Context*, CUstream) noexcept nogil
cdef void finish_capture(uint64_t capture_id) noexcept nogil
cdef uint64_t latest_capture() noexcept nogil
cdef void add_running_captures(Context*, CUstream, uint64_t after, SyncSet*) noexcept nogil
cdef void forget_destroyed_graphs() noexcept nogil
