"""DeviceBuffer, and wrapping other libraries' arrays as one."""

cimport cython
from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport (
    allocate_beside,
    allocate_from,
    allocate_pooled,
    blank,
    close_buffer,
    drop_hold,
    find_all_work,
    open_on_stream,
    record_stream,
    require_open,
    root_of,
    set_layout,
    shape_of,
    view_on,
)
from cudamem.buffers.copies cimport copy_any, copy_host
from cudamem.buffers.fills cimport fill_bytes, fill_items
from cudamem.buffers.host cimport HostSide, host_side, require_host_array
from cudamem.buffers.interop.array_interface cimport export_interface, import_gpu_array
from cudamem.buffers.interop.dlpack cimport (
    dlpack_device,
    export_dlpack,
    finish_import,
    import_dlpack,
)
from cudamem.buffers.items cimport BYTE, ItemType, item_bytes, item_type
from cudamem.buffers.operation cimport await_libraries, choose_stream
from cudamem.buffers.pinned cimport new_pinned
from cudamem.buffers.vectorcall cimport call_directly, forward_call, single_argument
from cudamem.driver.cuda cimport (
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    CUDA_SUCCESS,
    CUpointer_attribute,
    CUresult,
)
from cudamem.driver.loader cimport check, cu
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport Backing
from cudamem.memory.default_pool cimport current_pool
from cudamem.memory.pool cimport MemPool
from cudamem.memory.pool_scope cimport open_scopes
from cudamem.memory.unpooled cimport unpooled_memory
from cudamem.runtime.device cimport DeviceState, only_device, resolve_device
from cudamem.runtime.handles cimport device_of_pointer, parse_handle
from cudamem.runtime.stream cimport default_stream, reopened, resolve_stream
from cudamem.runtime.sync.registry cimport SyncSet, check_for_reset, context_is_alive
from cudamem.runtime.sync.timeline cimport wait_all
from cudamem.runtime.upcalls cimport export_buffer, upcalls
from cudamem.transfer.route cimport CopyRequest

import numpy as np

from cudamem.buffers.pickling import reduce_buffer
from cudamem.runtime.options import parse_integer

cdef object _empty_array = np.empty


cdef Stream place_buffer(object stream, object pool, object device):
    """The stream for a new buffer, checking that the three arguments agree on a device."""
    cdef DeviceState state = None if device is None else resolve_device(device)
    cdef int ordinal
    if pool is not None:
        if not isinstance(pool, MemPool):
            raise TypeError(f"pool must be a MemPool, not {type(pool).__name__}")
        if not (<MemPool>pool)._open:
            (<MemPool>pool).refuse()
        ordinal = (<MemPool>pool)._device.context.ordinal
        if state is None:
            state = (<MemPool>pool)._device
        elif state.context.ordinal != ordinal:
            raise ValueError(f"the pool is on device {ordinal}, not {state.context.ordinal}")
    if stream is None:
        return default_stream(resolve_device(None) if state is None else state)
    cdef Stream chosen = resolve_stream(stream, state)
    if state is not None and chosen._device.context.ordinal != state.context.ordinal:
        raise ValueError(f"the stream is on device {chosen._device.context.ordinal}, but the "
                         f"buffer is to be on device {state.context.ordinal}")
    return chosen


cdef inline int _allocate(Buffer buf, shape, ItemType item, stream, pool, device) except -1:
    cdef Stream chosen
    cdef MemPool source
    set_layout(buf, shape, item)
    if (stream is None and pool is None and device is None and only_device is not None
            and only_device.default_pool is not None and only_device.default_stream is not None
            and not check_for_reset and open_scopes.load() == 0):
        chosen, source = <Stream>only_device.default_stream, <MemPool>only_device.default_pool
    else:
        chosen = place_buffer(stream, pool, device)
        source = current_pool(chosen._device) if pool is None else <MemPool>pool
    return allocate_pooled(buf, source, chosen, source._backing, 0)


cdef inline void _look_for_reset() noexcept:
    """For a constructor that calls the driver anyway, so that it does not start on a dead pool."""
    if only_device is not None:
        context_is_alive(only_device.context)


cdef object _fast_call(object cls, PyObject* const* args, size_t count, PyObject* names):
    cdef RuntimeLock _runtime = lock_runtime()
    cdef DeviceBuffer buf
    if not single_argument(count, names):
        return forward_call(_general_call, args, count, names)
    buf = DeviceBuffer.__new__(DeviceBuffer)
    _allocate(buf, <object>args[0], BYTE, None, None, None)
    return buf


