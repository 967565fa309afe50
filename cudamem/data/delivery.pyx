"""The few steps of handing over a batch that need the buffers' insides."""

from cudamem.buffers.base cimport Buffer, close_buffer, view_on
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.items cimport item_type
from cudamem.buffers.operation cimport choose_stream, hand_over
from cudamem.runtime.device cimport resolve_device
from cudamem.runtime.stream cimport Stream, resolve_stream


def as_stream(stream, device):
    """Return the Stream for a `stream=` argument. `device` places the default streams."""
    return resolve_stream(stream, None if device is None else resolve_device(device))


def ready_on(DeviceBuffer buf not None, Stream stream not None):
    """Return `buf` with `stream` as its own, which is made to wait for the work queued on it.

    Only the result stays open, so that closing it frees the memory.
    """
    cdef Buffer view = buf
    cdef Stream chosen = choose_stream(buf, stream)
    if chosen is not buf._stream:
        view = view_on(buf, chosen)
        close_buffer(buf)
    hand_over(view, chosen, True)
    return view


def has_dlpack_type(dtype):
    """Return whether DLPack can describe `dtype`."""
    return item_type(dtype).dlpack_code >= 0
