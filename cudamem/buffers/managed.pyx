"""ManagedBuffer."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libcpp.vector cimport vector

from cudamem.buffers.base cimport (
    Buffer,
    allocate_from,
    blank,
    find_library_work,
    find_stream_work,
    new_view,
    open_on_stream,
    range_of,
    record_stream,
    require_open,
    root_of,
    set_layout,
    shape_of,
)
from cudamem.buffers.copies cimport copy_any
from cudamem.buffers.device cimport DeviceBuffer, place_buffer
from cudamem.buffers.fills cimport fill_bytes, fill_items
from cudamem.buffers.host cimport require_host_array
from cudamem.buffers.items cimport BYTE, ItemType, item_bytes, item_type
from cudamem.buffers.operation cimport (
    Operation,
    after_queueing,
    before_queueing,
    begin,
    choose_stream,
    end,
    use,
    use_range,
)
from cudamem.buffers.pinned cimport as_requested
from cudamem.driver.cuda cimport (
    CU_MEM_LOCATION_TYPE_DEVICE,
    CU_STREAM_LEGACY,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUmem_advise,
    CUmem_range_attribute,
    CUmemLocation,
    CUmemLocationType,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard, relax_capture_mode
from cudamem.driver.loader cimport check, cu, require_driver, version
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.unpooled cimport managed_memory
from cudamem.runtime.device cimport device_by_ordinal
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.hazards cimport READ, WRITE, find_conflicts
from cudamem.runtime.sync.registry cimport SyncSet, enter_relaxed
from cudamem.runtime.sync.release_queue cimport IF_IDLE, release_due
from cudamem.runtime.sync.timeline cimport is_captured, wait_all

import numpy as np

from cudamem.buffers.pickling import reduce_managed
from cudamem.driver.errors import CudaError, NotSupportedError
from cudamem.driver.loader import device_count
from cudamem.memory.access import Location, location_type, parse_location
from cudamem.memory.enums import Advice, Attach
from cudamem.runtime.options import parse_enum


cdef extern from "cuda.h":
    const int CU_DEVICE_CPU
    const int CU_DEVICE_INVALID
    const int CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
    const int CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY
    const int CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY
    const int CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION
    const int CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE
    const int CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID
    const int CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION
    const int CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE
    const int CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID

cdef enum:
    NUMA_SINCE = 12020  # older drivers name a location by its ordinal


cdef int _allocate(Buffer buf, shape, ItemType item, attach, stream, device) except -1:
    cdef unsigned flag = parse_enum(Attach, attach)
    if flag == Attach.SINGLE:
        raise ValueError("a new buffer's attach is 'global' or 'host'; "
                         "for 'single', call attach(stream) on it")
    set_layout(buf, shape, item)
    open_on_stream(buf, place_buffer(stream, None, device))
    buf._allocation.flags = flag
    buf._tracked = True  # host arrays over it come into the hazard tracker unannounced
    return allocate_from(buf, managed_memory)


cdef Buffer _upload(cls, source, attach, stream, device, bint blocking):
    cdef Buffer buf = blank(cls)
    if not (isinstance(source, Buffer) and (<Buffer>source)._on_host):
        source = require_host_array(source)
    _allocate(buf, source.shape, item_type(source.dtype), attach, stream, device)
    copy_any(buf, source, into_buf=True, stream=None, blocking=blocking)
    return buf


cdef Buffer _held(Buffer buf):
    """A view that nobody else can close, to keep the memory through a call."""
    require_driver()
    require_open(buf)
    if buf._nbytes and root_of(buf)._resource is not managed_memory:
        raise TypeError("this buffer was not made by ManagedBuffer, and its memory is not managed")
    return new_view(buf, 0, None, buf._nbytes, BYTE)


cdef CUmemLocation _driver_location(location) except *:
    cdef CUmemLocation found
    if location.kind == "device":
        device_by_ordinal(location.id)  # the driver needs a context there
    elif location.kind != "host" and version < NUMA_SINCE:
        raise NotSupportedError("NUMA locations need a driver for CUDA 12.2 or later")
    found.type = <CUmemLocationType><int>location_type(location.kind)
    found.id = location.id
    return found


cdef inline int _ordinal(CUmemLocation location) noexcept nogil:
    return location.id if location.type == CU_MEM_LOCATION_TYPE_DEVICE else CU_DEVICE_CPU


cdef object _by_ordinal(int ordinal):
    if ordinal == CU_DEVICE_CPU:
        return Location.host()
    return None if ordinal == CU_DEVICE_INVALID else Location.device(ordinal)


cdef int _queue(Buffer buf, Stream stream, CUmemLocation* target, unsigned attach) except -1:
    """Queue a prefetch to `target`, or if that is NULL, a change of attachment."""
    cdef Operation op
    cdef CUresult status = CUDA_SUCCESS
    begin(&op, stream, buf._nbytes)
    try:
        use(&op, buf, READ, first_contents=False)
        if is_captured(op.timeline):
            raise CudaError("prefetch and attach cannot be captured in a graph; queue them before "
                            "its launch", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                            "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        if buf._nbytes == 0:
            return 0
        if target == NULL:  # readers on other streams lose their right to it
            use_range(&op, range_of(buf, WRITE))
        with nogil:
            status = before_queueing(&op)
            op.entered.capture_mode = relax_capture_mode()
            if status != CUDA_SUCCESS:
                pass
            elif target == NULL:
                status = cu.cuStreamAttachMemAsync(op.handle, buf._ptr, 0, attach)
            elif version < NUMA_SINCE:
                status = cu.prefetch_by_ordinal(
                    buf._ptr, buf._nbytes, _ordinal(target[0]), op.handle)
            else:
                status = cu.cuMemPrefetchAsync(buf._ptr, buf._nbytes, target[0], 0, op.handle)
            after_queueing(&op)
    finally:
        end(&op)
    return check(status, "attaching managed memory" if target == NULL else "prefetching")


cdef list _ask(Buffer buf, int attribute, size_t count, int default):
    """The `count` integers that the driver gives for an attribute of the buffer's pages."""
    cdef Buffer held = _held(buf)
    cdef vector[int] answers = vector[int](count, default)
    cdef ContextGuard entered
    cdef CUresult status
    if held._nbytes:
        with nogil:
            entered = enter_relaxed(held._stream._device.context)
            status = (entered.status
                      or cu.cuMemRangeGetAttribute(answers.data(), count * sizeof(int),
                                                   <CUmem_range_attribute>attribute, held._ptr,
                                                   held._nbytes))
        check(status, "asking about managed memory")
    return answers


