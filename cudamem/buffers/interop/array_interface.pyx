"""The CUDA array interface, out and in, and the choice between it and DLPack."""

from libc.stdint cimport uintptr_t

from cudamem.buffers.base cimport (
    note_export,
    range_of,
    ready_point,
    require_open,
    root_of,
    set_layout,
    shape_of,
)
from cudamem.buffers.interop.dlpack cimport (
    dlpack_is_on_gpu,
    finish_import,
    import_dlpack,
    stream_on,
)
from cudamem.buffers.interop.foreign cimport set_strides
from cudamem.buffers.items cimport item_type
from cudamem.buffers.operation cimport order_stream_after
from cudamem.driver.capturing cimport NOT_CAPTURING, capture_state
from cudamem.driver.cuda cimport CUDA_SUCCESS
from cudamem.driver.guards cimport ContextGuard
from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.handles cimport device_of_range, parse_handle
from cudamem.runtime.stream cimport resolve_stream
from cudamem.runtime.sync.hazards cimport WRITE, find_conflicts
from cudamem.runtime.sync.registry cimport Context, SyncSet, enter_context
from cudamem.runtime.sync.timeline cimport add_point, poll_all

import sys
from collections.abc import Mapping

import numpy as np

from cudamem.buffers.interop.tensors import current_stream, is_tensor
from cudamem.buffers.items import is_native
from cudamem.runtime.options import parse_integer

cdef object _MISSING = object()
cdef dict _modules = sys.modules


cdef inline bint _may_be_in_use(Buffer buf) noexcept:
    cdef Buffer root = root_of(buf)
    cdef SyncSet points
    if root._allocation.ready_epoch:
        add_point(&points, ready_point(root))
    if root._tracked:
        find_conflicts(range_of(buf, WRITE), NULL, &points)
    if points.empty():
        return False
    with nogil:
        busy = not poll_all(&points)
    return busy


cdef bint _legacy_is_usable(Context* context) noexcept nogil:
    """Using it ruins the capture of any blocking stream."""
    cdef ContextGuard entered = enter_context(context)
    return entered.status == CUDA_SUCCESS and capture_state(NULL) == NOT_CAPTURING


cdef int _order_pytorch_after(Buffer buf, DeviceState device) except -1:
    cdef bint usable = True
    handle = current_stream(device.context.ordinal)
    if handle == 0:
        with nogil:
            usable = _legacy_is_usable(device.context)
    return order_stream_after(buf, resolve_stream(handle, device), WRITE) if usable else 0


cdef dict export_interface(Buffer buf, Stream stream, uint64_t address):
    """Describe `buf`, making `stream` cover its queued work.

    A consumer never says which streams it uses, nor when it is done. So the memory lives as long
    as the object does, closed or not, and is reused only after a fence over the whole context.
    """
    order_stream_after(buf, stream, WRITE)
    require_open(buf)
    # PyTorch ignores the stream that the interface names.
    if "torch.cuda" in _modules:
        if _may_be_in_use(buf):
            _order_pytorch_after(buf, stream._device)
        require_open(buf)
    if buf._interface is None:
        note_export(root_of(buf))
        buf._interface = {
            "shape": shape_of(buf),
            "typestr": buf._item.typestr,
            "data": (address, buf._readonly),
            "strides": None,
            "stream": <uintptr_t>stream._handle,
            "version": 3,
        }
    cdef dict interface = buf._interface.copy()
    if buf._item.has_fields:
        # NumPy's own answer, which has a fallback for fields that are out of order.
        interface["descr"] = np.empty(0, buf._item.dtype).__array_interface__["descr"]
    return interface


