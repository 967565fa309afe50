cdef extern from "cudamem/runtime_lock.hpp" namespace "cudamem":
    const bint FREE_THREADED

    cdef cppclass RuntimeMutex:
        pass

    cdef cppclass RuntimeLock:
        void operator=(RuntimeMutex*)


cdef RuntimeMutex* runtime_mutex


cdef inline RuntimeMutex* lock_runtime() noexcept:
    """Assign this to a local `RuntimeLock`, in any function but a generator or a `with gil` one."""
    return runtime_mutex
