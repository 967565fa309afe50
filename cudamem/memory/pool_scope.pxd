from libcpp.atomic cimport atomic

from cudamem.memory.allocator.allocation cimport Backing
from cudamem.memory.allocator.blocks cimport Arena


cdef struct ScopedArena:
    Arena* arena  # a new reference; NULL if the thread has no scope on the device
    Backing backing
    bint open_to_peers  # every other device can reach its pages

cdef atomic[size_t] open_scopes  # of all threads, so that a program with none looks for none

cdef object scoped_pool(int ordinal)
cdef ScopedArena scoped_arena(int ordinal) noexcept nogil
cdef void end_scopes(Arena*) noexcept
