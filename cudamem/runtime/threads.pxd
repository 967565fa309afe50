from cpython.pystate cimport PyThreadState
from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport CUresult, CUstream


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef atomic[size_t] host_functions  # Python ones, queued or running; it rises only under the GIL

cdef void become_host_function_thread() noexcept nogil
cdef bint in_host_function() noexcept nogil
cdef bint must_not_block() noexcept nogil
cdef PyThreadState* step_aside() noexcept nogil
cdef void step_back(PyThreadState*) noexcept nogil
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
