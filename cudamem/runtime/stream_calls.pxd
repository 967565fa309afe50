# The driver's side of Stream's methods, which needs no GIL.

from cudamem.driver.cuda cimport (
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUevent,
    CUresult,
    CUstream,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, relax_capture_mode
from cudamem.driver.loader cimport cu
from cudamem.runtime.sync.registry cimport OURS, Timeline, enter_context
from cudamem.runtime.sync.timeline cimport fence, is_captured, stream_synchronize


cdef enum StreamCall:
    SYNCHRONIZE
    QUERY
    WAIT_EVENT
    GET_PRIORITY


cdef inline CUresult call_on_stream(
    Timeline* timeline, CUstream handle, StreamCall call, void* argument
) noexcept nogil:
    cdef ContextGuard entered = enter_context(timeline.context)
    if entered.status != CUDA_SUCCESS:
        return entered.status
    if call == WAIT_EVENT:
        if timeline.unfenced.load() and timeline.kind.load() == OURS:
            fence(timeline)  # or earlier sync points would inherit this wait
        return cu.cuStreamWaitEvent(handle, <CUevent>argument, 0)
    if is_captured(timeline):  # the driver would ruin the capture
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    if call == SYNCHRONIZE:
        return stream_synchronize(timeline, handle)
    if call == GET_PRIORITY:
        return cu.cuStreamGetPriority(handle, <int*>argument)
    cdef ScopeGuard _relaxed = relax_capture_mode()
    return cu.cuStreamQuery(handle)
