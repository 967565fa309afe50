"""Letting go of things once the GPU has finished with them, so that no destructor waits.

There is no background thread. What is due is released by later calls: at every
synchronisation, when a pool runs short, and when something else is deferred.
"""

cimport cython
from libcpp.vector cimport vector

from cudamem.driver.loader cimport forked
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

    cdef bint due(self, Patience patience) noexcept:
        if patience == WAIT:
            with nogil:
                tickets_wait(&self.tickets)
        if not tickets_poll(&self.tickets):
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
        tickets_settle(&entry.tickets)
    if entry.due(NEVER):
        entry.run()
    else:
        _waiting.append(entry)
    return 0


cdef void _reap_oldest() noexcept:
    global _survivors
    cdef Deferred entry
    while _waiting and (<Deferred>_waiting[0]).due(NEVER):
        entry = _waiting.pop(0)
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
