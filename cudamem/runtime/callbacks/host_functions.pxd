from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUresult, CUstream

cdef void expect_host_call(uint64_t token) noexcept
cdef CUresult queue_host_call(CUstream, uint64_t token, bint spin) noexcept nogil
