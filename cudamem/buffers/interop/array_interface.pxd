from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport Buffer
from cudamem.runtime.stream cimport Stream

cdef dict export_interface(Buffer buf, Stream stream, uint64_t address)
cdef bint import_gpu_array(Buffer target, object source, object stream, bint strict) except -1
