from cudamem.buffers.base cimport Buffer
from cudamem.buffers.host cimport HostSide
from cudamem.transfer.route cimport CopyRequest

cdef int copy_any(Buffer buf, object other, bint into_buf, object stream, bint blocking) except -1
cdef int copy_host(Buffer buf, HostSide host, object stream, CopyRequest) except -1
