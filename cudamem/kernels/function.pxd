from cudamem.driver.cuda cimport CUfunction
from cudamem.kernels.arguments cimport Signature
from cudamem.kernels.code cimport Code


cdef class Function:
    cdef CUfunction _handle
    cdef Code _code  # None once closed
    cdef str _name
    cdef Signature _signature
    cdef object __weakref__

    cdef Code code(self)


cdef Function new_function(CUfunction, Code code, str name, str symbol, tuple declared)
