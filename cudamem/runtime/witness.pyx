"""Knowing whether a graph capture is still running, without its stream.

The capturing stream may be another library's, and dead by the time we want to ask. So a stream
of our own, the witness, joins each capture that we meet, does no work in it, and is asked instead.
Captures that cudamem begins are also announced beforehand, so no thread can miss their start.
"""

from posix.unistd cimport usleep

from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport (
    CU_EVENT_DISABLE_TIMING,
    CU_STREAM_CAPTURE_STATUS_NONE,
    CU_STREAM_NON_BLOCKING,
    CUDA_SUCCESS,
    CUevent,
    CUstreamCaptureStatus,
)
from cudamem.driver.loader cimport cu
from cudamem.runtime.capture_guard cimport end_expected_capture, expect_capture
from cudamem.runtime.registry cimport context_is_alive
from cudamem.runtime.threads cimport destroy_stream


cdef enum:
    PAUSE_US = 100
    MOST_PAUSES = 1000

cdef struct Witness:
    Context* context
    CUstream stream
    uint64_t capture_id

cdef cppclass Witnesses:
    mutex lock
    atomic[size_t] count
    vector[Witness] items
    vector[Witness] spares  # kept for the reasons that closed streams are
    atomic[size_t] announced
    atomic[size_t] waiting  # threads that saw no capture, and may yet synchronise a context

cdef Witnesses* _all = new Witnesses()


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


cdef CUresult add_witness(Context* context, CUstream capturing, uint64_t capture_id) noexcept nogil:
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
    _all.items.push_back(Witness(context, stream, capture_id))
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


cdef void dismiss_witnesses() noexcept nogil:
    """Let go of those whose captures have ended."""
    if _all.count.load() != 0:
        _review(0)


cdef void drop_spare_witnesses() noexcept nogil:
    dismiss_witnesses()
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
    dismiss_witnesses()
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
