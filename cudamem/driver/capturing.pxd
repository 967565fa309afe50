# Asking whether a stream is capturing. It comes before any other question, most of which would
# ruin a capture.

from cudamem.driver.cuda cimport (
    CU_STREAM_CAPTURE_STATUS_NONE,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
    CUresult,
    CUstream,
    CUstreamCaptureStatus,
)
from cudamem.driver.loader cimport cu


cdef extern from "cuda.h":
    # Statuses, so that a caller that cannot work in a capture may return the answer as its own.
    const CUresult NOT_CAPTURING "CUDA_SUCCESS"
    const CUresult CAPTURING "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"


cdef inline CUresult capture_state(CUstream stream) noexcept nogil:
    """NOT_CAPTURING, CAPTURING, or the driver's error.

    The legacy stream counts as capturing while a blocking stream does, since it is barred then.
    """
    cdef CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE
    cdef CUresult status = cu.cuStreamIsCapturing(stream, &capture)
    if status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or capture != CU_STREAM_CAPTURE_STATUS_NONE:
        return CAPTURING
    return status