def _construct(shape, dtype="uint8", *, stream=None, pool=None, device=None):
    cdef RuntimeLock _runtime = lock_runtime()
    cdef DeviceBuffer buf = DeviceBuffer.__new__(DeviceBuffer)
    _allocate(buf, shape, item_type(dtype), stream, pool, device)
    return buf


cdef object _general_call = _construct


cdef object _new_in_pool(object pool, object nbytes, object stream, int backing, int owner_id):
    cdef DeviceBuffer buf = DeviceBuffer.__new__(DeviceBuffer)
    set_layout(buf, nbytes, BYTE)
    cdef Stream chosen = (default_stream((<MemPool>pool)._device) if stream is None
                          else place_buffer(stream, pool, None))
    allocate_pooled(buf, <MemPool>pool, chosen, <Backing>backing, owner_id)
    return buf


cdef Buffer _upload(cls, source, stream, pool, device, bint blocking):
    cdef Buffer buf = blank(cls)
    cdef HostSide host = None
    _look_for_reset()
    if isinstance(source, Buffer) and (<Buffer>source)._on_host:
        _allocate(buf, source.shape, (<Buffer>source)._item, stream, pool, device)
    else:
        host = host_side(require_host_array(source))
        _allocate(buf, host.shape(), host.item, stream, pool, device)
    try:
        if host is None:
            copy_any(buf, source, into_buf=True, stream=None, blocking=blocking)
        else:
            copy_host(buf, host, None,
                      CopyRequest(upload=True, blocking=blocking, first_contents=True))
    except BaseException:
        close_buffer(buf)
        raise
    return buf


cdef Stream _point_at(Buffer buf, ptr, shape, dtype, stream, device):
    cdef int ordinal = -1
    set_layout(buf, shape, item_type(dtype))
    buf._ptr = parse_handle(ptr, "ptr", "CUdeviceptr")
    if buf._nbytes:
        if buf._ptr == 0 or buf._ptr + buf._nbytes < buf._ptr:
            raise ValueError(f"there cannot be {buf._nbytes} bytes at address {buf._ptr:#x}")
        ordinal = device_of_pointer(buf._ptr)
    return place_buffer(stream, None, ordinal if device is None and ordinal >= 0 else device)


cdef int _adopt(Buffer buf, Stream stream) except -1:
    cdef uint64_t address = buf._ptr, start = 0, size = 0
    cdef unsigned plain = 0
    cdef CUpointer_attribute[3] asked = [CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                         CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                         CU_POINTER_ATTRIBUTE_RANGE_SIZE]
    cdef void* answers[3]
    answers[0], answers[1], answers[2] = &plain, &start, &size
    if address == 0:
        return open_on_stream(buf, stream)
    check(cu.cuPointerGetAttributes(3, asked, answers, address), "looking up an address")
    if not plain or start != address:
        raise ValueError(f"{address:#x} is not a pointer that cuMemAlloc returned; "
                         "to borrow other memory, use from_ptr")
    if not 0 < buf._nbytes <= size:
        raise ValueError(f"the shape needs {buf._nbytes} bytes, but the allocation has {size}")
    finish_import(buf, stream, None)
    buf._allocation.address = address
    allocate_from(buf, unpooled_memory)
    buf._tracked = True  # work may have been queued on it by address
    return 0


cdef object _detach(Buffer buf):
    cdef SyncSet points
    cdef CUresult status
    require_open(buf)
    if buf._base is not None or not (
            buf._resource is unpooled_memory or (buf._resource is None and buf._pool is None)):
        raise ValueError("only a buffer from unpooled or adopt can be detached, not a view, "
                         "pool memory or borrowed memory")
    if buf._holds > 1 or buf._interface is not None:
        raise ValueError("this buffer cannot be detached while a view or export may be using it")
    buf._open = False
    buf._holds += 1  # against a close on another thread
    find_all_work(buf, &points, freeing=False)
    with nogil:
        status = wait_all(&points)
    if status == CUDA_SUCCESS:
        buf._resource = None
        close_buffer(buf)
    else:
        buf._open = buf._holding
    drop_hold(buf)
    check(status, "waiting for a buffer's queued work")
    return buf._ptr


