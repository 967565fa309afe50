from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.driver.guards cimport ScopeGuard


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef atomic[size_t] host_functions  # Python ones, queued or running; it rises only under the GIL
cdef atomic[int] file_writes  # that native threads are doing now

cdef void become_host_function_thread() noexcept nogil
cdef bint in_host_function() noexcept nogil
cdef bint must_not_block() noexcept nogil
cdef bint python_is_running() noexcept nogil
cdef ScopeGuard release_gil() noexcept nogil
cdef ScopeGuard release_gil_for_host_functions() noexcept nogil
cdef CUresult destroy_stream(CUstream) noexcept nogil


cdef extern from "cudamem/workers.hpp" namespace "cudamem" nogil:
    cdef cppclass Task:
        void (*run)(void*) noexcept nogil
        void* argument

    cdef cppclass Workers:
        void post(Task*, int helpers)
        void join(Task*)

cdef Workers* workers
cdef int thread_limit  # for one job, the caller included

cdef int configure_workers() except -1
cdef void pause(int* idle_turns) noexcept nogil
cdef void run_shared(void (*run)(void*) noexcept nogil, void* argument, int threads) noexcept nogil
