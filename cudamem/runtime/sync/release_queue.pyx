"""The one queue of things to release once the GPU has finished with them, so no destructor waits.

No thread watches the queue. Later calls release what is due: synchronisations, allocations that run
short, and `defer` itself. That costs one question for each busy stream, plus what is released.

A pool's blocks come here only in debug mode. Otherwise they go straight back to their arena.
"""

from posix.unistd cimport usleep

from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from cython.operator cimport dereference, predecrement
from libc.stdint cimport SIZE_MAX
from libcpp.atomic cimport atomic
from libcpp.deque cimport deque
from libcpp.map cimport multimap
from libcpp.mutex cimport mutex
from libcpp.pair cimport pair

from cudamem.driver.guards cimport ScopeGuard, locked, relax_capture_mode
from cudamem.driver.loader cimport forked
from cudamem.driver.runtime_lock cimport FREE_THREADED, RuntimeLock, lock_runtime
from cudamem.runtime.sync.capture_probe cimport any_capture_running, is_capture_expected
from cudamem.runtime.sync.registry cimport SyncPoint, Timeline, release_timeline, retain_timeline
from cudamem.runtime.sync.timeline cimport (
    BUSY,
    IDLE,
    device_activity,
    host_wait,
    needs_host_wait,
    poll,
    poll_all,
    poll_all_briefly,
    wait_all,
    wait_unfenceable,
)
from cudamem.runtime.threads cimport in_host_function, release_gil_for_host_functions
from cudamem.runtime.units cimport MIB


cdef extern from * nogil:
    """
    static thread_local int release_depth = 0;
    """
    int release_depth  # releasing runs destructors, which may defer or release more

cdef enum:
    BACKLOG_TO_RELEASE = 32 * MIB  # from here on even a destructor releases, if the device is idle
    BACKLOG_TO_WAIT = 256 * MIB  # and from here on, an allocation waits for the device
    MOST_UNFENCEABLE = 8
    STREAMS_PER_DEFER = 8
    PAUSE_US = 200
    MOST_PAUSES = 5000

ctypedef pair[uint64_t, uint64_t] Position  # a timeline's serial, and an epoch
ctypedef PyObject* ReleasePointer

cdef struct Waiter:
    Timeline* timeline
    PyObject* item

cdef cppclass ReleaseQueue:
    mutex lock  # never held over Python code or a driver call
    multimap[Position, Waiter] waiting  # each release, once for each of its unfinished points
    deque[ReleasePointer] ready[4]  # by condition
    atomic[size_t] count  # of queued releases, except NEXT_HOUSEKEEPING ones
    atomic[size_t] retries  # of NEXT_HOUSEKEEPING releases
    atomic[uint64_t] backlog  # the sum of the weights
    atomic[uint64_t] stuck  # the part of it that waiting did not release, as graphs hold it
    atomic[size_t] unfenceable  # of releases whose work no event can follow, in this round
    atomic[uint64_t] rounds  # one ends each time that `limit_unfenceable_releases` waits
    atomic[uint64_t] next_serial  # where the next `defer` goes on looking
    atomic[int] releasing_threads

# Never destroyed: other threads may still be running at exit.
cdef ReleaseQueue* _queue = new ReleaseQueue()
_queue.rounds.store(1)


cdef class Release:
    """Something to do when `work` has finished and `condition` holds. It then drops `keep`."""

    cdef bint run(self) except -1:
        """Do it. False means not yet, and queues it again with its new `work` and `condition`."""
        return True


cdef void _end_releasing(void* unused) noexcept nogil:
    global release_depth
    release_depth -= 1
    if release_depth == 0:
        _queue.releasing_threads.fetch_sub(1)


cdef ScopeGuard _begin_releasing() noexcept:
    global release_depth
    if release_depth == 0:
        _queue.releasing_threads.fetch_add(1)
    release_depth += 1
    return ScopeGuard(_end_releasing, NULL)


cdef inline atomic[size_t]* _counter(ReleaseCondition condition) noexcept:
    return &_queue.retries if condition == NEXT_HOUSEKEEPING else &_queue.count


cdef void _enqueue(Release item) noexcept:
    cdef ScopeGuard _lock = locked(_queue.lock)
    Py_INCREF(item)
    _counter(item.condition).fetch_add(1)
    _queue.backlog.fetch_add(item.weight)
    _queue.unfenceable.fetch_add(item._unfenceable_round == _queue.rounds.load())
    item._unfinished = item.work.size()
    for point in item.work:
        _queue.waiting.insert(pair[Position, Waiter](
            Position(point.timeline.serial, point.epoch), Waiter(point.timeline, <PyObject*>item)))
    if item._unfinished == 0:
        _queue.ready[<int>item.condition].push_back(<PyObject*>item)


cdef bint _is_ready(ReleaseCondition condition) noexcept:
    cdef ScopeGuard _lock = locked(_queue.lock)
    return not _queue.ready[<int>condition].empty()


