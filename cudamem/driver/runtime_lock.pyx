"""What stands in for the GIL on a free-threaded Python, for cudamem's compiled code alone.

Every way in from Python takes this one lock. It is a critical section, so it behaves as the GIL
does: a thread may take it twice, and gives it up in `with nogil` and whenever Python makes it wait.
So it cannot deadlock with another of Python's locks or with the garbage collector, and whatever
is said of the GIL elsewhere holds for it.
"""


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)


cdef void _renew() noexcept nogil:
    global runtime_mutex
    runtime_mutex = new RuntimeMutex()


_renew()
pthread_atfork(NULL, NULL, _renew)  # a thread that the child lacks may have had the old one
