# The driver's side of Stream's methods, which needs no GIL.

from cudamem.driver.cuda cimport (
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUevent,
    CUresult,
    CUstream,
    CUstreamCaptureMode,
)
from cudamem.driver.loader cimport cu
from cudamem.runtime.sync.registry cimport OURS, Timeline
from cudamem.runtime.sync.timeline cimport (
    enter,
    fence,
    is_captured,
    leave,
    relax,
    stream_synchronize,
    unrelax,
)


cdef enum StreamCall:
    SYNCHRONIZE
    QUERY
    WAIT_EVENT
    GET_PRIORITY


cdef inline CUresult call_on_stream(
    Timeline* timeline, CUstream handle, StreamCall call, void* argument
) noexcept nogil:
    cdef bint pushed
    cdef CUstreamCaptureMode mode
    cdef CUresult status = enter(timeline.context, &pushed)
    if status != CUDA_SUCCESS:
        pass
    elif call == WAIT_EVENT:
        if timeline.unfenced.load() and timeline.kind.load() == OURS:
            fence(timeline, True)  # or earlier sync points would inherit this wait
        status = cu.cuStreamWaitEvent(handle, <CUevent>argument, 0)
    elif is_captured(timeline):  # the driver would ruin the capture
        status = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    elif call == SYNCHRONIZE:
        status = stream_synchronize(timeline, handle)
    elif call == GET_PRIORITY:
        status = cu.cuStreamGetPriority(handle, <int*>argument)
    else:
        mode = relax()
        status = cu.cuStreamQuery(handle)
        unrelax(mode)
    leave(pushed)
    return status
