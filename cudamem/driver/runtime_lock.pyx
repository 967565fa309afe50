"""What stands in for the GIL on a free-threaded Python, for cudamem's compiled code alone.

Every way in from Python takes this one lock. It is a critical section, so it behaves as the GIL
does: a thread may take it twice, and gives it up in `with nogil` and whenever Python makes it wait.
So it cannot deadlock with another of Python's locks or with the garbage collector, and whatever
is said of the GIL elsewhere holds for it.
"""

from cpython.ref cimport Py_INCREF, PyObject
from libcpp.forward_list cimport forward_list


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)


cdef extern from "cudamem/runtime_lock.hpp" namespace "cudamem" nogil:
    void renew_object_lock(PyObject*)


cdef forward_list[PyObject*]* _tables = new forward_list[PyObject*]()


def fork_safe(table):
    """Return a lasting dict or set, weak or not, which a forked child will find unlocked.

    Without a GIL each has a lock, and Python forks even if a waiting thread has just been given it.
    No thread is changing the table then.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    container = getattr(table, "data", table)
    Py_INCREF(container)
    _tables.push_front(<PyObject*>container)
    return table


cdef void _renew() noexcept nogil:
    global runtime_mutex
    runtime_mutex = new RuntimeMutex()
    for container in _tables[0]:
        renew_object_lock(container)


_renew()
pthread_atfork(NULL, NULL, _renew)  # a thread that the child lacks may have had the old ones
