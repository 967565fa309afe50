"""What the Python modules of `io` and `data` need from the buffers' insides."""

from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from cudamem.buffers.base cimport Buffer, close_buffer, view_on
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.host cimport HostSide, host_array, host_side, is_gpu_array
from cudamem.buffers.interop.array_interface cimport import_gpu_array
from cudamem.buffers.interop.foreign cimport ForeignArray
from cudamem.buffers.items cimport is_padded, item_type, parse_shape
from cudamem.buffers.operation cimport (
    Operation,
    after_queueing,
    await_libraries,
    before_queueing,
    begin,
    choose_stream,
    end,
    host_access,
    order_stream_after,
    use,
)
from cudamem.driver.copying cimport copy_across
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.driver.guards cimport ScopeGuard, relax_capture_mode
from cudamem.driver.loader cimport check, loaded
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.device cimport resolve_device
from cudamem.runtime.stream cimport Stream, resolve_stream
from cudamem.runtime.sync.hazards cimport READ, WRITE

from cudamem.buffers.interop.tensors import untracked


def native_dtype(spec):
    """Return the dtype that a buffer of `spec` has, or raise TypeError if there can be none."""
    cdef RuntimeLock _runtime = lock_runtime()
    return item_type(spec).dtype


def checked_shape(shape, dtype):
    """Return `shape` as a tuple, or raise if no buffer of `dtype` can have it."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef uint64_t nbytes, itemsize = item_type(dtype).size
    dims = parse_shape(shape, itemsize, &nbytes)
    return (nbytes // itemsize,) if dims is None else dims


def on_gpu(source):
    """Return whether `source` is a GPU array, of any library."""
    cdef RuntimeLock _runtime = lock_runtime()
    return is_gpu_array(source)


def import_strided(source, stream):
    """Like `asbuffer`, for a GPU array that is not C-contiguous, once the work on it is over.

    Returns a buffer of the bytes from its lowest item to its highest, its dtype, shape and strides.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    cdef ForeignArray array = ForeignArray.__new__(ForeignArray)
    if not (import_gpu_array(array, source, stream, strict=True) and array.is_strided()):
        raise TypeError(f"this {type(source).__name__} is not a strided GPU array")
    await_libraries(array)
    memory = DeviceBuffer.from_ptr(array._ptr, array._nbytes, owner=array, stream=array._stream)
    return (memory.as_readonly() if array._readonly else memory, array.item.dtype,
            array.item_shape or (array.layout.nbytes // array.item.size,), array.item_strides)


def borrow_bytes(address, nbytes, owner, device):
    """Return a buffer of another library's memory, which that may be using on any stream."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef DeviceBuffer buf = DeviceBuffer.from_ptr(address, nbytes, owner=owner, device=device)
    buf._imported = True
    return buf


def host_view(source):
    """Return a NumPy view of `source`, or None if it is not host memory."""
    cdef RuntimeLock _runtime = lock_runtime()
    return host_array(untracked(source))


def byte_bounds(array):
    """Return the address of a NumPy array's lowest byte, and the one after its highest."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef HostSide host = host_side(array)
    return host.layout.low, host.layout.high


def await_downloads(array):
    """Wait for the queued copies into a NumPy array, before the host reads it."""
    cdef RuntimeLock _runtime = lock_runtime()
    if loaded and array.size:
        host_access(host_side(array).range(READ))


def await_users(array):
    """Wait for the queued copies to or from a NumPy array, before the host writes it."""
    cdef RuntimeLock _runtime = lock_runtime()
    if loaded and array.size:
        host_access(host_side(array).range(WRITE))


def as_stream(stream, device):
    """Return the Stream for a `stream=` argument. `device` places the default streams."""
    cdef RuntimeLock _runtime = lock_runtime()
    return resolve_stream(stream, None if device is None else resolve_device(device))


def ready_on(upload, Stream stream not None):
    """Give `upload.buf` this stream as its own, which is made to wait for the work queued on it.

    Only the new `upload.buf` stays open, so that closing it frees the memory. Ctrl-C cannot come
    between the two steps here.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    cdef Buffer buf = <DeviceBuffer?>upload.buf
    cdef Stream chosen = choose_stream(buf, stream)
    if chosen is not buf._stream:
        upload.buf = view_on(buf, chosen)
        close_buffer(buf)
    order_stream_after(upload.buf, chosen, WRITE)
    return upload.buf


cdef struct Part:
    uint64_t offset
    uint64_t nbytes
    uint64_t address


def copy_out(DeviceBuffer buf not None, parts, Stream stream not None):
    """Queue copies from `buf` to memory that a library has just allocated for use on `stream`.

    Each part is an offset in `buf`, a number of bytes, and the address that they go to.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    cdef Operation op
    cdef CUresult status = CUDA_SUCCESS
    cdef vector[Part] copies
    cdef Part part
    for part.offset, part.nbytes, part.address in parts:
        if not part.offset <= part.offset + part.nbytes <= buf._nbytes:
            raise ValueError("the part is outside the buffer")
        if part.nbytes:
            copies.push_back(part)
    begin(&op, choose_stream(buf, stream), buf._nbytes)
    try:
        use(&op, buf, READ, first_contents=False)
        if not copies.empty():
            with nogil:
                status = before_queueing(&op)
                for part in copies:
                    status = status or copy_across(part.address, buf._ptr + part.offset,
                                                   part.nbytes, op.handle)
                after_queueing(&op)
    finally:
        end(&op)
    check(status, "copying a batch into the library's array")


def call_relaxed(function, *args):
    """Return `function(*args)`, whose cudaMalloc must not ruin another thread's capture."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef ScopeGuard _relaxed = relax_capture_mode()
    return function(*args)


def has_dlpack_type(dtype):
    """Return whether DLPack can describe `dtype` to any consumer."""
    cdef RuntimeLock _runtime = lock_runtime()
    item = item_type(dtype)
    return item.dlpack_code >= 0 and not is_padded(item)