@cython.no_gc_clear
cdef class DeviceBuffer(Buffer):
    """Uninitialised, C-ordered GPU memory with a shape and a dtype, from `pool` or the default one.

    Operations on overlapping bytes take effect in the order they are called, on any streams.
    Those that name no stream use the buffer's own: `stream`, else the legacy default stream.
    Dropping a buffer never waits, and its memory is reused only after the work on it.
    """

    def __init__(self, shape, dtype="uint8", *, stream=None, pool=None, device=None):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._item is not None:
            raise TypeError("this DeviceBuffer is already initialised")
        _allocate(self, shape, item_type(dtype), stream, pool, device)

    @classmethod
    def zeros(cls, shape, dtype="uint8", *, stream=None, pool=None, device=None):
        """Return a new buffer of zero bytes."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer buf = blank(cls)
        _look_for_reset()
        _allocate(buf, shape, item_type(dtype), stream, pool, device)
        fill_bytes(buf, 0, None, first_contents=True)
        return buf

    @classmethod
    def full(cls, shape, value, dtype=None, *, stream=None, pool=None, device=None):
        """Return a new buffer filled with `value`. Without `dtype`, it has the value's."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer buf = blank(cls)
        cdef ItemType item = item_type(np.asarray(value).dtype if dtype is None else dtype)
        cdef bytes pattern = item_bytes(item, value)
        _look_for_reset()
        _allocate(buf, shape, item, stream, pool, device)
        fill_items(buf, pattern, None, first_contents=True)
        return buf

    @classmethod
    def from_host(cls, array, *, stream=None, pool=None, device=None):
        """Return a new buffer with a copy of a host array, which is free to change on return."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _upload(cls, array, stream, pool, device, blocking=True)

    @classmethod
    def from_host_async(cls, array, *, stream=None, pool=None, device=None):
        """Like `from_host`, but queued: leave the array unchanged until the stream has run."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _upload(cls, array, stream, pool, device, blocking=False)

    @classmethod
    def unpooled(cls, shape, dtype="uint8", *, stream=None, device=None):
        """Return a new buffer that is one cuMemAlloc of its own."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer buf = blank(cls)
        set_layout(buf, shape, item_type(dtype))
        open_on_stream(buf, place_buffer(stream, None, device))
        allocate_from(buf, unpooled_memory)
        return buf

    @classmethod
    def from_ptr(cls, ptr, shape, dtype="uint8", *, owner=None, stream=None, device=None):
        """Borrow memory at a raw address, ready in the order of `stream`. It is never freed.

        `owner` is kept alive until the buffer is gone and the work queued on it has finished.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer buf = blank(cls)
        finish_import(buf, _point_at(buf, ptr, shape, dtype, stream, device), owner)
        return buf

    @classmethod
    def adopt(cls, ptr, shape, dtype="uint8", *, stream=None, device=None):
        """Take over a pointer from cuMemAlloc, and free it with the buffer."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer buf = blank(cls)
        _adopt(buf, _point_at(buf, ptr, shape, dtype, stream, device))
        return buf

    def detach(self):
        """Wait for queued work, close an unpooled buffer, and return its pointer for cuMemFree."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _detach(self)

    @property
    def device(self):
        """The Device that the memory is on."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return self._stream._device.wrap()

    @property
    def stream(self):
        """The Stream that operations use unless they name another."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return reopened(self._stream)

    @property
    def pool(self):
        """The MemPool that the memory came from, or None."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return root_of(self)._pool

    def copy_from(self, src, stream=None):
        """Copy from a host array, a buffer or a GPU array. A host `src` is free on return."""
        cdef RuntimeLock _runtime = lock_runtime()
        copy_any(self, src, into_buf=True, stream=stream, blocking=True)

    def copy_to(self, dst, stream=None):
        """Copy to a host array, a buffer or a GPU array. A host `dst` is filled on return."""
        cdef RuntimeLock _runtime = lock_runtime()
        copy_any(self, dst, into_buf=False, stream=stream, blocking=True)

    def copy_from_async(self, src, stream=None):
        """Queue a copy from `src`, which is kept alive and must not change until it has run."""
        cdef RuntimeLock _runtime = lock_runtime()
        copy_any(self, src, into_buf=True, stream=stream, blocking=False)

    def copy_to_async(self, dst, stream=None):
        """Queue a copy to `dst`, which is kept alive, and is filled once the stream has run."""
        cdef RuntimeLock _runtime = lock_runtime()
        copy_any(self, dst, into_buf=False, stream=stream, blocking=False)

    def _to_pinned(self, stream):
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        pin = new_pinned(shape_of(self), self._item)
        copy_any(self, pin, into_buf=False, stream=stream, blocking=True)
        return pin

    def to_host(self, pinned=False, stream=None):
        """Return the contents as a new NumPy array, which lies in pinned memory if `pinned`."""
        cdef RuntimeLock _runtime = lock_runtime()
        if pinned:
            return self._to_pinned(stream).numpy()
        require_open(self)
        array = _empty_array(shape_of(self), self._item.dtype)
        copy_host(self, host_side(array), stream,
                  CopyRequest(upload=False, blocking=True, first_contents=False))
        return array

    def copy(self, stream=None):
        """Queue a copy into a new, writable buffer from the same pool, and return that.

        Inside `use_pool`, it is from the pool of that block.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Stream chosen = choose_stream(self, stream)
        cdef Buffer twin = blank(type(self))
        require_open(self)
        set_layout(twin, shape_of(self), self._item)
        allocate_beside(twin, self, chosen)
        copy_any(twin, self, into_buf=True, stream=None, blocking=False)
        return twin

    def fill(self, value, stream=None):
        """Queue setting every item to `value`."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        fill_items(self, item_bytes(self._item, value), stream, first_contents=False)

    def memset(self, byte, stream=None):
        """Queue setting every byte to `byte`, from 0 to 255."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef int overflow = 0
        cdef long value = PyLong_AsLongAndOverflow(
            byte if type(byte) is int else parse_integer(byte, "byte"), &overflow)
        if not 0 <= value <= 255:
            raise ValueError(f"byte must be from 0 to 255, not {byte}")
        fill_bytes(self, value, stream, first_contents=False)

    def zero(self, stream=None):
        """Queue setting every byte to zero."""
        cdef RuntimeLock _runtime = lock_runtime()
        fill_bytes(self, 0, stream, first_contents=False)

    def record_stream(self, stream):
        """Keep the memory, once freed, from reuse until the work then on `stream` has finished.

        It is for work that cudamem did not queue, such as another library's kernels.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        chosen = resolve_stream(stream, self._stream._device)
        require_open(self)
        record_stream(root_of(self), chosen)

    def close(self, stream=None):
        """Let go of the memory, after `record_stream(stream)` if one is given. It never waits."""
        cdef RuntimeLock _runtime = lock_runtime()
        if stream is not None and self._open:
            self.record_stream(stream)
        close_buffer(self)

    def ipc_handle(self):
        """Return an IpcHandle, which another process can unpickle and open to share this memory."""
        cdef RuntimeLock _runtime = lock_runtime()
        return export_buffer(self)

    @property
    def __cuda_array_interface__(self):
        """Version 3 of the CUDA array interface. Its stream covers all queued work."""
        cdef RuntimeLock _runtime = lock_runtime()
        return export_interface(self, choose_stream(self, None), self._ptr)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Export the memory, making the consumer's `stream` wait for queued work."""
        cdef RuntimeLock _runtime = lock_runtime()
        return export_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self):
        """Return DLPack's name for the device."""
        cdef RuntimeLock _runtime = lock_runtime()
        return dlpack_device(self)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a DeviceBuffer is in GPU memory; to copy it to NumPy, call to_host()")

    def __copy__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        await_libraries(self)
        return self.copy()

    def __deepcopy__(self, memo):
        cdef RuntimeLock _runtime = lock_runtime()
        return self.__copy__().as_readonly() if self._readonly else self.__copy__()

    def __reduce__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return reduce_buffer("device", self.to_host(), self._readonly, self.device.ordinal)


