from cudamem.memory.allocator.blocks cimport Arena, Block, RangeVisitor

cdef int owner_number(object name) except -1
cdef list owner_names
cdef void observe(Arena*, Block*, bint allocated) noexcept nogil
cdef void begin_trace(Arena*, const char* heading, bint gzipped) noexcept nogil
cdef void flush_trace(Arena*) noexcept nogil
cdef void list_ranges(Arena*, RangeVisitor, void* argument) noexcept nogil
cdef const char* find_fault(Arena*) noexcept nogil
