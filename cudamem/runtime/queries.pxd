from libc.stdint cimport uint64_t

from cudamem.runtime.sync.registry cimport Context

cdef int describe_device(Context*, int ordinal) except -1
cdef str device_name(Context*)
cdef str device_uuid(Context*)
cdef object device_attribute(Context*, object attribute)
cdef object context_flags(Context*)
cdef int set_context_flags(Context*, object flags) except -1
cdef tuple device_memory(Context*)
cdef int device_of_pointer(uint64_t address) except -2
cdef int device_of_range(uint64_t address, uint64_t nbytes) except -2
