"""What runs at each of CuPy's allocations and frees. CuPy itself is imported only by `connect`."""

cimport cython
from cpython.object cimport PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport intptr_t, uint64_t, uintptr_t

from cudamem.adapters.client cimport Client, ClientMemory
from cudamem.adapters.native_client cimport client_device, client_free, client_record
from cudamem.buffers.pinned cimport new_pinned_bytes
from cudamem.driver.cuda cimport CUresult, CUstream
from cudamem.driver.guards cimport ScopeGuard
from cudamem.driver.loader cimport check, forked, warn
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport SHARED_SLABS
from cudamem.memory.allocator.blocks cimport Arena
from cudamem.memory.allocator.trimming cimport lock_arena, wait_for_frees
from cudamem.memory.pool_base cimport Pool
from cudamem.runtime.units cimport ALIGNMENT, round_up

from importlib import import_module

from cudamem.adapters.client import client
from cudamem.driver.errors import OutOfMemoryError

ctypedef intptr_t (*StreamGetter)(int device) except? -1

cdef extern from "Python.h":
    ctypedef struct PyThreadState:
        pass
    bint Py_IsInitialized()
    PyThreadState* PyThreadState_Get()
    uint64_t PyThreadState_GetID(PyThreadState*)
    void Py_SET_TYPE(PyObject*, PyTypeObject*)
    unsigned long Py_TPFLAGS_HEAPTYPE
    bint PyType_HasFeature(type, unsigned long)
    bint PyType_IS_GC(type)

cdef Client _client = client("cupy")
cdef object _cuda = None  # cupy.cuda
cdef object _MemoryPointer = None, _Memory = None, _OwnPool = None
cdef StreamGetter _stream_getter = NULL
cdef list _usages = []  # by ordinal
cdef Usage _pinned_usage = Usage()
cdef dict _hooks = None  # those of one thread, the last to ask
cdef uint64_t _hooks_thread = 0


@cython.final
cdef class Usage:
    """CuPy's part of a pool that others use too, with sizes rounded as CuPy rounds them.

    `held` is the most that it has used since it last emptied the cache. `used` may rise to `room`
    before the limit must be looked at again.
    """

    cdef readonly uint64_t used
    cdef uint64_t held
    cdef public uint64_t room

    def free_bytes(self, Pool pool not None):
        """Return how much of what CuPy freed the pool still has."""
        cdef RuntimeLock _runtime = lock_runtime()
        cached = pool.stats().cached
        return min(self.held - min(self.used, self.held), cached)

    def empty_cache(self, Pool pool not None):
        """Trim the pool. Like CuPy's own, this waits for the work on freed memory."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Arena* arena = pool.arena()
        with nogil:
            status = _wait_for_frees(arena)
        check(status, "waiting for freed memory")
        pool.shrink(0, overshoot=True)
        self.held = self.used


cdef CUresult _wait_for_frees(Arena* arena) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    return wait_for_frees(arena)


cdef inline uint64_t _rounded(uint64_t size) noexcept:
    return max(size, round_up(size, ALIGNMENT))  # which wraps for the very largest


cdef inline int _current_device() except -1:
    cdef int device = -1
    if _client.pools is None:
        _client.bind()
    check(client_device(_client.native, &device), "choosing a device")
    while len(_usages) <= device:
        _usages.append(Usage())
    return device


cdef inline CUstream _current_stream(int device) except? NULL:
    if _stream_getter != NULL:
        return <CUstream>_stream_getter(device)
    return <CUstream><intptr_t>_cuda.get_current_stream(device).ptr


cdef inline dict _current_hooks():
    """CuPy has one dict for the life of each thread, and asking for it is slow."""
    global _hooks, _hooks_thread
    cdef uint64_t thread = PyThreadState_GetID(PyThreadState_Get())
    if thread != _hooks_thread:
        found = _cuda.memory_hook.get_memory_hooks()
        _hooks, found = <dict>found, _hooks  # dropping the old one may run code, so it goes last
        _hooks_thread = thread
    return _hooks


cdef int _tell(list hooks, str event, dict arguments) except -1:
    for hook in hooks:
        getattr(hook, event)(**arguments)
    return 0


@cython.final
@cython.internal
cdef class Block(ClientMemory):
    cdef uintptr_t wrapper_id  # of the CuPy object that owns this, by which hooks know it

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if Py_IsInitialized():
            _free(self)

    def free(self):
        cdef RuntimeLock _runtime = lock_runtime()
        _free(self)


cdef inline int _free(Block block) except -1:
    cdef uint64_t address = block.ptr
    if address == 0 or forked:
        return 0
    # CuPy never says where an array was used, but the stream that it is dropped on is likely.
    client_record(block.native, address, _current_stream(block.device))
    block.ptr = 0
    cdef list hooks = None
    try:
        if _current_hooks():
            hooks = list((<object>_current_hooks()).values())
            about = dict(device_id=block.device, mem_size=_rounded(block.size), mem_ptr=address,
                         pmem_id=block.wrapper_id)
            _tell(hooks, "free_preprocess", about)
    finally:
        (<Usage>_usages[block.device]).used -= _rounded(block.size)
        warn(client_free(block.native, address), "freeing memory")
    return 0 if hooks is None else _tell(hooks, "free_postprocess", about)


cdef inline int _check_limit(object pool, Usage usage, uint64_t size) except -1:
    if size and (size > usage.room or usage.used > usage.room - size):
        pool._make_room(usage, size)
    return 0


cdef inline object _allocate(uint64_t size, int device):
    cdef Block block = Block.__new__(Block)
    cdef Usage usage = <Usage>_usages[device]
    cdef uint64_t rounded = _rounded(size)
    usage.used += rounded  # first, so that threads cannot pass the limit together
    try:
        _client.allocate_into(block, size, device, _current_stream(device))
    except BaseException as error:
        usage.used -= rounded
        if not isinstance(error, OutOfMemoryError):
            raise
        pool = _client.pool(device)
        raise _cuda.memory.OutOfMemoryError(
            rounded, pool.stats().reserved_current, pool.max_size or 0) from error
    usage.held = max(usage.held, usage.used)
    wrapper = _Memory(block.ptr, rounded, block, device)
    block.wrapper_id = <uintptr_t><void*>wrapper
    return _MemoryPointer(wrapper, 0)


cdef object _allocate_with_hooks(object pool, uint64_t size, int device):
    """Hooks hear of an `alloc` when CuPy's part of the pool grows."""
    cdef list hooks = list((<object>_current_hooks()).values())
    cdef Usage usage = <Usage>_usages[device]
    cdef bint grows = False
    cdef dict about = dict(device_id=device, mem_size=_rounded(size))
    pointer = None
    _tell(hooks, "malloc_preprocess", dict(about, size=size))
    try:
        _check_limit(pool, usage, _rounded(size))
        grows = _rounded(size) > usage.free_bytes(_client.pool(device))
        if grows:
            _tell(hooks, "alloc_preprocess", about)
        pointer = _allocate(size, device)
    finally:
        about["mem_ptr"] = 0 if pointer is None else pointer.ptr
        if grows:
            _tell(hooks, "alloc_postprocess", about)
        _tell(hooks, "malloc_postprocess",
              dict(about, size=size, pmem_id=0 if pointer is None else id(pointer.mem)))
    return pointer


