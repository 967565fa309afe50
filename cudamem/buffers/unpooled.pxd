from cudamem.buffers.base cimport Buffer
from cudamem.runtime.stream cimport Stream

cdef int allocate_unpooled(Buffer buf, Stream stream) except -1
cdef int adopt_allocation(Buffer buf, Stream stream) except -1
cdef object detach_allocation(Buffer buf)
