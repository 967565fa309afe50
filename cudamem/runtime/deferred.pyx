"""Letting go of things once the GPU has finished with them, so that no destructor waits.

No thread watches for that. What is due is released by later calls: at every
synchronisation, when a pool runs short, and when something else is deferred. Work that no event can
follow is the exception: once a few entries wait for such work, making a buffer waits for it.
"""

cimport cython
from posix.unistd cimport usleep

from cpython.pythread cimport PyThread_get_thread_ident
from libcpp.algorithm cimport count, find
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUstreamCaptureMode
from cudamem.driver.loader cimport forked
from cudamem.runtime.threads cimport in_host_function, step_aside, step_back
from cudamem.runtime.timeline cimport (
    looks_idle,
    needs_host_wait,
    relax,
    tickets_add,
    tickets_clear,
    tickets_poll,
    tickets_settle,
    tickets_wait,
    tickets_wait_unfenced,
    unrelax,
)
from cudamem.runtime.witness cimport any_capture_running


@cython.final
@cython.internal
cdef class Deferred:
    cdef Tickets tickets
    cdef object keep
    cdef object action
    cdef bint stalls
    cdef bint unfenced

    cdef bint finished(self, bint settle) noexcept:
        state = step_aside()
        cdef bint done = tickets_settle(&self.tickets) if settle else tickets_poll(&self.tickets)
        step_back(state)
        return done

    cdef bint due(self, Patience patience) noexcept:
        """This may release the GIL, so the entry must be out of other threads' reach."""
        if in_host_function():  # releasing calls CUDA
            return False
        if not self.finished(False):
            return False
        if not self.stalls or patience == NEVER:
            return not self.stalls
        return looks_idle() if patience == POLL else not any_capture_running()

    cdef void run(self) noexcept:
        global _unfenced
        _unfenced -= self.unfenced
        # We chose the moment, so an owner's destructor must not ruin a capture that is running.
        cdef CUstreamCaptureMode mode = relax()
        try:
            if self.action is not None:
                self.action()
        finally:
            self.action = self.keep = None
            unrelax(mode)


cdef list _waiting = []
cdef Py_ssize_t _survivors = 0
cdef Py_ssize_t _unfenced = 0
cdef vector[Chore] _chores
cdef vector[long] _reapers  # the threads that have entries out of `_waiting`

cdef enum:
    PAUSE_US = 200
    MOST_PAUSES = 5000
    MOST_UNFENCED = 8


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
    if not _own_reapings():  # or each release that defers another would nest one deeper
        if len(_waiting) > 2 * _survivors:
            reap(NEVER)
        else:
            _reap_oldest()
    if action is not None:  # its effect can be seen, so it should not be late on an idle GPU
        entry.finished(True)
    if entry.due(NEVER):
        entry.run()
    else:
        _note_if_unfenced(entry)
        _waiting.append(entry)
    return 0


cdef void _note_if_unfenced(Deferred entry) noexcept:
    global _unfenced
    if in_host_function():
        return
    state = step_aside()
    for ticket in entry.tickets:
        entry.unfenced = entry.unfenced or needs_host_wait(ticket)
    step_back(state)
    _unfenced += entry.unfenced


cdef void bound_backlog() noexcept:
    """Release the entries that no poll would ever find due, if they have begun to pile up."""
    global _unfenced
    cdef Tickets tickets
    cdef Deferred entry
    if _unfenced <= MOST_UNFENCED or in_host_function() or _own_reapings() or any_capture_running():
        return
    for entry in _waiting:
        for ticket in entry.tickets:
            tickets_add(&tickets, ticket)
        _unfenced -= entry.unfenced
        entry.unfenced = False
    entry = None
    with nogil:
        tickets_wait_unfenced(&tickets)
        tickets_clear(&tickets)
    reap(NEVER)


cdef void _reap_oldest() noexcept:
    global _survivors
    cdef Deferred entry
    _begin_reaping()
    while _waiting:
        entry = _waiting.pop(0)
        if not entry.due(NEVER):
            _waiting.insert(0, entry)
            break
        _survivors = min(_survivors, len(_waiting))
        entry.run()
    entry = None
    _end_reaping()


cdef inline void _begin_reaping() noexcept:
    _reapers.push_back(PyThread_get_thread_ident())


cdef inline void _end_reaping() noexcept:
    _reapers.erase(find(_reapers.begin(), _reapers.end(), PyThread_get_thread_ident()))


cdef inline size_t _own_reapings() noexcept:
    return count(_reapers.begin(), _reapers.end(), <long>PyThread_get_thread_ident())


cdef void _wait_for_other_reapers() noexcept:
    """For about a second at most, since one may be in a destructor that waits for this thread."""
    cdef int _pause
    for _pause in range(MOST_PAUSES):
        if _own_reapings() == _reapers.size():
            return
        with nogil:
            usleep(PAUSE_US)


cdef void _wait_for_work() noexcept:
    """Wait for what the entries wait for, leaving them where other threads find them too."""
    cdef Tickets tickets
    cdef Deferred entry
    for entry in _waiting:
        for ticket in entry.tickets:
            tickets_add(&tickets, ticket)
    entry = None  # or another thread could not release it meanwhile
    with nogil:
        tickets_wait(&tickets)
        tickets_clear(&tickets)


cdef void reap(Patience patience) noexcept:
    if forked:
        return
    if patience == WAIT and not in_host_function():
        _wait_for_other_reapers()
        _wait_for_work()
        _wait_for_other_reapers()
    if _waiting:
        _begin_reaping()
        _reap_all(patience)
        _end_reaping()


cdef void _reap_all(Patience patience) noexcept:
    global _waiting, _survivors
    cdef Deferred entry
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
    cdef size_t index
    if in_host_function():  # which may not call the driver
        return
    reap(patience)
    for index in range(_chores.size()):  # another thread may add one meanwhile
        _chores[index](patience)
