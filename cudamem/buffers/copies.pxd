from cudamem.buffers.base cimport Buffer

cdef object host_array(object source)
cdef object require_host_array(object source)
cdef int copy_any(Buffer buf, object other, bint into_buf, object stream, bint blocking) except -1
cdef int copy_array(Buffer buf, object array, bint upload, object stream, bint blocking,
                    bint matches) except -1
