cimport cython
from libc.stdint cimport uint64_t

from cudamem.adapters.accounts cimport Account
from cudamem.driver.cuda cimport CUstream


cdef class Allocation:
    cdef Account* account
    cdef readonly uint64_t ptr
    cdef readonly uint64_t size
    cdef readonly int device


@cython.final
cdef class Client:
    cdef Account* account
    cdef dict chosen  # ordinal: the pool to use there in place of the default one
    cdef public object peers  # (device, peer) pairs to grant; None for a library that tells of none
    cdef list pools  # in use, by ordinal; None until the driver is loaded

    cdef int lend(self, Allocation into, uint64_t nbytes, int device, CUstream) except -1
