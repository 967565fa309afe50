"""What every allocation does when memory runs out: free more, step by step, and try again."""

from posix.unistd cimport usleep

cimport cython
from libc.stdint cimport uintptr_t
from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport CUDA_ERROR_OUT_OF_MEMORY
from cudamem.driver.guards cimport ScopeGuard, relax_capture_mode
from cudamem.driver.loader cimport warn
from cudamem.driver.runtime_lock cimport FREE_THREADED, RuntimeLock, lock_runtime
from cudamem.memory.allocator.driver_pools cimport (
    any_driver_pool,
    empty_driver_pool_caches,
    trim_driver_pools,
)
from cudamem.memory.allocator.trimming cimport (
    any_arena_needs_trimming,
    empty_arena_caches,
    trim_arenas,
)
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.release_queue cimport (
    NO_WAIT,
    SYNCHRONIZED,
    WAIT,
    WaitPolicy,
    any_release_queued,
    release_due,
    wait_for_queued_work,
)
from cudamem.runtime.threads cimport file_writes, in_host_function, python_is_running, release_gil
from cudamem.runtime.units cimport seconds
from cudamem.runtime.upcalls cimport empty_library_caches, upcalls

import gc


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t)

cdef enum Step:  # each more drastic than the one before
    OTHER_POOLS
    RELEASE_QUEUE
    LIBRARY_CACHES
    GARBAGE
    LOANS
    # Other threads may have filled the room with new garbage. And without a GIL, an object that
    # another thread has dropped lives until the thread that made it next runs Python code, or until
    # a collection. Each frees one more link of a chain that the collector cannot see into.
    MORE_GARBAGE

cdef enum Caller:
    PYTHON
    NATIVE
    NATIVE_UNDER_LOCK

cdef enum:
    SECONDS_FOR_THE_GIL = 1
    SECONDS_FOR_A_COLLECTION = 1
    SECONDS_TO_RELEASE = 10
    PAUSE_US = 100
    MORE_COLLECTIONS = 4

cdef atomic[int] _helpers_waiting  # for the GIL
cdef atomic[int] _helpers_running  # those included
cdef atomic[int] _loans
cdef atomic[bint] _found_garbage  # in the latest collection


@cython.final
cdef class Loan:
    """Until it is closed, device memory is held for a file write, and a shortage waits for that."""

    cdef bint open

    def __cinit__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.open = True
        _loans.fetch_add(1)

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        _loans.fetch_sub(self.open)

    def close(self):
        """Say that the memory has been freed."""
        cdef RuntimeLock _runtime = lock_runtime()
        _loans.fetch_sub(self.open)
        self.open = False


cdef bint _wait_for_loans(Caller caller) noexcept nogil:
    """Before and after its write a loan needs the GIL, so the wait for those times has a limit."""
    cdef ScopeGuard _gil
    cdef double active = seconds()
    if _loans.load() == 0 or in_host_function():
        return False
    if caller != NATIVE_UNDER_LOCK:
        _gil = release_gil()
    while _loans.load() and seconds() - active < SECONDS_TO_RELEASE:
        usleep(PAUSE_US)
        if file_writes.load():
            active = seconds()
    return True


cdef int _collect() except -1:
    """`gc.collect` does nothing during another collection, which may be this thread's own."""
    cdef double start = seconds()
    while True:
        before = gc.get_stats()
        found = gc.collect()
        if gc.get_stats() != before or seconds() - start > SECONDS_FOR_A_COLLECTION:
            _found_garbage.store(found != 0)
            return 0
        with nogil:
            usleep(PAUSE_US)


cdef int _free_in_python(Step step, Shortage* shortage) except -1 with gil:
    cdef ScopeGuard _relaxed = relax_capture_mode()
    # Other libraries' frees would wait for a host function, and could ruin a capture.
    if in_host_function():
        return 0
    if step == GARBAGE or step == MORE_GARBAGE:
        _collect()
    elif step == LIBRARY_CACHES and shortage.device != NULL and not any_capture_running():
        empty_library_caches()
    release_due(WAIT)
    return 0


