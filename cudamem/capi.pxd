# The C API for Cython: `from cudamem.capi cimport ...`, with cudamem.get_include() on the C
# include path. cudamem.h describes each name.

from libc.stdint cimport uint32_t, uint64_t


cdef extern from "cudamem.h":
    enum:
        CUDAMEM_API_VERSION
        CUDAMEM_LASTING_STREAMS
        CUDAMEM_UNKNOWN_STREAMS
        CUDAMEM_SLABS
        CUDAMEM_MAY_WAIT
        CUDAMEM_SYNCHRONOUS
        CUDAMEM_NEVER_WAIT
        CUDAMEM_DECLINED

    ctypedef struct cudamem_client

    ctypedef struct cudamem_stats:
        uint64_t used_current
        uint64_t used_high
        uint64_t allocations
        uint64_t total_allocations
        uint64_t limit
        uint64_t pool_used_current
        uint64_t pool_reserved_current
        uint64_t pool_reserved_high
        uint64_t pool_max_size

    ctypedef struct cudamem_api:
        uint32_t version
        cudamem_client* (*open_client)(const char* owner, unsigned flags) except NULL
        int (*allocate)(cudamem_client*, void** ptr, size_t nbytes, int device,
                        void* stream) noexcept nogil
        int (*free)(cudamem_client*, void* ptr) noexcept nogil
        int (*record_stream)(cudamem_client*, void* ptr, void* stream) noexcept nogil
        int (*stats)(cudamem_client*, int device, cudamem_stats* stats) noexcept nogil
        int (*reset_peaks)(cudamem_client*, int device) noexcept nogil
        int (*set_limit)(cudamem_client*, int device, uint64_t nbytes) noexcept nogil
        int (*trim)(cudamem_client*, int device) noexcept nogil
        int (*upload)(cudamem_client*, void* target, const void* source, size_t nbytes, int device,
                      void* stream, int waiting) noexcept nogil
        int (*download)(cudamem_client*, void* target, const void* source, size_t nbytes,
                        int device, void* stream) noexcept nogil

    const cudamem_api* cudamem_import() except NULL
