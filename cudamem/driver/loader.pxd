from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult, DriverTable

# Every entry is callable at all times. It gives an error before `load`, in a forked child, and
# where the driver lacks the function.
cdef DriverTable cu
cdef bint loaded
cdef bint forked
cdef int version

cdef int load() except -1
cdef int fail(CUresult status, const char* action) except -1
cdef void warn(CUresult status, const char* action) noexcept


cdef inline int require_driver() except -1:
    return 0 if loaded else load()


cdef inline int check(CUresult status, const char* action) except -1:
    return 0 if status == CUDA_SUCCESS else fail(status, action)
