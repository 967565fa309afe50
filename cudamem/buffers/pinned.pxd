from cudamem.buffers.base cimport Buffer
from cudamem.buffers.items cimport ItemType
from cudamem.memory.allocator.allocation cimport Backing


cdef class PinnedHostBuffer(Buffer):
    pass


cdef PinnedHostBuffer new_pinned(object shape, ItemType item)
cdef object as_requested(object array, object dtype, object copy)
cdef PinnedHostBuffer new_pinned_bytes(object nbytes, Backing backing)
