"""Asking about, copying and filling memory by address.

Each side is wrapped for the length of the call, as a buffer or an array that owns nothing. So
these share the copy engine and the hazard tracker with every other operation.
"""

from posix.mman cimport MS_ASYNC, msync

from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport ENOMEM, errno
from libc.stdint cimport uint64_t
from libc.string cimport memmove, memset as set_bytes

from cudamem.buffers.base cimport Buffer, open_on_stream, set_layout
from cudamem.buffers.copies cimport copy_any
from cudamem.buffers.fills cimport fill_bytes
from cudamem.buffers.items cimport BYTE
from cudamem.buffers.operation cimport host_access
from cudamem.driver.cuda cimport (
    CU_MEMORYTYPE_HOST,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_HOST_POINTER,
    CU_POINTER_ATTRIBUTE_IS_MANAGED,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUpointer_attribute,
)
from cudamem.driver.loader cimport check, cu, require_driver
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.pool cimport refuse_if_asleep
from cudamem.memory.unpooled cimport borrowed_memory
from cudamem.runtime.device cimport DeviceState, device_by_ordinal
from cudamem.runtime.handles cimport address_in, parse_handle
from cudamem.runtime.stream cimport Stream, default_stream, resolve_stream
from cudamem.runtime.sync.hazards cimport READ, WRITE, Range

import mmap

import numpy as np

from cudamem.buffers.pointers import PointerInfo
from cudamem.driver.errors import CudaError
from cudamem.memory.enums import MemcpyKind, MemoryType
from cudamem.runtime.options import parse_enum, parse_integer, parse_size


cdef enum Kind:  # as MemoryType
    UNREGISTERED
    PINNED
    DEVICE
    MANAGED

cdef struct Side:
    uint64_t address
    Kind kind
    int ordinal
    uint64_t host_address  # 0 where the driver knows none


cdef Side _look_up(uint64_t address) except *:
    cdef Side side = Side(address, UNREGISTERED, 0, 0)
    cdef unsigned kind = 0, managed = 0
    cdef CUpointer_attribute[4] asked = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_HOST_POINTER]
    cdef void* answers[4]
    answers[0], answers[1] = &kind, &managed
    answers[2], answers[3] = &side.ordinal, &side.host_address
    require_driver()
    if address:
        check(cu.cuPointerGetAttributes(4, asked, answers, address), "looking up an address")
    if kind:
        side.kind = MANAGED if managed else PINNED if kind == CU_MEMORYTYPE_HOST else DEVICE
    return side


