"""The few steps of handing over a batch that need the buffers' insides."""

from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport Buffer, close_buffer, view_on
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.items cimport is_padded, item_type
from cudamem.buffers.operation cimport (
    Operation,
    begin,
    choose_stream,
    end,
    hand_over,
    start,
    stop,
    use,
)
from cudamem.driver.copying cimport copy_across
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult, CUstreamCaptureMode
from cudamem.driver.loader cimport check
from cudamem.runtime.device cimport resolve_device
from cudamem.runtime.stream cimport Stream, resolve_stream
from cudamem.runtime.timeline cimport relax, unrelax


def as_stream(stream, device):
    """Return the Stream for a `stream=` argument. `device` places the default streams."""
    return resolve_stream(stream, None if device is None else resolve_device(device))


def ready_on(upload, Stream stream not None):
    """Give `upload.buf` this stream as its own, which is made to wait for the work queued on it.

    Only the new `upload.buf` stays open, so that closing it frees the memory. Ctrl-C cannot come
    between the two steps here.
    """
    cdef Buffer buf = <DeviceBuffer?>upload.buf
    cdef Stream chosen = choose_stream(buf, stream)
    if chosen is not buf._stream:
        upload.buf = view_on(buf, chosen)
        close_buffer(buf)
    hand_over(upload.buf, chosen, True)
    return upload.buf


def copy_out(DeviceBuffer buf not None, uint64_t address, Stream stream not None):
    """Queue a copy of `buf` to memory that a library has just allocated for use on `stream`."""
    cdef Operation op
    cdef CUresult status = CUDA_SUCCESS
    begin(&op, choose_stream(buf, stream), buf._nbytes)
    try:
        use(&op, buf, False, False)
        if buf._nbytes:
            with nogil:
                status = start(&op)
                if status == CUDA_SUCCESS:
                    status = copy_across(address, buf._ptr, buf._nbytes, op.handle)
                stop(&op)
    finally:
        end(&op)
    check(status, "copying a batch into the library's array")


def call_relaxed(function, *args):
    """Return `function(*args)`, whose cudaMalloc must not ruin another thread's capture."""
    cdef CUstreamCaptureMode mode = relax()
    try:
        return function(*args)
    finally:
        unrelax(mode)


def has_dlpack_type(dtype):
    """Return whether DLPack can describe `dtype` to any consumer."""
    item = item_type(dtype)
    return item.dlpack_code >= 0 and not is_padded(item)
