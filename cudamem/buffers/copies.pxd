from cudamem.buffers.base cimport Buffer
from cudamem.buffers.host cimport HostSide

cdef int copy_any(Buffer buf, object other, bint into_buf, object stream, bint blocking) except -1
cdef int copy_host(Buffer buf, HostSide host, bint upload, object stream, bint blocking,
                   bint fresh) except -1
cdef int upload_to_new(Buffer buf, HostSide host, bint blocking) except -1
