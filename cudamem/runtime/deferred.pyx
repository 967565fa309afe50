"""Letting go of things once the GPU has finished with them, so that no destructor waits.

No thread watches for that. What is due is released by later calls: at every
synchronisation, when a pool runs short, and when something else is deferred.
"""

cimport cython
from libcpp.vector cimport vector

from cudamem.driver.loader cimport forked
from cudamem.runtime.threads cimport in_host_function, step_aside, step_back
from cudamem.runtime.timeline cimport (
    looks_idle,
    tickets_clear,
    tickets_poll,
    tickets_settle,
    tickets_wait,
)
from cudamem.runtime.witness cimport any_capture_running


@cython.final
@cython.internal
cdef class Deferred:
    cdef Tickets tickets
    cdef object keep
    cdef object action
    cdef bint stalls

    cdef bint finished(self, bint settle) noexcept:
        state = step_aside()
        cdef bint done = tickets_settle(&self.tickets) if settle else tickets_poll(&self.tickets)
        step_back(state)
        return done

    cdef bint due(self, Patience patience) noexcept:
        """This may release the GIL, so the entry must be out of other threads' reach."""
        if in_host_function():  # releasing calls CUDA
            return False
        if patience == WAIT:
            with nogil:
                tickets_wait(&self.tickets)
        if not self.finished(False):
            return False
        if not self.stalls or patience == NEVER:
            return not self.stalls
        return looks_idle() if patience == POLL else not any_capture_running()

    cdef void run(self) noexcept:
        if self.action is not None:
            self.action()


cdef list _waiting = []
cdef Py_ssize_t _survivors = 0
cdef vector[Chore] _chores


cdef int defer(Tickets* tickets, object keep, object action, bint stalls) except -1:
    """Hold `keep` until `tickets` finish, then call `action`, if any. Empties `tickets`.

    An action that `stalls` waits for the whole device, so it is kept for an explicit call that
    finds it idle.
    """
    cdef Deferred entry = Deferred.__new__(Deferred)
    entry.tickets.swap(tickets[0])
    entry.keep = keep
    entry.action = action
    entry.stalls = stalls
    if len(_waiting) > 2 * _survivors:
        reap(NEVER)
    else:
        _reap_oldest()
    if action is not None:  # its effect can be seen, so it should not be late on an idle GPU
        entry.finished(True)
    if entry.due(NEVER):
        entry.run()
    else:
        _waiting.append(entry)
    return 0


cdef void _reap_oldest() noexcept:
    global _survivors
    cdef Deferred entry
    while _waiting:
        entry = _waiting.pop(0)
        if not entry.due(NEVER):
            _waiting.insert(0, entry)
            return
        _survivors = min(_survivors, len(_waiting))
        entry.run()


cdef void reap(Patience patience) noexcept:
    global _waiting, _survivors
    cdef Deferred entry
    if not _waiting or forked:
        return
    # Releasing runs arbitrary destructors, which may defer more.
    entries, _waiting = _waiting, []
    for entry in entries:
        if entry.due(patience):
            tickets_clear(&entry.tickets)
            entry.run()
        else:
            _waiting.append(entry)
    _survivors = len(_waiting)


cdef void add_chore(Chore chore) noexcept:
    """Have a higher layer's housekeeping run at every synchronisation."""
    _chores.push_back(chore)


cdef void tidy(Patience patience) noexcept:
    reap(patience)
    for chore in _chores:
        chore(patience)
