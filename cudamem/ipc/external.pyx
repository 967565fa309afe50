"""Memory that another API, such as Vulkan, has exported as an opaque file descriptor."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset

from cudamem.buffers.base cimport Buffer
from cudamem.buffers.items cimport ItemType, item_type, parse_shape
from cudamem.driver.cuda cimport (
    CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD,
    CUDA_EXTERNAL_MEMORY_BUFFER_DESC,
    CUDA_EXTERNAL_MEMORY_HANDLE_DESC,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUexternalMemory,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu, require_driver, warn
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.device cimport DeviceState, resolve_device
from cudamem.runtime.stream cimport default_stream
from cudamem.runtime.sync.registry cimport enter_relaxed

import os
from functools import partial

from cudamem.buffers.device import asbuffer
from cudamem.ipc.mappings import KeepAlive, borrow, release_finished
from cudamem.runtime.options import format_size, parse_integer, parse_size


cdef extern from "cuda.h":
    enum:
        CUDA_EXTERNAL_MEMORY_DEDICATED


cdef int _duplicate(object fd) except -1:
    number = parse_integer(fd.fileno() if hasattr(fd, "fileno") else fd, "fd")
    if isinstance(fd, bool) or not 0 <= number < 2 ** 31:
        raise ValueError(f"{fd} is not a file descriptor")
    return os.dup(number)


cdef int _close_if_open(int descriptor, identity) except -1:
    """A failed import closes its descriptor or not, by how far it got."""
    try:
        if os.path.samestat(os.fstat(descriptor), identity):
            os.close(descriptor)
    except OSError:
        pass
    return 0


def _destroy(DeviceState device not None, uintptr_t handle, CUdeviceptr address):
    cdef RuntimeLock _runtime = lock_runtime()
    cdef ContextGuard entered
    cdef CUresult status, freed = CUDA_SUCCESS
    with nogil:
        entered = enter_relaxed(device.context)
        status = entered.status
        if status == CUDA_SUCCESS:
            if address:
                freed = cu.cuMemFree(address)
            status = cu.cuDestroyExternalMemory(<CUexternalMemory>handle)
    warn(freed or status, "releasing external memory")


@cython.final
cdef class ExternalMemory:
    """GPU memory that another API allocated, from `from_fd`. Buffers from `map` keep it alive.

    cudamem orders its own operations on the memory, but knows nothing of the other API's.
    """

    # It is mapped once, as CUDA advises: separate mappings of the same bytes are not coherent.
    cdef object _whole
    cdef CUexternalMemory _handle

    def __init__(self, *args, **kwargs):
        raise TypeError("get an ExternalMemory from ExternalMemory.from_fd")

    @staticmethod
    def from_fd(fd, size, *, dedicated=False, device=None):
        """Import an opaque file descriptor, which stays open and the caller's to close.

        `size` is that of the whole allocation, `dedicated` says that it was made for one resource
        alone, and `device` is the GPU that it is on.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUDA_EXTERNAL_MEMORY_HANDLE_DESC source
        cdef CUDA_EXTERNAL_MEMORY_BUFFER_DESC extent
        cdef CUdeviceptr address = 0
        cdef ContextGuard entered
        cdef bint imported = False
        cdef CUresult status
        cdef ExternalMemory memory = ExternalMemory.__new__(ExternalMemory)
        memset(&source, 0, sizeof(source))
        memset(&extent, 0, sizeof(extent))
        source.type = CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD
        source.flags = CUDA_EXTERNAL_MEMORY_DEDICATED if dedicated else 0
        source.size = parse_size(size, "size")
        extent.size = source.size
        if source.size == 0:
            raise ValueError("size must be at least 1 byte")
        cdef DeviceState state = resolve_device(device)
        release_finished()
        source.fd = _duplicate(fd)  # the driver takes over the one that it is given
        identity = os.fstat(source.fd)
        with nogil:
            entered = enter_relaxed(state.context)
            status = entered.status
            if status == CUDA_SUCCESS:
                status = cu.cuImportExternalMemory(&memory._handle, &source)
                imported = status == CUDA_SUCCESS
            if imported:
                status = cu.cuExternalMemoryGetMappedBuffer(&address, memory._handle, &extent)
        if not imported:
            _close_if_open(source.fd, identity)
            check(status, "importing external memory (are the descriptor, size and device right?)")
        if status != CUDA_SUCCESS:
            _destroy(state, <uintptr_t>memory._handle, 0)
            check(status, "mapping external memory")
        keep_alive = KeepAlive(None, partial(_destroy, state, <uintptr_t>memory._handle, address),
                               waits_for_device=True)
        memory._whole = borrow(keep_alive, address, extent.size, "uint8", default_stream(state))
        return memory

    cdef object whole(self):
        if self._whole is None:
            raise ValueError("this ExternalMemory is closed")
        return self._whole

    def map(self, offset, shape, dtype="uint8", *, stream=None):
        """Return a DeviceBuffer that starts `offset` bytes in, with `stream` as its own."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t start = parse_size(offset, "offset"), nbytes = 0
        cdef ItemType item = item_type(dtype)
        cdef tuple dims = parse_shape(shape, item.size, &nbytes)
        require_driver()
        whole = self.whole()
        if start + nbytes > whole.nbytes:
            raise ValueError(f"{nbytes} bytes at offset {start} do not fit in external memory of "
                             f"{whole.nbytes} bytes")
        view = whole[start:start + nbytes].view(dtype)
        return asbuffer(view if dims is None else view.reshape(dims), stream=stream)

    @property
    def size(self):
        """The length in bytes."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.whole().nbytes

    @property
    def device(self):
        """The Device that the memory is on."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.whole().device

    @property
    def handle(self):
        """The CUexternalMemory, as an integer."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.whole()
        return <uintptr_t>self._handle

    @property
    def closed(self):
        """Whether `close` has been called."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self._whole is None

    def close(self):
        """Let go of the memory. Mapped buffers stay valid, and it follows the last of them."""
        cdef RuntimeLock _runtime = lock_runtime()
        whole, self._whole = self._whole, None
        if whole is not None:
            whole.close()

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.whole()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __reduce__(self):
        raise TypeError("an ExternalMemory cannot be pickled: send its file descriptor instead")

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer whole = self._whole
        if whole is None:
            return "<ExternalMemory closed>"
        return (f"<ExternalMemory of {format_size(whole._nbytes)} "
                f"on device {whole._stream._device.context.ordinal}>")
