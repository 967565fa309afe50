from cudamem.memory.pool_base cimport Pool


cdef int share_pool(Pool pool) except -1
