from cudamem.buffers.base cimport Buffer

cdef int fill_bytes(Buffer buf, unsigned char byte, object stream, bint fresh) except -1
cdef int fill_items(Buffer buf, bytes item, object stream, bint fresh) except -1
