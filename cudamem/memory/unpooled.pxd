from cudamem.memory.resource cimport Resource

cdef Resource unpooled_memory  # one cuMemAlloc each
cdef Resource managed_memory
cdef Resource write_combined_memory
cdef Resource registered_memory  # a host array that is pinned where it is
cdef Resource borrowed_memory  # somebody else's, which is never freed
