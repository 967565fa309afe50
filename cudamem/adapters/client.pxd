cimport cython
from libc.stdint cimport uint64_t

from cudamem.adapters.native_client cimport NativeClient
from cudamem.driver.cuda cimport CUstream


cdef class ClientMemory:
    cdef NativeClient* native
    cdef readonly uint64_t ptr
    cdef readonly uint64_t size
    cdef readonly int device


@cython.final
cdef class Client:
    cdef NativeClient* native
    cdef dict chosen  # ordinal: the pool to use there in place of the default one
    cdef public object peers  # (device, peer) pairs to grant; None for a library that tells of none
    cdef list pools  # in use, by ordinal; None until the driver is loaded

    cdef int allocate_into(self, ClientMemory into, uint64_t nbytes, int device, CUstream) except -1
