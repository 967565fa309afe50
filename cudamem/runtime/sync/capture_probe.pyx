"""Knowing whether any graph capture is running. The driver has no call that says so.

For a capture that cudamem has seen, a stream of our own, the probe, joins it, does no work in it,
and is asked: the capturing stream may be another library's, and dead by then. Captures that cudamem
begins are also announced beforehand, so no thread can miss their start.

Unseen captures matter for an event over a whole context, which ruins them. The driver numbers the
process's graphs in sequence, and each capture makes one. So a gap between two graphs of ours shows
that somebody may have begun a capture, and only a synchronised context shows that it has ended. An
expected capture accounts for its own graphs: that is an announced one, or one that is begun through
the methods that library_captures.py wraps.
"""

from posix.unistd cimport close, read, usleep

from libc.stdio cimport snprintf, sscanf
from libc.string cimport strstr
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex
from libcpp.utility cimport move
from libcpp.vector cimport vector

from cudamem.driver.capturing cimport NOT_CAPTURING, capture_state
from cudamem.driver.cuda cimport (
    CU_EVENT_DISABLE_TIMING,
    CU_STREAM_NON_BLOCKING,
    CUDA_SUCCESS,
    CUevent,
    CUgraph,
)
from cudamem.driver.guards cimport locked
from cudamem.driver.loader cimport cu, forked
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.sync.registry cimport context_is_alive
from cudamem.runtime.threads cimport destroy_stream, release_gil_for_host_functions

cdef enum:
    PAUSE_US = 100
    MOST_PAUSES = 1000

cdef struct Probe:
    Context* context
    CUstream stream
    uint64_t capture_id

cdef cppclass Probes:
    mutex lock
    atomic[size_t] count
    vector[Probe] items
    vector[Probe] spares  # kept for the reasons that closed streams are
    atomic[size_t] announced
    atomic[size_t] waiting  # threads that saw no capture, and may yet synchronise a context

cdef Probes* _all = new Probes()


cdef CUresult _follow(CUstream stream, CUstream leader, CUevent event) noexcept nogil:
    return cu.cuEventRecord(event, leader) or cu.cuStreamWaitEvent(stream, event, 0)


cdef CUstream _take_spare(Context* context) noexcept nogil:
    cdef ScopeGuard _lock = locked(_all.lock)
    cdef size_t index
    for index in range(_all.spares.size()):
        if _all.spares[index].context == context:
            stream = _all.spares[index].stream
            _all.spares.erase(_all.spares.begin() + index)
            return stream
    return NULL


cdef CUresult add_probe(Context* context, CUstream capturing, uint64_t capture_id) noexcept nogil:
    """Start following a capture. Its context is current."""
    # This may create a stream, and so wait for the device.
    cdef ScopeGuard _gil = release_gil_for_host_functions()
    cdef CUevent event = NULL
    cdef CUresult status = CUDA_SUCCESS
    if capture_is_running(capture_id):
        return CUDA_SUCCESS
    cdef CUstream stream = _take_spare(context)
    if stream == NULL:
        status = cu.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0)
    if status != CUDA_SUCCESS:
        return status
    status = cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING)
    if status == CUDA_SUCCESS:  # a capture must end with every branch joined
        status = _follow(stream, capturing, event) or _follow(capturing, stream, event)
        cu.cuEventDestroy(event)
    cdef ScopeGuard _lock = locked(_all.lock)
    _all.items.push_back(Probe(context, stream, capture_id))
    _all.count.store(_all.items.size())
    return status


cdef bint _review(uint64_t capture_id) noexcept nogil:
    cdef size_t kept = 0
    cdef bint found = False
    cdef ScopeGuard _lock = locked(_all.lock)
    for item in _all.items:
        if not context_is_alive(item.context):
            continue
        if capture_state(item.stream) != NOT_CAPTURING:
            found = found or item.capture_id == capture_id
            _all.items[kept] = item
            kept += 1
        elif item.context.primary == item.context:
            _all.spares.push_back(item)
        else:  # a borrowed context's owner may destroy it as soon as we have let go
            destroy_stream(item.stream)
    _all.items.resize(kept)
    _all.count.store(kept)
    return found


cdef bint capture_is_running(uint64_t capture_id) noexcept nogil:
    return _all.count.load() != 0 and _review(capture_id)


cdef void release_ended_probes() noexcept nogil:
    """Let go of those whose captures have ended."""
    if _all.count.load() != 0:
        _review(0)


cdef void drop_spare_probes() noexcept nogil:
    release_ended_probes()
    cdef ScopeGuard _lock = locked(_all.lock)
    for item in _all.spares:
        if context_is_alive(item.context):
            destroy_stream(item.stream)
    _all.spares.clear()


cdef bint any_capture_running() noexcept nogil:
    """Whether a capture that we have seen or announced is running. Free when there is none."""
    if _all.announced.load() != 0:
        return True
    release_ended_probes()
    return _all.count.load() != 0


cdef void announce_capture() noexcept nogil:
    """Count a capture as running until `retract_capture`. On return it is safe to begin it."""
    cdef int pauses = 0
    _all.announced.fetch_add(1)
    _expect_capture()
    # A context synchronisation ruins a capture only as it starts, and may itself be waiting for
    # this thread. So wait for a tenth of a second at most.
    while _all.waiting.load() != 0 and pauses < MOST_PAUSES:
        usleep(PAUSE_US)
        pauses += 1