cdef DeviceBuffer _alias(DeviceBuffer source, object stream):
    return view_on(source, choose_stream(source, stream))


def asbuffer(obj, *, stream=None):
    """Return a DeviceBuffer that shares a C-contiguous GPU array's memory, and keeps it alive.

    It takes DLPack and the CUDA array interface. Whatever the producer has queued comes first.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    if isinstance(obj, DeviceBuffer):
        return _alias(obj, stream)
    cdef DeviceBuffer buf = DeviceBuffer.__new__(DeviceBuffer)
    if not import_gpu_array(buf, obj, stream, strict=True):
        raise TypeError(f"{type(obj).__name__} is not a GPU array; "
                        "to copy host memory to a GPU, use DeviceBuffer.from_host")
    return buf


def from_dlpack(obj, *, stream=None):
    """Like `asbuffer`, through DLPack alone. `obj` may be a capsule."""
    cdef RuntimeLock _runtime = lock_runtime()
    if isinstance(obj, DeviceBuffer):
        return _alias(obj, stream)
    cdef DeviceBuffer buf = DeviceBuffer.__new__(DeviceBuffer)
    import_dlpack(buf, obj, stream, strict=True)
    return buf


call_directly(DeviceBuffer, _fast_call)
upcalls.new_buffer = _new_in_pool
