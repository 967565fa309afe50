from cudamem.buffers.base cimport Buffer
from cudamem.runtime.stream cimport Stream

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_HOST = 3
    DL_CUDA_MANAGED = 13

cdef tuple dlpack_device(Buffer buf)
cdef object export_dlpack(Buffer buf, stream, max_version, dl_device, copy)
cdef bint dlpack_is_on_gpu(object source) except -1
cdef int import_dlpack(Buffer target, object source, object stream, bint strict) except -1
cdef object cpu_array(object source)
cdef Stream stream_on(int ordinal, object stream, bint strict)
cdef int finish_import(Buffer target, Stream stream, object owner) except -1