cdef void _release(Step step) noexcept:
    cdef RuntimeLock _runtime = lock_runtime()
    _helpers_waiting.fetch_sub(1)
    _free_in_python(step, NULL)


cdef void* _helper(void* step) noexcept nogil:
    if python_is_running():
        with gil:
            _release(<Step><uintptr_t>step)
    _helpers_running.fetch_sub(1)
    return NULL


cdef bint _free_on_a_helper(Step step) noexcept nogil:
    """Take a step for a native caller, if it is one for those, and say whether it may have helped.

    Releasing runs Python code, which may need a lock that the caller holds. So another thread does
    it, and the caller's wait has a limit.
    """
    cdef pthread_t thread
    cdef bint useful = step == MORE_GARBAGE or (step == RELEASE_QUEUE and any_release_queued())
    if not useful or in_host_function() or not python_is_running():
        return False
    cdef ScopeGuard _gil = release_gil()
    wait_for_queued_work()
    if _helpers_waiting.load() == 0:
        _helpers_waiting.fetch_add(1)
        _helpers_running.fetch_add(1)
        if pthread_create(&thread, NULL, _helper, <void*><uintptr_t>step) != 0:
            _helpers_waiting.fetch_sub(1)
            _helpers_running.fetch_sub(1)
            return False
        pthread_detach(thread)
    cdef double start = seconds()
    while _helpers_running.load() and seconds() - start < (
            SECONDS_FOR_THE_GIL if _helpers_waiting.load() else SECONDS_TO_RELEASE):
        usleep(PAUSE_US)
    return True


cdef int _free_more(Step step, Caller caller, Shortage* shortage) except -1 nogil:
    """Take one step, and say whether it is worth trying again."""
    if step == OTHER_POOLS:
        if shortage.device == NULL:
            return False
    elif step == LOANS:
        if shortage.device == NULL or not _wait_for_loans(caller):
            return False
    elif step == MORE_GARBAGE and not (FREE_THREADED or caller == PYTHON and _found_garbage.load()):
        return False
    elif caller == PYTHON:
        _free_in_python(step, shortage)
    elif caller != NATIVE or not _free_on_a_helper(step):
        return False
    if shortage.device != NULL:  # what each step frees lands in some pool's cache
        empty_arena_caches(shortage.device, shortage.arena)
        empty_driver_pool_caches(shortage.device, shortage.arena)
    return True


cdef inline int _allocate(Attempt attempt, void* state, Caller caller) except -1 nogil:
    cdef Shortage shortage = Shortage(device=NULL, arena=NULL, hopeless=False)
    cdef CUresult status = attempt(state, &shortage)
    cdef int step = OTHER_POOLS
    while (status == CUDA_ERROR_OUT_OF_MEMORY and not shortage.hopeless
           and step < MORE_GARBAGE + MORE_COLLECTIONS):
        if _free_more(<Step>min(step, <int>MORE_GARBAGE), caller, &shortage):
            status = attempt(state, &shortage)
        step += 1
    return status


cdef int allocate_or_reclaim(Attempt attempt, void* state) except -1:
    """Call `attempt`, without the GIL, until it succeeds or nothing more can be freed."""
    release_due(NO_WAIT)
    with nogil:
        return _allocate(attempt, state, PYTHON)


cdef CUresult allocate_or_reclaim_natively(Attempt attempt, void* state) noexcept nogil:
    """The same for a native client, on whose thread no Python code may run."""
    return <CUresult>_allocate(attempt, state, NATIVE)


cdef CUresult allocate_or_empty_pools(Attempt attempt, void* state) noexcept nogil:
    """The same under a lock that a Python thread may want, so the GIL must not change hands."""
    return <CUresult>_allocate(attempt, state, NATIVE_UNDER_LOCK)


cdef void _trim_pools(WaitPolicy policy) noexcept:
    if policy < SYNCHRONIZED and not any_arena_needs_trimming() and not any_driver_pool():
        return
    with nogil:
        arenas, driver_pools = trim_arenas(policy), trim_driver_pools(policy)
    warn(arenas or driver_pools, "returning memory to the driver")


upcalls.trim_pools = _trim_pools
