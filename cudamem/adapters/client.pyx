"""A library's use of the pools, as Python and as the table behind cudamem.h."""

cimport cython
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uintptr_t

from cudamem.adapters.native_client cimport (
    ClientRequest,
    client_allocate_cached,
    client_attempt,
    client_bind,
    client_device,
    client_free,
    client_limit,
    client_record,
    client_stats,
    client_trim,
)
from cudamem.adapters.native_pinned cimport bind_pinned
from cudamem.adapters.routing cimport api_download, api_upload
from cudamem.capi cimport (
    CUDAMEM_API_VERSION,
    CUDAMEM_LASTING_STREAMS,
    CUDAMEM_SLABS,
    CUDAMEM_UNKNOWN_STREAMS,
    cudamem_api,
    cudamem_client,
    cudamem_stats,
)
from cudamem.driver.cuda cimport (
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUresult,
)
from cudamem.driver.loader cimport check, require_driver, warn
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport PAGES, SLABS as SLAB_BACKING, Backing
from cudamem.memory.allocator.observers cimport owner_number
from cudamem.memory.default_pool cimport pool_for_clients
from cudamem.memory.peers cimport open_to_peers
from cudamem.memory.pool cimport MemPool
from cudamem.memory.pool_scope cimport scoped_pool
from cudamem.memory.reclaim cimport allocate_or_reclaim, allocate_or_reclaim_natively
from cudamem.memory.shared_pools cimport share_pool
from cudamem.runtime.device cimport find_device, notice_resets
from cudamem.runtime.handles cimport parse_handle
from cudamem.runtime.sync.registry cimport check_for_reset
from cudamem.runtime.upcalls cimport notice_libraries, upcalls

from cudamem.driver.loader import device_count
from cudamem.memory.access import Access
from cudamem.runtime.options import parse_size

LASTING_STREAMS = CUDAMEM_LASTING_STREAMS
UNKNOWN_STREAMS = CUDAMEM_UNKNOWN_STREAMS
SLABS = CUDAMEM_SLABS

cdef dict _clients = {}


cdef CUstream _stream(object handle) except? NULL:
    cdef uintptr_t address = parse_handle(handle, "stream", "CUstream")
    if 2 < address < 4096:
        raise ValueError(f"{address} is not a stream handle")
    return <CUstream>address


@cython.freelist(16)
cdef class ClientMemory:
    """Pool memory at `ptr`, freed when this object dies. `ptr` is 0 if it is empty or freed."""

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        warn(client_free(self.native, self.ptr), "freeing memory")

    def record_stream(self, stream):
        """Say that the memory is used on the stream with this handle too."""
        cdef RuntimeLock _runtime = lock_runtime()
        check(client_record(self.native, self.ptr, _stream(stream)), "recording a stream")

    def free(self):
        """Free the memory now. It never waits, and may be repeated."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t address = self.ptr
        self.ptr = 0
        check(client_free(self.native, address), "freeing memory")


@cython.final
cdef class Client:
    """One owner of pool memory, from `client`. It loads the driver only when it must."""

    def __init__(self, *args, **kwargs):
        raise TypeError("get a Client from client()")

    @property
    def address(self):
        """The cudamem_client pointer. Call `bind` before native code allocates through it."""
        cdef RuntimeLock _runtime = lock_runtime()
        return <uintptr_t>self.native

    def fence_frees_over_context(self):
        """Let a freed block leave its stream only after all of the context's earlier work."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.native.owns_timelines = True

    def use(self, MemPool pool):
        """Take new memory on the device of `pool` from it; with None, from the default pools."""
        cdef RuntimeLock _runtime = lock_runtime()
        if pool is None:
            self.chosen.clear()
        else:
            self.chosen[pool.device.ordinal] = pool
        self._rebind()

    def bind(self):
        """Load the driver and find each device's pool. It opens no context, except for `peers`."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef MemPool pool
        notice_libraries()
        self.native.names_peers = self.peers is not None
        pools = []
        for ordinal in range(device_count()):
            pool = self.chosen.get(ordinal)
            if pool is None or not pool.in_service():
                self.chosen.pop(ordinal, None)
                pool = pool_for_clients(find_device(ordinal))
            share_pool(pool)
            pools.append(pool)
        for ordinal, pool in reversed(list(enumerate(pools))):
            client_bind(self.native, ordinal, pool._arena, _backing_for(self, pool))
        bind_pinned()
        self.pools = pools
        for ordinal, peer in list(self.peers or ()):
            if pools[ordinal].access(peer) != Access.READ_WRITE:
                pools[ordinal].set_access(peer, Access.READ_WRITE)

    def _rebind(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self.pools is not None:
            self.bind()

    def bound_pool(self, int device):
        """Return the pool that this client uses on a device, outside any `use_pool` block."""
        cdef RuntimeLock _runtime = lock_runtime()
        if self.pools is None:
            self.bind()
        return self.pools[find_device(device).context.ordinal]

    def pool(self, int device):
        """Return the pool that this client uses on a device, in the calling thread."""
        cdef RuntimeLock _runtime = lock_runtime()
        bound = self.bound_pool(device)
        chosen = scoped_pool(find_device(device).context.ordinal)
        return bound if chosen is None else chosen

    cdef int allocate_into(
        self, ClientMemory into, uint64_t nbytes, int device, CUstream stream
    ) except -1:
        require_driver()
        if check_for_reset:
            notice_resets()
        if self.pools is None:
            self.bind()
        check(client_device(self.native, &device), "choosing a device")
        into.native, into.size, into.device = self.native, nbytes, device
        cdef ClientRequest wanted = ClientRequest(
            self.native, nbytes, device, stream, &into.ptr, NULL)
        cdef CUresult status = client_allocate_cached(&wanted)
        if status == CUDA_ERROR_NOT_READY or status == CUDA_ERROR_OUT_OF_MEMORY:
            status = <CUresult>allocate_or_reclaim(client_attempt, &wanted)
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            raise (<MemPool>self.pool(device)).shortage(nbytes)
        return 0 if status == CUDA_SUCCESS else (<MemPool>self.pool(device)).fail(status)

    def allocate(self, nbytes, stream=0, int device=-1):
        """Return a ClientMemory, usable in the order of the stream with this handle."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef ClientMemory allocation = ClientMemory.__new__(ClientMemory)
        if type(nbytes) is not int or not 0 <= nbytes < 1 << 40:
            nbytes = parse_size(nbytes, "nbytes")
        self.allocate_into(allocation, nbytes, device, _stream(stream))
        return allocation


