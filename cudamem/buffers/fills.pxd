from cudamem.buffers.base cimport Buffer

# `first_contents` says that the buffer was made for this fill.
cdef int fill_items(Buffer buf, bytes item, stream, bint first_contents) except -1
cdef int fill_bytes(Buffer buf, unsigned char byte, stream, bint first_contents) except -1
