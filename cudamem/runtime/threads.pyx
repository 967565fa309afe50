"""What a thread may ask of the driver, and the helper threads that pinning and copies share.

Even a short driver call can block behind a stream, whose queue may be full. While a stream waits
for a Python host function, that is a deadlock for the thread that runs the function, and for
whoever holds the GIL. So short calls release the GIL, but only while such a function is queued.
"""

from posix.time cimport nanosleep, timespec

from cpython.pystate cimport PyThreadState
from libcpp.mutex cimport mutex

from cudamem.driver.cuda cimport CU_STREAM_CAPTURE_MODE_RELAXED, CUstreamCaptureMode
from cudamem.driver.guards cimport locked
from cudamem.driver.loader cimport cu
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.cpu cimport spin

from cudamem.runtime.host import copy_threads


cdef extern from * nogil:
    """
    static thread_local bool runs_host_functions = false;
    #if PY_VERSION_HEX < 0x030D0000
    #define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    """
    bint runs_host_functions
    bint Py_IsInitialized()
    bint Py_IsFinalizing()
    PyThreadState* PyThreadState_GetUnchecked()
    PyThreadState* PyGILState_GetThisThreadState()
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState*)

cdef mutex* _teardown = new mutex()


def relax_thread():
    """For our own threads, where users' objects die: no destructor there may ruin a capture."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED
    with nogil:
        cu.cuThreadExchangeStreamCaptureMode(&mode)


cdef void become_host_function_thread() noexcept nogil:
    global runs_host_functions
    runs_host_functions = True


cdef bint in_host_function() noexcept nogil:
    return host_functions.load() != 0 and runs_host_functions


cdef bint _holds_gil() noexcept nogil:
    # PyGILState_Check always says yes once a second interpreter has been made.
    cdef PyThreadState* state = PyThreadState_GetUnchecked()
    return state != NULL and state == PyGILState_GetThisThreadState()


cdef bint must_not_block() noexcept nogil:
    return host_functions.load() != 0 and (runs_host_functions or _holds_gil())


cdef bint python_is_running() noexcept nogil:
    """Whether a thread that Python did not start may still ask for the GIL."""
    return Py_IsInitialized() and not Py_IsFinalizing()


cdef void _take_gil(void* state) noexcept nogil:
    PyEval_RestoreThread(<PyThreadState*>state)


cdef ScopeGuard release_gil() noexcept nogil:
    """Release the GIL, if this thread holds it. Declare this guard before any lock's."""
    if not _holds_gil():
        return ScopeGuard()
    return ScopeGuard(_take_gil, PyEval_SaveThread())


cdef ScopeGuard release_gil_for_host_functions() noexcept nogil:
    """Like `release_gil`, only if a Python host function is queued."""
    if host_functions.load() == 0:
        return ScopeGuard()
    return release_gil()


cdef CUresult destroy_stream(CUstream handle) noexcept nogil:
    """One at a time: the driver has been seen to crash when this call races."""
    cdef ScopeGuard _lock = locked(_teardown[0])
    return cu.cuStreamDestroy(handle)


cdef enum:
    SPINS = 200
    YIELDS = 2000

workers = new Workers()
thread_limit = 1


cdef int configure_workers() except -1:
    global thread_limit
    thread_limit = copy_threads()
    return 0


cdef void pause(int* idle_turns) noexcept nogil:
    """One turn of waiting for another thread, which gets more restful as the turns add up."""
    cdef timespec nap = timespec(0, 50_000)
    if idle_turns[0] >= SPINS + YIELDS:
        nanosleep(&nap, NULL)
        return
    idle_turns[0] += 1
    if idle_turns[0] < SPINS:
        spin()
    else:
        sched_yield()


cdef void run_shared(void (*run)(void*) noexcept nogil, void* argument, int threads) noexcept nogil:
    """Run `run` on this thread and on helpers, `threads` at most in all, and wait for them."""
    cdef Task task
    task.run = run
    task.argument = argument
    workers.post(&task, min(threads, thread_limit) - 1)
    run(argument)
    workers.join(&task)
