from libc.stdint cimport uint64_t

from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.sync.registry cimport Context, SyncSet

cdef int free_later(SyncSet*, DeviceState device, uint64_t address) except -1
cdef int free_managed_later(SyncSet*, DeviceState, uint64_t address, uint64_t nbytes) except -1
cdef void limit_managed_backlog() noexcept
cdef int unpin_later(SyncSet*, Context*, uint64_t address, uint64_t nbytes, array) except -1