cdef Release _take(ReleaseCondition condition):
    cdef ScopeGuard _lock = locked(_queue.lock)
    if _queue.ready[<int>condition].empty():
        return None
    cdef Release item = <Release>_queue.ready[<int>condition].front()
    _queue.ready[<int>condition].pop_front()
    Py_DECREF(item)
    _counter(item.condition).fetch_sub(1)
    _queue.backlog.fetch_sub(item.weight)
    _queue.stuck.store(min(_queue.stuck.load(), _queue.backlog.load()))
    _queue.unfenceable.fetch_sub(item._unfenceable_round == _queue.rounds.load())
    item._unfenceable_round = 0
    return item


cdef SyncPoint _oldest_point(uint64_t serial) noexcept nogil:
    """The first awaited point from this timeline on, with a new reference; else no timeline."""
    cdef ScopeGuard _lock = locked(_queue.lock)
    cursor = _queue.waiting.lower_bound(Position(serial, 0))
    if cursor == _queue.waiting.end():
        return SyncPoint(NULL, 0)
    return SyncPoint(retain_timeline(dereference(cursor).second.timeline),
                     dereference(cursor).first.second)


cdef void _mark_finished(SyncPoint point) noexcept nogil:
    cdef ScopeGuard _lock = locked(_queue.lock)
    cdef PyObject* item
    cursor = _queue.waiting.lower_bound(Position(point.timeline.serial, 0))
    while cursor != _queue.waiting.upper_bound(Position(point.timeline.serial, point.epoch)):
        item = dereference(cursor).second.item
        if predecrement((<Release>item)._unfinished) == 0:
            _queue.ready[<int>(<Release>item).condition].push_back(item)
        cursor = _queue.waiting.erase(cursor)


cdef uint64_t _poll_streams(uint64_t serial, size_t most_busy) noexcept nogil:
    """Find finished work, from this timeline on. Returns the one to go on from next time."""
    cdef ScopeGuard _gil = release_gil_for_host_functions()
    cdef SyncPoint point
    while most_busy:
        point = _oldest_point(serial)
        if point.timeline == NULL:
            return 0
        if poll(point):
            _mark_finished(point)
        else:
            serial, most_busy = point.timeline.serial + 1, most_busy - 1
        release_timeline(point.timeline)
    return serial


cdef bint _may_wait_for_device(WaitPolicy policy) noexcept:
    if policy == IF_SURELY_IDLE:
        return device_activity() == IDLE
    if policy == IF_IDLE:
        return device_activity() != BUSY
    return policy != NO_WAIT and not any_capture_running()


cdef bint _knows_of_capture() noexcept nogil:
    cdef ScopeGuard _gil = release_gil_for_host_functions()
    return any_capture_running() or is_capture_expected()


cdef Release _take_due(WaitPolicy policy):
    cdef Release item = _take(NOTHING_MORE)
    if item is None and _is_ready(NO_CAPTURE) and not _knows_of_capture():
        item = _take(NO_CAPTURE)
    if item is None and _is_ready(DEVICE_IDLE) and _may_wait_for_device(policy):
        item = _take(DEVICE_IDLE)
    return item


cdef void _outlast_captures(object keep) noexcept:
    cdef Release later
    if FREE_THREADED and keep is not None and not forked and _knows_of_capture():
        later = Release.__new__(Release)
        later.keep, later.condition = keep, NO_CAPTURE
        _enqueue(later)


def outlast_captures(keep):
    """Call this before dropping a user's object. Without a GIL, it keeps that while a capture runs.

    Python may run a destructor on the thread that made the object, whose mode we cannot relax.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    _outlast_captures(keep)


cdef bint _wants_another_turn(Release item) noexcept:
    """An exception is reported as a destructor's would be, and ends the release."""
    return not item.run()


cdef bint _run(Release item) noexcept:
    """False if there was nothing to run."""
    if item is None:
        return False
    # We chose the moment, so an owner's destructor must not ruin a capture that is running.
    cdef ScopeGuard _relaxed = relax_capture_mode()
    item.work.clear()
    if _wants_another_turn(item):
        _enqueue(item)
    else:
        _outlast_captures(item.keep)
        item.keep = None
    return True


cdef void _run_all_due(WaitPolicy policy) noexcept:
    while _queue.count.load() != 0 and _run(_take_due(policy)):
        pass


cdef void _poll_new(Release item) noexcept:
    """Polling also fences the work, which would otherwise come to cover later work."""
    # A subclass's `run` has a visible effect, which should not be late on an idle GPU.
    cdef bint has_effect = type(item) is not Release
    cdef ScopeGuard _gil = release_gil_for_host_functions()
    if poll_all_briefly(&item.work) if has_effect else poll_all(&item.work):
        return
    for point in item.work:
        if needs_host_wait(point):
            item._unfenceable_round = _queue.rounds.load()


cdef void _run_or_enqueue(Release item) noexcept:
    if item.work.empty() and item.condition == NOTHING_MORE:
        _run(item)
    else:
        _enqueue(item)


