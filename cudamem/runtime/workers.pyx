"""The process's helper threads, which pinning and the copy engine share."""

from posix.time cimport nanosleep, timespec

from cudamem.runtime.threads cimport sched_yield

from cudamem.runtime.host import copy_threads


cdef extern from "cudamem/cpu.hpp" namespace "cudamem" nogil:
    void spin()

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
