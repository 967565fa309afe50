# Calling a class through `type.__call__` packs its arguments into a tuple and a dict, which takes
# longer than allocating does. These let a class answer the call itself. Subclasses do not inherit
# that, so they go through `__init__` as usual.

from cpython.object cimport PyObject

ctypedef object (*Vectorcall)(object, PyObject* const*, size_t, PyObject*)


cdef extern from "Python.h":
    ctypedef void* vectorcallfunc
    ctypedef struct TypeObject "PyTypeObject":
        vectorcallfunc tp_vectorcall

    Py_ssize_t PyVectorcall_NARGS(size_t)
    object forward_call "PyObject_Vectorcall" (object, PyObject* const*, size_t, PyObject*)


cdef inline bint single_argument(size_t count, PyObject* names) noexcept:
    return names == NULL and PyVectorcall_NARGS(count) == 1


cdef inline void call_directly(type cls, Vectorcall function) noexcept:
    (<TypeObject*>cls).tp_vectorcall = <vectorcallfunc>function