def pointer_info(ptr):
    """Return a PointerInfo: what the driver knows about an address, which may be any number."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef Side side = _look_up(parse_handle(ptr, "ptr", "CUdeviceptr"))
    if side.kind == UNREGISTERED:
        return PointerInfo(MemoryType.UNREGISTERED, None, None, None)
    cdef DeviceState device = device_by_ordinal(max(side.ordinal, 0))
    return PointerInfo(MemoryType(side.kind), device.wrap(),
                       address_in(device.context, side.address) or None, side.host_address or None)


cdef bint _is_mapped(uint64_t address, uint64_t nbytes) except -1:
    cdef uint64_t offset = address % <uint64_t>mmap.PAGESIZE
    # It writes nothing back, and fails this way only if some page is not mapped.
    return msync(<void*>(address - offset), nbytes + offset, MS_ASYNC) == 0 or errno != ENOMEM


cdef Side _side(uint64_t address, uint64_t nbytes, str name) except *:
    """Look up `nbytes` bytes at an address, and refuse them if they plainly do not exist."""
    if address == 0 or address + nbytes < address:
        raise ValueError(f"{name}: there cannot be {nbytes} bytes at address {address:#x}")
    refuse_if_asleep(address)
    cdef Side first = _look_up(address), last = _look_up(address + nbytes - 1)
    if first.kind < DEVICE and last.kind < DEVICE:
        first.kind = first.kind if first.kind == last.kind else UNREGISTERED
        first.address = first.host_address or address
        if first.kind == UNREGISTERED and not _is_mapped(first.address, nbytes):
            raise ValueError(f"{name}: the {nbytes} bytes at {address:#x} are not all mapped")
    elif first.kind != last.kind or first.ordinal != last.ordinal:
        raise ValueError(f"{name}: the {nbytes} bytes at {address:#x} are not in one allocation")
    return first


cdef int _check_kind(object kind, Side side, bint on_device, str name) except -1:
    if side.kind != MANAGED and on_device != (side.kind == DEVICE):
        raise ValueError(f"kind is {kind.name.lower()}, but {name} ({side.address:#x}) is "
                         f"{'host' if on_device else 'device'} memory")
    return 0


cdef Stream _stream_for(object stream, Side side):
    cdef DeviceState device = None if side.kind < DEVICE else device_by_ordinal(side.ordinal)
    return resolve_stream(0 if stream is None else stream, device)


cdef Buffer _as_buffer(Side side, uint64_t nbytes, Stream stream):
    cdef Buffer buf = Buffer.__new__(Buffer)
    set_layout(buf, nbytes, BYTE)
    buf._ptr = side.address
    if side.kind == DEVICE and side.ordinal != stream._device.context.ordinal:
        stream = default_stream(device_by_ordinal(side.ordinal))
    open_on_stream(buf, stream)
    buf._resource = borrowed_memory
    return buf


cdef object _as_array(Side side, uint64_t nbytes):
    return np.asarray(PyMemoryView_FromMemory(<char*>side.address, nbytes, PyBUF_WRITE))


cdef int _take_turn(Stream stream, Range written) except -1:
    """Wait until the host may do a stream's work itself."""
    if stream.is_capturing:
        raise CudaError("work on host memory alone cannot be captured in a graph",
                        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                        "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
    stream.synchronize()
    return host_access(written)


def memcpy(dst, src, nbytes, *, kind="default", stream=None):
    """Copy between raw addresses, in the order of `stream` and of other cudamem calls on them.

    The copy is queued, but host memory that is not pinned is done with on return, and so are both
    sides of a copy within the host. `kind` is only checked against the addresses.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    cdef uint64_t to = parse_handle(dst, "dst", "CUdeviceptr")
    cdef uint64_t origin = parse_handle(src, "src", "CUdeviceptr")
    cdef uint64_t size = parse_size(nbytes, "nbytes")
    kind = parse_enum(MemcpyKind, kind)
    if size == 0:
        resolve_stream(0 if stream is None else stream, None)
        return
    cdef Side target = _side(to, size, "dst"), source = _side(origin, size, "src")
    if kind != MemcpyKind.DEFAULT:
        _check_kind(kind, target, kind.name.endswith("DEVICE"), "dst")
        _check_kind(kind, source, kind.name.startswith("DEVICE"), "src")
    # The side that is tied most firmly to a device chooses the default stream.
    cdef bint into = target.kind == DEVICE or (target.kind == MANAGED and source.kind != DEVICE)
    cdef Side near = target if into else source, far = source if into else target
    cdef Stream chosen = _stream_for(stream, near)
    if near.kind < DEVICE:
        host_access(Range(source.address, source.address + size, READ))
        _take_turn(chosen, Range(target.address, target.address + size, WRITE))
        with nogil:
            memmove(<void*>target.address, <void*>source.address, size)
        return
    other = _as_array(far, size) if far.kind < DEVICE else _as_buffer(far, size, chosen)
    copy_any(_as_buffer(near, size, chosen), other, into, chosen, far.kind == UNREGISTERED)


def memset(ptr, byte, nbytes, *, stream=None):
    """Set bytes at a raw address, ordered like `memcpy`. Host memory is set on return."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef uint64_t address = parse_handle(ptr, "ptr", "CUdeviceptr")
    cdef uint64_t size = parse_size(nbytes, "nbytes")
    byte = parse_integer(byte, "byte")
    if not 0 <= byte <= 255:
        raise ValueError(f"byte must be from 0 to 255, not {byte}")
    cdef int value = byte
    if size == 0:
        resolve_stream(0 if stream is None else stream, None)
        return
    cdef Side side = _side(address, size, "ptr")
    cdef Stream chosen = _stream_for(stream, side)
    if side.kind >= DEVICE:
        fill_bytes(_as_buffer(side, size, chosen), value, chosen, first_contents=False)
        return
    _take_turn(chosen, Range(side.address, side.address + size, WRITE))
    with nogil:
        set_bytes(<void*>side.address, value, size)