cdef void retract_capture() noexcept nogil:
    _end_expected_capture()
    _all.announced.fetch_sub(1)


cdef void _end_context_wait(void* unused) noexcept nogil:
    _all.waiting.fetch_sub(1)


cdef ScopeGuard allow_context_wait() noexcept nogil:
    """An active guard if a context may be synchronised now, which ruins every capture in it."""
    if _all.announced.load() != 0:  # so that threads which are refused cannot hold up a capture
        return ScopeGuard()
    _all.waiting.fetch_add(1)
    cdef ScopeGuard waiting = ScopeGuard(_end_context_wait, NULL)
    if any_capture_running():
        return ScopeGuard()
    return move(waiting)


cdef extern from "<sys/mman.h>" nogil:
    const unsigned MFD_CLOEXEC
    int memfd_create(const char*, unsigned)

cdef cppclass GraphCount:
    mutex lock  # held over a context event, so that no expected capture begins meanwhile
    size_t expected  # captures that are about to begin, or running
    uint64_t owed  # graphs that they have yet to be seen making
    uint64_t last_graph
    uint64_t gaps

cdef GraphCount* _graphs = new GraphCount()


cdef uint64_t _number_of_new_graph() noexcept nogil:
    """0 if it cannot be read. Before CUDA 13.1 only a graph's description gives it."""
    cdef CUgraph graph = NULL
    cdef char[32] path
    cdef char[256] text
    cdef unsigned long long number = 0
    cdef int file = memfd_create("graph", MFD_CLOEXEC)
    if file < 0:
        return 0
    text[0] = 0
    snprintf(path, sizeof(path), "/proc/self/fd/%d", file)
    if cu.cuGraphCreate(&graph, 0) == CUDA_SUCCESS:
        if cu.cuGraphDebugDotPrint(graph, path, 0) == CUDA_SUCCESS:
            text[max(read(file, text, sizeof(text) - 1), 0)] = 0
        cu.cuGraphDestroy(graph)
    close(file)
    cdef const char* label = strstr(text, "graph_")
    return number if label != NULL and sscanf(label, "graph_%llu", &number) == 1 else 0


cdef void _look_for_gap() noexcept nogil:
    cdef uint64_t number = _number_of_new_graph()
    cdef uint64_t missed = number - _graphs.last_graph - 1
    _graphs.gaps += missed > _graphs.owed
    _graphs.owed -= min(missed, _graphs.owed)
    _graphs.last_graph = number


cdef void _expect_capture() noexcept nogil:
    """Make no context event until `_end_expected_capture`. On return the capture may begin."""
    cdef ScopeGuard _lock = locked(_graphs.lock)
    _look_for_gap()
    _graphs.expected += 1
    _graphs.owed += 1


cdef void expect_instantiation() noexcept nogil:
    """Look for other captures now, since the end of an expected one makes any number of graphs."""
    cdef ScopeGuard _lock = locked(_graphs.lock)
    _look_for_gap()


cdef void _end_expected_capture() noexcept nogil:
    cdef ScopeGuard _lock = locked(_graphs.lock)
    _graphs.expected -= 1
    _graphs.owed = min(_graphs.owed, <uint64_t>_graphs.expected)
    _graphs.last_graph = _number_of_new_graph()


cdef bint is_capture_expected() noexcept nogil:
    cdef ScopeGuard _lock = locked(_graphs.lock)
    return _graphs.expected != 0


cdef ScopeGuard allow_context_event(Context* context) noexcept nogil:
    """An active guard if an event over the whole context may be recorded now."""
    cdef ScopeGuard lock = locked(_graphs.lock)
    if _graphs.gaps != context.captures_ruled_out or _graphs.expected != 0:
        return ScopeGuard()
    _look_for_gap()
    if _graphs.gaps != context.captures_ruled_out:
        return ScopeGuard()
    return move(lock)


cdef uint64_t possible_captures() noexcept nogil:
    """How often somebody may have begun a capture, up to now."""
    cdef ScopeGuard _lock = locked(_graphs.lock)
    if _graphs.expected == 0:
        _look_for_gap()
    return _graphs.gaps


cdef void rule_out_captures(Context* context, uint64_t count) noexcept nogil:
    """The context was synchronised, which no capture survives, after `possible_captures`."""
    cdef ScopeGuard _lock = locked(_graphs.lock)
    context.captures_ruled_out = max(context.captures_ruled_out, count)


def before_capture():
    """Say that another library is about to begin a capture."""
    cdef RuntimeLock _runtime = lock_runtime()
    if not forked:
        with nogil:
            _expect_capture()


def before_capture_end():
    """Say that it is about to end the capture."""
    cdef RuntimeLock _runtime = lock_runtime()
    if not forked:
        with nogil:
            expect_instantiation()


def after_capture():
    """Say that the capture has ended, or did not begin."""
    cdef RuntimeLock _runtime = lock_runtime()
    if not forked:
        with nogil:
            _end_expected_capture()
