"""Deciding whether an event over a whole context is safe: it ruins every capture in the context.

The driver has no call that says whether any stream is capturing. But it numbers the process's
graphs in sequence, and each capture makes one. So a gap between two graphs of ours shows that
somebody may have begun a capture, and only a synchronised context shows that it has ended. An
expected capture, whose start and end we are told of, accounts for its own graphs.
"""

from posix.unistd cimport close, read

from libc.stdio cimport snprintf, sscanf
from libc.string cimport strstr
from libcpp.mutex cimport mutex

from cudamem.driver.cuda cimport CUDA_SUCCESS, CUgraph
from cudamem.driver.loader cimport cu, forked


cdef extern from "<sys/mman.h>" nogil:
    const unsigned MFD_CLOEXEC
    int memfd_create(const char*, unsigned)

cdef cppclass Guard:
    mutex lock  # held over a context event, so that no expected capture begins meanwhile
    size_t expected  # captures that are about to begin, or running
    uint64_t owed  # graphs that they have yet to be seen making
    uint64_t last_graph
    uint64_t gaps

cdef Guard* _guard = new Guard()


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
    cdef uint64_t missed = number - _guard.last_graph - 1
    _guard.gaps += missed > _guard.owed
    _guard.owed -= min(missed, _guard.owed)
    _guard.last_graph = number


cdef void expect_capture() noexcept nogil:
    """Make no context event until `end_expected_capture`. On return the capture may begin."""
    _guard.lock.lock()
    _look_for_gap()
    _guard.expected += 1
    _guard.owed += 1
    _guard.lock.unlock()


cdef void expect_instantiation() noexcept nogil:
    """Look for other captures now, since the end of an expected one makes any number of graphs."""
    _guard.lock.lock()
    _look_for_gap()
    _guard.lock.unlock()


cdef void end_expected_capture() noexcept nogil:
    _guard.lock.lock()
    _guard.expected -= 1
    _guard.owed = min(_guard.owed, <uint64_t>_guard.expected)
    _guard.last_graph = _number_of_new_graph()
    _guard.lock.unlock()


cdef bint is_capture_expected() noexcept nogil:
    _guard.lock.lock()
    cdef bint expected = _guard.expected != 0
    _guard.lock.unlock()
    return expected


cdef bint begin_context_event(Context* context) noexcept nogil:
    """Whether one may be recorded now. If so, `end_context_event` must follow."""
    _guard.lock.lock()
    if _guard.gaps == context.captures_ruled_out and _guard.expected == 0:
        _look_for_gap()
    if _guard.gaps == context.captures_ruled_out and _guard.expected == 0:
        return True
    _guard.lock.unlock()
    return False


cdef void end_context_event() noexcept nogil:
    _guard.lock.unlock()


cdef uint64_t possible_captures() noexcept nogil:
    """How often somebody may have begun a capture, up to now."""
    _guard.lock.lock()
    if _guard.expected == 0:
        _look_for_gap()
    cdef uint64_t count = _guard.gaps
    _guard.lock.unlock()
    return count


cdef void rule_out_captures(Context* context, uint64_t count) noexcept nogil:
    """The context was synchronised, which no capture survives, after `possible_captures`."""
    _guard.lock.lock()
    context.captures_ruled_out = max(context.captures_ruled_out, count)
    _guard.lock.unlock()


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
