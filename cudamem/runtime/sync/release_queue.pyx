"""Letting go of things once the GPU has finished with them, so that no destructor waits.

No thread watches for that. What is due is released by later calls: at every
synchronisation, when a pool runs short, and when something else is deferred. Work that no event can
follow is the exception: once a few entries wait for such work, making a buffer waits for it.
"""

from posix.unistd cimport usleep

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libcpp.algorithm cimport count, find
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUstreamCaptureMode
from cudamem.driver.loader cimport forked
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.timeline cimport (
    add_point,
    looks_idle,
    needs_host_wait,
    poll_all,
    poll_all_briefly,
    relax,
    tickets_clear,
    unrelax,
    wait_all,
    wait_unfenced,
)
from cudamem.runtime.threads cimport in_host_function, step_aside, step_back


@cython.final
@cython.internal
cdef class Deferred:
    cdef SyncSet points
    cdef object keep
    cdef object action
    cdef bint stalls
    cdef bint unfenced

    cdef bint finished(self, bint settle) noexcept:
        state = step_aside()
        cdef bint done = poll_all_briefly(&self.points) if settle else poll_all(&self.points)
        step_back(state)
        return done

    cdef bint due(self, WaitPolicy policy) noexcept:
        """This may release the GIL, so the entry must be out of other threads' reach."""
        if in_host_function():  # releasing calls CUDA
            return False
        if not self.finished(False):
            return False
        if not self.stalls or policy == NO_WAIT:
            return not self.stalls
        return looks_idle() if policy == IF_IDLE else not any_capture_running()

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


cdef int defer(SyncSet* points, object keep, object action, bint stalls) except -1:
    """Hold `keep` until `points` finish, then call `action`, if any. Empties `points`.

    An action that `stalls` waits for the whole device, so it is kept for an explicit call that
    finds it idle.
    """
    cdef Deferred entry = Deferred.__new__(Deferred)
    entry.points.swap(points[0])
    entry.keep = keep
    entry.action = action
    entry.stalls = stalls
    if not _own_reapings():  # or each release that defers another would nest one deeper
        if len(_waiting) > 2 * _survivors:
            release_due(NO_WAIT)
        else:
            _reap_oldest()
    if action is not None:  # its effect can be seen, so it should not be late on an idle GPU
        entry.finished(True)
    if entry.due(NO_WAIT):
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
    for point in entry.points:
        entry.unfenced = entry.unfenced or needs_host_wait(point)
    step_back(state)
    _unfenced += entry.unfenced


cdef void bound_backlog() noexcept:
    """Release the entries that no poll would ever find due, if they have begun to pile up."""
    global _unfenced
    cdef SyncSet points
    cdef Deferred entry
    if _unfenced <= MOST_UNFENCED or in_host_function() or _own_reapings() or any_capture_running():
        return
    for entry in _waiting:
        for point in entry.points:
            add_point(&points, point)
        _unfenced -= entry.unfenced
        entry.unfenced = False
    entry = None
    with nogil:
        wait_unfenced(&points)
        tickets_clear(&points)
    release_due(NO_WAIT)


cdef void _reap_oldest() noexcept:
    global _survivors
    cdef Deferred entry
    _begin_reaping()
    while _waiting:
        entry = _waiting.pop(0)
        if not entry.due(NO_WAIT):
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
    cdef SyncSet points
    cdef Deferred entry
    for entry in _waiting:
        for point in entry.points:
            add_point(&points, point)
    entry = None  # or another thread could not release it meanwhile
    with nogil:
        wait_all(&points)
        tickets_clear(&points)


cdef void release_due(WaitPolicy policy) noexcept:
    if forked:
        return
    if policy == WAIT and not in_host_function():
        _wait_for_other_reapers()
        _wait_for_work()
        _wait_for_other_reapers()
    if _waiting:
        _begin_reaping()
        _reap_all(policy)
        _end_reaping()


cdef void _reap_all(WaitPolicy policy) noexcept:
    global _waiting, _survivors
    cdef Deferred entry
    # Releasing runs arbitrary destructors, which may defer more.
    entries, _waiting = _waiting, []
    for entry in entries:
        if entry.due(policy):
            tickets_clear(&entry.points)
            entry.run()
        else:
            _waiting.append(entry)
    _survivors = len(_waiting)


cdef void add_chore(Chore chore) noexcept:
    """Have a higher layer's housekeeping run at every synchronisation."""
    _chores.push_back(chore)


cdef void housekeeping(WaitPolicy policy) noexcept:
    cdef size_t index
    if in_host_function():  # which may not call the driver
        return
    release_due(policy)
    for index in range(_chores.size()):  # another thread may add one meanwhile
        _chores[index](policy)
