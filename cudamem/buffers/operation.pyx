"""The less common steps of an operation. The rest, and how they fit together, is in the .pxd."""

from cudamem.buffers.base cimport find_library_work, publish, record_stream
from cudamem.driver.cuda cimport CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
from cudamem.driver.loader cimport check, require_driver
from cudamem.runtime.stream cimport resolve_stream, stream_confirm
from cudamem.runtime.sync.hazards cimport READ, WRITE, find_inherited
from cudamem.runtime.sync.timeline cimport host_function_timeline, wait_all
from cudamem.runtime.threads cimport in_host_function

from cudamem.driver.errors import CudaError


cdef Stream other_stream(Buffer buf, object stream):
    require_open(buf)
    cdef Stream chosen = buf._stream
    if stream is None:
        stream_confirm(chosen)
        return chosen
    cdef int ordinal = chosen._device.context.ordinal
    chosen = resolve_stream(stream, chosen._device)
    if chosen._device.context.ordinal != ordinal:
        raise ValueError(f"the buffer is on device {ordinal}, "
                         f"but the stream is on device {chosen._device.context.ordinal}")
    return chosen


cdef int refuse_write() except -1:
    raise ValueError("the destination is read-only")


cdef int refuse_capture(str what) except -1:
    raise CudaError(f"{what} cannot be captured in a graph; use the _async copies with a "
                    "PinnedHostBuffer", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")


cdef int order_stream_after(Buffer buf, Stream stream, bint write) except -1:
    """Order `stream` after the queued work on `buf`, for another library to go on from there."""
    cdef Operation op
    cdef CUresult status = CUDA_SUCCESS
    begin(&op, stream, 0)
    try:
        use(&op, buf, READ, first_contents=False)
        publish(buf)
        if is_captured(op.timeline):  # the graph may get the address
            record_stream(root_of(buf), stream)
            note_captured(op.timeline, range_of(buf, not buf._readonly), root_of(buf))
        if write and buf._nbytes:
            find_conflicts(range_of(buf, WRITE), op.timeline, &op.awaited)
        if not op.awaited.empty():
            with nogil:
                status = wait_for_conflicts(&op)
    finally:
        end(&op)
    return check(status, "ordering a stream after a buffer's queued work")


cdef int host_access(Range wanted) except -1:
    """Wait for the queued work that the host's own use of `wanted` must follow."""
    cdef SyncSet points
    require_driver()
    if in_host_function():  # on its own stream, what came before is over, and no more can start
        find_conflicts(wanted, host_function_timeline, &points)
        find_inherited(wanted, host_function_timeline, &points)
    else:
        find_conflicts(wanted, NULL, &points)
    return _await(&points)


cdef int await_libraries(Buffer buf) except -1:
    """Wait for whatever other libraries may have queued on `buf`."""
    cdef SyncSet points
    if not in_host_function():  # which cannot wait, and comes after the work on its own stream
        find_library_work(root_of(buf), &points)
    return _await(&points)


cdef int _await(SyncSet* points) except -1:
    cdef CUresult status
    if points.empty():
        return 0
    with nogil:
        status = wait_all(points)
        points.clear()
    return check(status, "waiting for queued work")
