"""Knowing whether a graph capture is still running, without its stream.

The capturing stream may be another library's, and dead by the time we want to ask. So a stream
of our own, the probe, joins each capture that we meet, does no work in it, and is asked instead.
Captures that cudamem begins are also announced beforehand, so no thread can miss their start.
"""

from posix.unistd cimport close, read, usleep

from libc.stdio cimport snprintf, sscanf
from libc.string cimport strstr
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport (
    CU_EVENT_DISABLE_TIMING,
    CU_STREAM_CAPTURE_STATUS_NONE,
    CU_STREAM_NON_BLOCKING,
    CUDA_SUCCESS,
    CUevent,
    CUgraph,
    CUstreamCaptureStatus,
)
from cudamem.driver.loader cimport cu, forked
from cudamem.runtime.sync.registry cimport context_is_alive
from cudamem.runtime.threads cimport destroy_stream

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
    cdef CUresult status = cu.cuEventRecord(event, leader)
    return cu.cuStreamWaitEvent(stream, event, 0) if status == CUDA_SUCCESS else status


cdef CUstream _take_spare(Context* context) noexcept nogil:
    cdef CUstream stream = NULL
    cdef size_t index
    _all.lock.lock()
    for index in range(_all.spares.size()):
        if _all.spares[index].context == context:
            stream = _all.spares[index].stream
            _all.spares.erase(_all.spares.begin() + index)
            break
    _all.lock.unlock()
    return stream


cdef CUresult add_probe(Context* context, CUstream capturing, uint64_t capture_id) noexcept nogil:
    """Start watching a capture. Its context is current."""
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
    if status == CUDA_SUCCESS:
        status = _follow(stream, capturing, event)
        if status == CUDA_SUCCESS:  # a capture must end with every branch joined
            status = _follow(capturing, stream, event)
        cu.cuEventDestroy(event)
    _all.lock.lock()
    _all.items.push_back(Probe(context, stream, capture_id))
    _all.count.store(_all.items.size())
    _all.lock.unlock()
    return status


cdef bint _review(uint64_t capture_id) noexcept nogil:
    cdef CUstreamCaptureStatus state
    cdef size_t kept = 0
    cdef bint found = False
    _all.lock.lock()
    for item in _all.items:
        if not context_is_alive(item.context):
            continue
        if (cu.cuStreamIsCapturing(item.stream, &state) != CUDA_SUCCESS
                or state != CU_STREAM_CAPTURE_STATUS_NONE):
            found = found or item.capture_id == capture_id
            _all.items[kept] = item
            kept += 1
        elif item.context.primary == item.context:
            _all.spares.push_back(item)
        else:  # a borrowed context's owner may destroy it as soon as we have let go
            destroy_stream(item.stream)
    _all.items.resize(kept)
    _all.count.store(kept)
    _all.lock.unlock()
    return found


cdef bint capture_is_running(uint64_t capture_id) noexcept nogil:
    return _all.count.load() != 0 and _review(capture_id)


cdef void release_ended_probes() noexcept nogil:
    """Let go of those whose captures have ended."""
    if _all.count.load() != 0:
        _review(0)


cdef void drop_spare_probes() noexcept nogil:
    release_ended_probes()
    _all.lock.lock()
    for item in _all.spares:
        if context_is_alive(item.context):
            destroy_stream(item.stream)
    _all.spares.clear()
    _all.lock.unlock()


cdef bint any_capture_running() noexcept nogil:
    """Whether a capture that we have met or announced is running. Free when there is none."""
    if _all.announced.load() != 0:
        return True
    release_ended_probes()
    return _all.count.load() != 0


cdef void announce_capture() noexcept nogil:
    """Count a capture as running until `retract_capture`. On return it is safe to begin it."""
    cdef int pauses = 0
    _all.announced.fetch_add(1)
    expect_capture()
    # A wait does its harm as it starts, and may not end before this thread has gone on.
    while _all.waiting.load() != 0 and pauses < MOST_PAUSES:
        usleep(PAUSE_US)
        pauses += 1


cdef void retract_capture() noexcept nogil:
    end_expected_capture()
    _all.announced.fetch_sub(1)


cdef bint begin_context_wait() noexcept nogil:
    """Whether a context may be synchronised now, which ruins every capture in it.

    If so, `end_context_wait` must follow.
    """
    if _all.announced.load() != 0:  # so that threads which are refused cannot hold up a capture
        return False
    _all.waiting.fetch_add(1)
    if not any_capture_running():
        return True
    end_context_wait()
    return False


cdef void end_context_wait() noexcept nogil:
    _all.waiting.fetch_sub(1)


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


cdef void expect_capture() noexcept nogil:
    """Make no context event until `end_expected_capture`. On return the capture may begin."""
    _graphs.lock.lock()
    _look_for_gap()
    _graphs.expected += 1
    _graphs.owed += 1
    _graphs.lock.unlock()


cdef void expect_instantiation() noexcept nogil:
    """Look for other captures now, since the end of an expected one makes any number of graphs."""
    _graphs.lock.lock()
    _look_for_gap()
    _graphs.lock.unlock()


cdef void end_expected_capture() noexcept nogil:
    _graphs.lock.lock()
    _graphs.expected -= 1
    _graphs.owed = min(_graphs.owed, <uint64_t>_graphs.expected)
    _graphs.last_graph = _number_of_new_graph()
    _graphs.lock.unlock()


cdef bint is_capture_expected() noexcept nogil:
    _graphs.lock.lock()
    cdef bint expected = _graphs.expected != 0
    _graphs.lock.unlock()
    return expected


cdef bint begin_context_event(Context* context) noexcept nogil:
    """Whether one may be recorded now. If so, `end_context_event` must follow."""
    _graphs.lock.lock()
    if _graphs.gaps == context.captures_ruled_out and _graphs.expected == 0:
        _look_for_gap()
    if _graphs.gaps == context.captures_ruled_out and _graphs.expected == 0:
        return True
    _graphs.lock.unlock()
    return False


cdef void end_context_event() noexcept nogil:
    _graphs.lock.unlock()


cdef uint64_t possible_captures() noexcept nogil:
    """How often somebody may have begun a capture, up to now."""
    _graphs.lock.lock()
    if _graphs.expected == 0:
        _look_for_gap()
    cdef uint64_t count = _graphs.gaps
    _graphs.lock.unlock()
    return count


cdef void rule_out_captures(Context* context, uint64_t count) noexcept nogil:
    """The context was synchronised, which no capture survives, after `possible_captures`."""
    _graphs.lock.lock()
    context.captures_ruled_out = max(context.captures_ruled_out, count)
    _graphs.lock.unlock()


def before_capture():
    """Say that another library is about to begin a capture."""
    if not forked:
        with nogil:
            expect_capture()


def before_end():
    """Say that it is about to end the capture."""
    if not forked:
        with nogil:
            expect_instantiation()


def after_capture():
    """Say that the capture has ended, or did not begin."""
    if not forked:
        with nogil:
            end_expected_capture()