@cython.binding(True)
def malloc(pool, uint64_t size):
    """Return a MemoryPointer to `size` bytes, usable on CuPy's current stream."""
    cdef RuntimeLock _runtime = lock_runtime()
    if type(pool) is _OwnPool:  # the program kept this method past `uninstall`
        return pool.malloc(size)
    if _cuda is None:
        raise RuntimeError("call cudamem.install('cupy') first")
    cdef int device = _current_device()
    if _current_hooks():
        return _allocate_with_hooks(pool, size, device)
    _check_limit(pool, <Usage>_usages[device], _rounded(size))
    return _allocate(size, device)


@cython.final
@cython.internal
@cython.no_gc
cdef class PinnedBlock:
    cdef object buffer
    cdef readonly uint64_t ptr
    cdef readonly uint64_t size

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if Py_IsInitialized():
            _pinned_usage.used -= _rounded(self.size)

    def __int__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return self.ptr


def malloc_pinned(uint64_t size):
    """Return a PinnedMemoryPointer to `size` bytes of the pinned pool."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef PinnedBlock block = PinnedBlock.__new__(PinnedBlock)
    if _cuda is None:
        raise RuntimeError("call cudamem.install('cupy') first")
    try:
        block.buffer = new_pinned_bytes(size, SHARED_SLABS)
    except OutOfMemoryError as error:
        # The one error on which CuPy falls back to a pageable copy.
        raise _cuda.runtime.CUDARuntimeError(2) from error
    block.ptr, block.size = block.buffer.ptr, size
    _pinned_usage.used += _rounded(size)
    _pinned_usage.held = max(_pinned_usage.held, _pinned_usage.used)
    return _cuda.PinnedMemoryPointer(block, 0)


def device_usage():
    """Return the current device's Usage, and the pool that CuPy allocates from there."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef int device = _current_device()
    return _usages[device], _client.pool(device)


def pinned_usage():
    """Return the Usage of the pinned pool."""
    cdef RuntimeLock _runtime = lock_runtime()
    return _pinned_usage


def forget_limits():
    """Have the next allocation on each device look up its limit."""
    cdef RuntimeLock _runtime = lock_runtime()
    for usage in _usages:
        usage.room = 0


def connect(type memory_class not None):
    """Find what `malloc` needs of CuPy. It will wrap blocks in this kind of UnownedMemory."""
    global _cuda, _MemoryPointer, _Memory, _OwnPool, _stream_getter
    cdef RuntimeLock _runtime = lock_runtime()
    cuda = import_module("cupy.cuda")
    _MemoryPointer, _Memory, _OwnPool = cuda.MemoryPointer, memory_class, cuda.MemoryPool
    # Private to CuPy, so checked by its signature; the public way costs an object a call.
    exports = getattr(import_module("cupy_backends.cuda.stream"), "__pyx_capi__", {})
    if PyCapsule_IsValid(exports.get("get_stream_ptr"), "intptr_t (int)"):
        _stream_getter = <StreamGetter>PyCapsule_GetPointer(exports["get_stream_ptr"],
                                                            "intptr_t (int)")
    _cuda = cuda


def set_class(instance, type new not None):
    """Assign to `instance.__class__`, which Python refuses if either class is compiled.

    One class must derive from the other and add no fields, and neither may have a `__dict__`.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    cdef type old = type(instance)
    if not (old is new or old.__base__ is new or new.__base__ is old) or (
            _layout(old) != _layout(new) or new.__dictoffset__):
        raise TypeError(f"cannot turn a {old.__name__} into a {new.__name__}")
    # An instance holds a reference to its class, if that is on the heap.
    if PyType_HasFeature(new, Py_TPFLAGS_HEAPTYPE):
        Py_INCREF(new)
    Py_SET_TYPE(<PyObject*>instance, <PyTypeObject*>new)
    if PyType_HasFeature(old, Py_TPFLAGS_HEAPTYPE):
        Py_DECREF(old)


cdef tuple _layout(type kind):
    return kind.__basicsize__, kind.__dictoffset__, kind.__weakrefoffset__, PyType_IS_GC(kind)