cdef Backing _backing_for(Client client, MemPool pool) except *:
    """A device that has no grant cannot even copy from pages with cudaMemcpy, as CuPy does."""
    if client.peers is not None or client.native.flags & CUDAMEM_SLABS or pool._backing != PAGES:
        return pool._backing
    return PAGES if open_to_peers(pool) else SLAB_BACKING


def client(owner, unsigned flags=0):
    """Return the one Client for an owner's name. `flags` are those of cudamem.h."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef int number = owner_number(owner)
    cdef Client found = _clients.get(owner)
    if flags & ~(CUDAMEM_LASTING_STREAMS | CUDAMEM_UNKNOWN_STREAMS | CUDAMEM_SLABS):
        raise ValueError(f"unknown flags {flags:#x}")
    if found is None:
        found = Client.__new__(Client)
        found.native = new NativeClient()
        found.native.owner_id = number
        found.native.flags = flags
        found.chosen = {}
        _clients[owner] = found
    elif found.native.flags != flags:
        raise ValueError(f"the client {owner!r} exists already, with other flags")
    return found


cdef int _rebind_all() except -1:
    for each in list(_clients.values()):
        each._rebind()
    return 0


cdef cudamem_client* _open_client(const char* owner, unsigned flags) except NULL:
    if owner == NULL:
        raise ValueError("a client needs a name")
    cdef Client opened = client(owner.decode(), flags)
    opened.bind()
    return <cudamem_client*>opened.native


cdef int _allocate(
    cudamem_client* native, void** ptr, size_t nbytes, int device, void* stream
) noexcept nogil:
    cdef ClientRequest wanted = ClientRequest(
        <NativeClient*>native, nbytes, device, <CUstream>stream, <uint64_t*>ptr, NULL)
    if native == NULL or ptr == NULL:
        return CUDA_ERROR_INVALID_VALUE
    return allocate_or_reclaim_natively(client_attempt, &wanted)


cdef int _free(cudamem_client* native, void* ptr) noexcept nogil:
    if native == NULL:
        return CUDA_ERROR_INVALID_VALUE
    return client_free(<NativeClient*>native, <uint64_t>ptr)


cdef int _record_stream(cudamem_client* native, void* ptr, void* stream) noexcept nogil:
    if native == NULL:
        return CUDA_ERROR_INVALID_VALUE
    return client_record(<NativeClient*>native, <uint64_t>ptr, <CUstream>stream)


cdef int _stats(cudamem_client* native, int device, cudamem_stats* stats) noexcept nogil:
    if native == NULL or stats == NULL:
        return CUDA_ERROR_INVALID_VALUE
    return client_stats(<NativeClient*>native, device, stats, reset=False)


cdef int _reset_peaks(cudamem_client* native, int device) noexcept nogil:
    cdef cudamem_stats unused
    if native == NULL:
        return CUDA_ERROR_INVALID_VALUE
    return client_stats(<NativeClient*>native, device, &unused, reset=True)


cdef int _set_limit(cudamem_client* native, int device, uint64_t nbytes) noexcept nogil:
    if native == NULL:
        return CUDA_ERROR_INVALID_VALUE
    return client_limit(<NativeClient*>native, device, nbytes)


cdef int _trim(cudamem_client* native, int device) noexcept nogil:
    if native == NULL:
        return CUDA_ERROR_INVALID_VALUE
    return client_trim(<NativeClient*>native, device)


cdef cudamem_api _api = cudamem_api(CUDAMEM_API_VERSION, _open_client, _allocate, _free,
                                    _record_stream, _stats, _reset_peaks, _set_limit, _trim,
                                    api_upload, api_download)

API_ADDRESS = <uintptr_t>&_api
_C_API = PyCapsule_New(&_api, "cudamem_api", NULL)
upcalls.rebind_clients = _rebind_all