cdef object _dtype(object source, object interface):
    typestr, descr = interface["typestr"], interface.get("descr")
    if not isinstance(typestr, str):
        raise TypeError(f"typestr must be a str, not {typestr!r}")
    dtype = np.dtype(typestr)
    if dtype.kind == "V":
        # An opaque type string hides fields, or bfloat16 and its kin.
        own = getattr(source, "dtype", None)
        if isinstance(own, np.dtype) and own.itemsize == dtype.itemsize:
            dtype = own
        elif descr and descr != [("", typestr)]:
            dtype = np.lib.format.descr_to_dtype(descr)
            if dtype.itemsize != np.dtype(typestr).itemsize:
                raise ValueError(f"descr {descr!r} does not have the size of {typestr!r}")
    if not is_native(dtype):
        raise ValueError(f"{dtype} is not in the machine's byte order")
    return dtype


cdef int _read_layout(Buffer target, object source, object interface) except -1:
    if not isinstance(interface, Mapping):
        raise TypeError(f"it must be a dict, not {type(interface).__name__}")
    for key in ("shape", "typestr", "data", "version"):
        if key not in interface:
            raise ValueError(f"it has no {key!r}")
    shape, data, strides = interface["shape"], interface["data"], interface.get("strides")
    if not 0 <= parse_integer(interface["version"], "version") <= 3:
        raise ValueError(f"version {interface['version']} is unknown")
    if interface.get("mask") is not None:
        raise ValueError("it has a mask, which a buffer cannot keep")
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"shape must be a tuple, not {shape!r}")
    if not (isinstance(data, (tuple, list)) and len(data) == 2):
        raise TypeError(f"data must be (pointer, read-only), not {data!r}")
    set_layout(target, shape, item_type(_dtype(source, interface)))
    target._ptr = 0 if data[0] is None else parse_handle(data[0], "the pointer", "CUdeviceptr")
    target._readonly = data[1]
    if strides is not None:
        strides = [parse_integer(stride, "a stride") for stride in strides]
        if len(strides) != len(shape):
            raise ValueError(f"strides {strides} do not match shape {shape}")
        set_strides(target, strides, 1)
    return 0


cdef int _import(Buffer target, source, interface, stream, bint strict) except -1:
    cdef int ordinal
    try:
        _read_layout(target, source, interface)
        # No stream proves nothing: PyTorch and Numba leave it out with work on the default one.
        producer = parse_handle(interface.get("stream") or 0, "stream", "CUstream")
    except (TypeError, ValueError, SyntaxError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot use the __cuda_array_interface__ of this {type(source).__name__}: "
                   f"{error}") from None
    if target._nbytes == 0:
        ordinal = resolve_stream(0 if stream is None else stream, None)._device.context.ordinal
    else:
        ordinal = device_of_range(target._ptr, target._nbytes)
        if ordinal < 0:
            raise ValueError(f"the __cuda_array_interface__ of this {type(source).__name__} names "
                             f"{target._nbytes} bytes at {target._ptr:#x}, which no GPU can reach")
    cdef Stream chosen = stream_on(ordinal, stream, strict)
    cdef Stream origin = resolve_stream(producer, chosen._device)
    # A graph cannot wait for outside work, and the default stream is never part of it.
    cdef bint capturing = chosen.is_capturing
    if origin != chosen and (producer > 1 or not capturing):
        if capturing and not origin.is_capturing:
            origin.synchronize()
        else:
            chosen.wait(origin)
    target._imported = True
    return finish_import(target, chosen, source)


cdef bint import_gpu_array(Buffer target, object source, object stream, bint strict) except -1:
    """Open `target` on another library's GPU array. False if `source` is not one.

    DLPack comes first, because it names bfloat16 and tells the producer our stream. Only a
    ForeignArray takes an array that is not C-contiguous.
    """
    if hasattr(source, "__dlpack_device__") and dlpack_is_on_gpu(source):
        try:
            import_dlpack(target, source, stream, strict)
            return True
        except BufferError:  # as for a structured dtype
            if is_tensor(source) or not hasattr(source, "__cuda_array_interface__"):
                raise
    interface = getattr(source, "__cuda_array_interface__", _MISSING)
    if interface is _MISSING:
        return False
    _import(target, source, interface, stream, strict)
    return True
