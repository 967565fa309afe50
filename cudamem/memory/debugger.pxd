cimport cython
from libc.stdint cimport uint64_t

from cudamem.runtime.stream cimport Stream


cdef enum:
    GUARD = 256


@cython.final
cdef class Debugger:
    cdef Stream stream  # for inspections, which must not wait for the user's work
    cdef dict live  # address: (nbytes, origin, guarded)

    cdef int prepare(self, uint64_t address, uint64_t nbytes, Stream stream) except -1
    cdef int add(self, uint64_t address, uint64_t nbytes, Stream stream, bint guarded) except -1
    cdef int rearm(self) except -1
    cdef str inspect(self, uint64_t address, bint freeing)
