"""The process's helper threads, which pinning and the copy engine share."""

from cudamem.runtime.host import copy_threads

workers = new Workers()
thread_limit = 1


cdef int configure_workers() except -1:
    global thread_limit
    thread_limit = copy_threads()
    return 0


cdef void run_shared(void (*run)(void*) noexcept nogil, void* argument, int threads) noexcept nogil:
    """Run `run` on this thread and on helpers, `threads` at most in all, and wait for them."""
    cdef Task task
    task.run = run
    task.argument = argument
    workers.post(&task, min(threads, thread_limit) - 1)
    run(argument)
    workers.join(&task)