cdef object _ask_location(Buffer buf, int by_ordinal, int by_type, int by_id):
    if version >= NUMA_SINCE and _ask(buf, by_type, 1, 0) == [location_type("numa")]:
        return Location.numa(_ask(buf, by_id, 1, 0)[0])
    return _by_ordinal(_ask(buf, by_ordinal, 1, CU_DEVICE_INVALID)[0])


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class HostView:
    """What an array over managed memory keeps alive."""

    cdef Buffer held

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef RuntimeLock _runtime = lock_runtime()
        if self.held is None:
            raise BufferError("this view has no memory")
        PyBuffer_FillInfo(view, self, <void*>self.held._ptr, self.held._nbytes,
                          self.held._readonly, flags)
        self.held._stream._device.context.host_views += 1

    def __releasebuffer__(self, Py_buffer* view):
        cdef RuntimeLock _runtime = lock_runtime()
        self.held._stream._device.context.host_views -= 1


@cython.no_gc_clear
cdef class ManagedBuffer(DeviceBuffer):
    """An uninitialised DeviceBuffer that the host can use too. Its pages move on demand.

    `attach` is "global", or "host" for memory that no stream uses until `attach` is called.
    """

    def __init__(self, shape, dtype="uint8", *, attach="global", stream=None, device=None):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._item is not None:
            raise TypeError("this ManagedBuffer is already initialised")
        _allocate(self, shape, item_type(dtype), attach, stream, device)

    @classmethod
    def zeros(cls, shape, dtype="uint8", *, attach="global", stream=None, device=None):
        """Return a new buffer of zero bytes."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer buf = blank(cls)
        _allocate(buf, shape, item_type(dtype), attach, stream, device)
        fill_bytes(buf, 0, None, first_contents=False)
        return buf

    @classmethod
    def full(cls, shape, value, dtype=None, *, attach="global", stream=None, device=None):
        """Return a new buffer filled with `value`. Without `dtype`, it has the value's."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer buf = blank(cls)
        cdef ItemType item = item_type(np.asarray(value).dtype if dtype is None else dtype)
        cdef bytes pattern = item_bytes(item, value)
        _allocate(buf, shape, item, attach, stream, device)
        fill_items(buf, pattern, None, first_contents=False)
        return buf

    @classmethod
    def from_host(cls, array, *, attach="global", stream=None, device=None):
        """Return a new buffer with a copy of a host array, which is free to change on return."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _upload(cls, array, attach, stream, device, blocking=True)

    @classmethod
    def from_host_async(cls, array, *, attach="global", stream=None, device=None):
        """Like `from_host`, but queued: leave the array unchanged until the stream has run."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _upload(cls, array, attach, stream, device, blocking=False)

    @classmethod
    def unpooled(cls, *args, **kwargs):
        """Raise TypeError: managed memory comes from no pool anyway."""
        raise TypeError("a ManagedBuffer is never pooled; call ManagedBuffer(shape, dtype)")

    @classmethod
    def from_ptr(cls, *args, **kwargs):
        """Raise TypeError: `DeviceBuffer.from_ptr` borrows memory of any kind."""
        raise TypeError("a ManagedBuffer owns its memory; to borrow, use DeviceBuffer.from_ptr")

    @classmethod
    def adopt(cls, *args, **kwargs):
        """Raise TypeError: `DeviceBuffer.adopt` is for pointers from cuMemAlloc."""
        raise TypeError("a ManagedBuffer allocates its own memory, and cannot adopt a pointer")

    def detach(self):
        """Raise ValueError: only unpooled device memory can change hands."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        raise ValueError("only a buffer from unpooled or adopt can be detached, not managed memory")

    def copy(self, stream=None):
        """Queue a copy into a new, writable ManagedBuffer, and return that."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Stream chosen = choose_stream(self, stream)
        cdef Buffer twin = blank(type(self))
        _allocate(twin, self.shape, self._item, root_of(_held(self))._allocation.flags,
                  self.stream if stream is None else chosen, None)
        copy_any(twin, self, into_buf=True, stream=None, blocking=False)
        return twin

    def wait(self):
        """Wait for the queued work on this buffer, and for all on the streams that may use it.

        Those are its own, any that it was attached to or recorded on, and after an export, all.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer held = _held(self)
        cdef SyncSet points
        cdef CUresult status
        if held._nbytes == 0:
            return
        device = held._stream._device.wrap()
        if not device.attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS):
            device.synchronize()  # there the host faults while any kernel runs
        find_stream_work(root_of(held), &points)
        find_library_work(root_of(held), &points)
        find_conflicts(range_of(held, not held._readonly), NULL, &points)
        with nogil:
            status = wait_all(&points)
        check(status, "waiting for a buffer's queued work")

    def numpy(self):
        """Call `wait`, then return an array that shares this memory and keeps it alive."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef HostView view = HostView.__new__(HostView)
        view.held = _held(self)
        ManagedBuffer.wait(view.held)
        return np.frombuffer(view if self._nbytes else b"" if self._readonly else bytearray(),
                             self._item.dtype).reshape(shape_of(self))

    def prefetch(self, location, stream=None):
        """Queue moving the pages to a device, "host", or another Location."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUmemLocation target = _driver_location(parse_location(location))
        _queue(_held(self), choose_stream(self, stream), &target, 0)

    def advise(self, advice, location=None):
        """Give the driver an Advice on the pages. `location` defaults to the buffer's device."""
        cdef RuntimeLock _runtime = lock_runtime()
        advice = parse_enum(Advice, advice)
        location = parse_location(self.device if location is None else location)
        if advice >= Advice.SET_ACCESSED_BY and location.kind not in ("device", "host"):
            raise ValueError(f"{advice.name.lower()} takes a device or the host, not {location}")
        cdef CUmem_advise code = <CUmem_advise><int>advice
        cdef CUmemLocation target = _driver_location(location)
        cdef Buffer held = _held(self)
        cdef ContextGuard entered
        cdef CUresult status
        if held._nbytes == 0:
            return
        with nogil:
            entered = enter_relaxed(held._stream._device.context)
            status = entered.status
            if status == CUDA_SUCCESS and version < NUMA_SINCE:
                status = cu.advise_by_ordinal(held._ptr, held._nbytes, code, _ordinal(target))
            elif status == CUDA_SUCCESS:
                status = cu.cuMemAdvise(held._ptr, held._nbytes, code, target)
        check(status, "giving advice on managed memory")

    def attach(self, stream, mode="single"):
        """Queue on `stream` a change of who may use the whole buffer: it alone, all, or none."""
        cdef RuntimeLock _runtime = lock_runtime()
        mode = parse_enum(Attach, mode)
        cdef Stream chosen = choose_stream(self, stream)
        cdef Buffer held = _held(self)
        if held._nbytes != root_of(held)._nbytes:
            raise ValueError("the driver attaches whole buffers only, not slices")
        if mode == Attach.SINGLE and chosen._handle == CU_STREAM_LEGACY:
            raise ValueError("memory cannot be attached to the default stream alone")
        _queue(held, chosen, NULL, mode)
        if mode == Attach.SINGLE:
            record_stream(root_of(held), chosen)

    @property
    def read_mostly(self):
        """Whether every page has been advised as read mostly."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _ask(self, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, 1, 0) != [0]

    @property
    def preferred_location(self):
        """The Location that every page has been advised to prefer, or None."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _ask_location(self, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION,
                             CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE,
                             CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID)

    @property
    def accessed_by(self):
        """The set of Locations that every page has been advised as accessed by."""
        cdef RuntimeLock _runtime = lock_runtime()
        found = _ask(self, CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, device_count() + 1,
                     CU_DEVICE_INVALID)
        return frozenset([_by_ordinal(ordinal) for ordinal in found]) - {None}

    @property
    def last_prefetch_location(self):
        """The Location that every page was last sent to, or None. It may not be there yet."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _ask_location(self, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION,
                             CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE,
                             CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID)

    def close(self, stream=None):
        """Let go of the memory, after `record_stream(stream)` if one is given. It never waits."""
        cdef RuntimeLock _runtime = lock_runtime()
        DeviceBuffer.close(self, stream)
        release_due(IF_IDLE)

    def __array__(self, dtype=None, copy=None):
        cdef RuntimeLock _runtime = lock_runtime()
        return as_requested(self.numpy(), dtype, copy)

    def __reduce__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return reduce_managed(self.numpy().copy(), self._readonly, self.device.ordinal,
                              root_of(self)._allocation.flags)