cdef void _defer_nested(Release item) noexcept:
    """The outer release drops `keep`, or a chain of owners would nest past the stack's end."""
    cdef Release later
    if item.keep is not None:
        later = Release.__new__(Release)
        later.keep = item.keep
        _enqueue(later)
    _run_or_enqueue(item)


cdef void defer(Release item, SyncSet* work) noexcept:
    """Run `item` now if it is due, else later. It empties `work`, which may be NULL."""
    if forked:
        return
    if work != NULL:
        item.work.swap(work[0])
    if in_host_function():  # which may not call the driver
        _enqueue(item)
        return
    _poll_new(item)
    if release_depth != 0:
        _defer_nested(item)
        return
    cdef ScopeGuard _releasing = _begin_releasing()
    if _queue.count.load() != 0:
        _queue.next_serial.store(_poll_streams(_queue.next_serial.load(), STREAMS_PER_DEFER))
    _run_or_enqueue(item)
    _run_all_due(IF_SURELY_IDLE if item.weight and _queue.backlog.load() >= BACKLOG_TO_RELEASE
                 else NO_WAIT)


cdef int keep_until(object keep, SyncSet* work) except -1:
    """Keep an object alive until `work` has finished. It empties `work`."""
    cdef Release item = Release.__new__(Release)
    item.keep = keep
    defer(item, work)
    return 0


cdef void _list_work(SyncSet* work) noexcept nogil:
    cdef ScopeGuard _lock = locked(_queue.lock)
    cursor = _queue.waiting.end()
    while cursor != _queue.waiting.begin():
        last = dereference(predecrement(cursor))
        work.adopt(SyncPoint(retain_timeline(last.second.timeline), last.first.second))
        cursor = _queue.waiting.lower_bound(Position(last.first.first, 0))


cdef bint any_release_queued() noexcept nogil:
    return _queue.count.load() != 0 or _queue.releasing_threads.load() > (release_depth != 0)


cdef void wait_for_queued_work() noexcept nogil:
    """Wait for what the releases wait for, leaving them where other threads find them too."""
    cdef SyncSet work
    _list_work(&work)
    wait_all(&work)


cdef void wait_for_borrowed_contexts(Context* primary) noexcept nogil:
    """Wait for the work in a device's borrowed contexts that releases need and no poll can follow.

    Nobody can synchronise a context that they have dropped, so its owners would stay for good.
    """
    cdef SyncSet work
    _list_work(&work)
    for point in work:
        context = point.timeline.context
        if context != primary and context.primary == primary and needs_host_wait(point):
            host_wait(point)


cdef void _wait_for_other_threads() noexcept nogil:
    """For about a second at most, since one may be in a destructor that waits for this thread."""
    cdef int _pause
    for _pause in range(MOST_PAUSES):
        if _queue.releasing_threads.load() == (release_depth != 0):
            return
        usleep(PAUSE_US)


cdef void release_due(WaitPolicy policy) noexcept:
    """Release all that `policy` allows."""
    if forked or in_host_function():
        return
    if policy == WAIT:
        with nogil:
            _wait_for_other_threads()
            wait_for_queued_work()
            _wait_for_other_threads()
    elif _queue.count.load() == 0 or release_depth != 0:  # an outer call will see to it
        return
    cdef ScopeGuard _releasing = _begin_releasing()
    _poll_streams(0, SIZE_MAX)
    _run_all_due(policy)


cdef void retry_releases() noexcept:
    """Try each release that waits for the next housekeeping, once."""
    if _queue.retries.load() == 0 or forked or release_depth != 0:
        return
    cdef ScopeGuard _releasing = _begin_releasing()
    for _ in range(_queue.retries.load()):
        _run(_take(NEXT_HOUSEKEEPING))
    _run_all_due(NO_WAIT)


cdef void limit_backlog() noexcept:
    """Before allocating memory that has a weight. Nothing else stops a loop on a busy device."""
    if _queue.backlog.load() >= _queue.stuck.load() + BACKLOG_TO_WAIT and not any_capture_running():
        release_due(WAIT)
        _queue.stuck.store(_queue.backlog.load())


cdef void _wait_for_unfenceable() noexcept nogil:
    cdef SyncSet work
    _list_work(&work)
    wait_unfenceable(&work)


cdef void _begin_round() noexcept:
    cdef ScopeGuard _lock = locked(_queue.lock)
    _queue.rounds.fetch_add(1)
    _queue.unfenceable.store(0)


cdef void limit_unfenceable_releases() noexcept:
    """Before making a buffer: wait for the work that no poll can find finished, if it piles up."""
    if (_queue.unfenceable.load() <= MOST_UNFENCEABLE or forked or in_host_function()
            or release_depth != 0 or any_capture_running()):
        return
    _begin_round()
    with nogil:
        _wait_for_unfenceable()
    release_due(NO_WAIT)
