from libc.stdint cimport uint64_t, uintptr_t

from cudamem.runtime.sync.registry cimport Context

cdef str cuda_python_type(object value)
cdef uintptr_t parse_handle(object handle, str name, str kind) except? 0
cdef int device_of_pointer(uint64_t address) except -2
cdef int device_of_range(uint64_t address, uint64_t nbytes) except -2
cdef uint64_t address_in(Context*, uint64_t address) except? 0
