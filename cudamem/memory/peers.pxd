from cudamem.memory.allocator.allocation cimport Backing
from cudamem.memory.pool_base cimport Pool

cdef int granted_access(Pool pool, int ordinal) except -1
cdef bint is_peer_grant(Pool pool, int ordinal, int flags) except -1
cdef int wait_before_narrowing(Pool pool, int ordinal, int flags) except -1
cdef int grant_access(Pool pool, Backing, int ordinal, int flags) except -1
cdef bint open_to_peers(Pool pool) except -1
