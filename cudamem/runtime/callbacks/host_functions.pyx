"""Handing host functions from the driver's thread to one of ours.

The driver's thread may not call CUDA, and any Python code may, by freeing something. So it never
runs Python: it announces a token, and keeps the stream waiting until `serve` has dealt with it.
"""

from libcpp.deque cimport deque
from libcpp.mutex cimport mutex
from libcpp.unordered_set cimport unordered_set

from cudamem.driver.cuda cimport CUDA_ERROR_NOT_SUPPORTED
from cudamem.driver.guards cimport ScopeGuard, locked
from cudamem.driver.loader cimport cu, version
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.callbacks.condition cimport Condition
from cudamem.runtime.threads cimport (
    become_host_function_thread,
    host_functions,
    in_host_function,
    release_gil_for_host_functions,
)

import os


cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef enum:
    SPIN_WAIT = 1  # CU_HOST_TASK_SPINWAIT, which is newer than the oldest header that we build with
    SPIN_VERSION = 13020

cdef cppclass Calls:
    mutex lock
    Condition arrival
    Condition departure
    unordered_set[uint64_t] expected
    deque[uint64_t] arrived
    bint closed

# Never destroyed: the driver may call back after the interpreter has gone.
cdef Calls* _calls = new Calls()
cdef bint _collector_paused = False


cdef void _arrive(void* data) noexcept nogil:
    cdef uint64_t token = <uint64_t>data
    # A driver may call back on a thread that was only asking it something.
    cdef ScopeGuard _gil = release_gil_for_host_functions()
    cdef ScopeGuard _lock = locked(_calls.lock)
    if _calls.expected.count(token):
        _calls.arrived.push_back(token)
        _calls.arrival.notify_all()
    while _calls.expected.count(token) and not _calls.closed:
        _calls.departure.wait(_calls.lock)


cdef void expect_host_call(uint64_t token) noexcept:
    """What must come before `queue_host_call`, and be undone by `serve` or `dismiss`."""
    cdef ScopeGuard _lock = locked(_calls.lock)
    _calls.expected.insert(token)
    host_functions.store(_calls.expected.size())


cdef CUresult queue_host_call(CUstream handle, uint64_t token, bint spin) noexcept nogil:
    if not spin:
        return cu.cuLaunchHostFunc(handle, _arrive, <void*>token)
    if version < SPIN_VERSION:  # an older driver might answer with the older signature
        return CUDA_ERROR_NOT_SUPPORTED
    return cu.launch_host_function_in_mode(handle, _arrive, <void*>token, SPIN_WAIT)


cdef void _dismiss(uint64_t token) noexcept:
    cdef ScopeGuard _lock = locked(_calls.lock)
    _calls.expected.erase(token)
    host_functions.store(_calls.expected.size())
    _calls.departure.notify_all()


def dismiss(uint64_t token):
    """Let the stream pass this token, now or when it gets there."""
    cdef RuntimeLock _runtime = lock_runtime()
    _dismiss(token)


cdef uint64_t _next_arrival() noexcept nogil:
    cdef ScopeGuard _lock = locked(_calls.lock)
    while _calls.arrived.empty() and not _calls.closed:
        _calls.arrival.wait(_calls.lock)
    if _calls.closed:
        return 0
    cdef uint64_t token = _calls.arrived.front()
    _calls.arrived.pop_front()
    return token


cdef void _pause_collector() noexcept:
    global _collector_paused
    cdef RuntimeLock _runtime = lock_runtime()
    _collector_paused = PyGC_Disable()


cdef void _resume_collector() noexcept:
    global _collector_paused
    cdef RuntimeLock _runtime = lock_runtime()
    if _collector_paused:
        _collector_paused = False
        PyGC_Enable()


def serve(run):
    """Call `run(token)`, which must not raise, for each stream that arrives, until `close`."""
    cdef uint64_t token
    become_host_function_thread()
    while True:
        with nogil:
            token = _next_arrival()
        if token == 0:
            return
        # Garbage may be another library's memory, whose release waits for the stream that waits
        # for us. This loop is compiled so that there is no moment left for the collector.
        _pause_collector()
        try:
            run(token)
        finally:
            _dismiss(token)
            _resume_collector()


def inside():
    """Return whether the caller is a host function."""
    cdef RuntimeLock _runtime = lock_runtime()
    return in_host_function()


def close():
    """Let every stream pass from now on, and end `serve`."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef ScopeGuard _lock = locked(_calls.lock)
    _calls.closed = True
    _calls.arrival.notify_all()
    _calls.departure.notify_all()


def _after_fork():
    cdef RuntimeLock _runtime = lock_runtime()
    _resume_collector()


os.register_at_fork(after_in_child=_after_fork)
