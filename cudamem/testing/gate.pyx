"""Holding a stream at a word of pinned memory, which needs no kernel and no host function."""

from libc.stdint cimport uint32_t, uint64_t

from cudamem.driver.cuda cimport (
    CU_STREAM_WAIT_VALUE_GEQ,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.device cimport any_device
from cudamem.runtime.pinning cimport ABSENT, pin_memory, register_memory
from cudamem.runtime.stream cimport (
    Stream,
    resolve_stream,
    stream_acquire,
    stream_release,
    stream_timeline,
)
from cudamem.runtime.sync.registry cimport Context, Timeline, enter_context, release_timeline
from cudamem.runtime.sync.timeline cimport fence, is_captured


cdef extern from * nogil:
    const int __ATOMIC_RELEASE
    uint32_t __atomic_fetch_add(uint32_t*, uint32_t, int)

cdef enum:
    WORDS = 1024

# Unpinning waits for held streams, so the page is kept, and each word only ever counts up.
cdef volatile uint32_t* _words = NULL
cdef list _unused = list(range(WORDS))


cdef CUresult _locate(Context* context, int key, CUdeviceptr* address) noexcept nogil:
    cdef CUresult status = cu.cuMemHostGetDevicePointer(address, <void*>(_words + key), 0)
    if status != CUDA_ERROR_INVALID_VALUE:
        return status
    # A reset of the device has unpinned the page.
    status = register_memory(context.primary, <char*>_words, WORDS * sizeof(uint32_t))
    if status != CUDA_SUCCESS:
        return status
    return cu.cuMemHostGetDevicePointer(address, <void*>(_words + key), 0)


cdef int _pin_words() except -1:
    global _words
    cdef Context* context = any_device().context
    cdef uint64_t page = 0
    cdef CUresult status
    with nogil:
        status = pin_memory(context, WORDS * sizeof(uint32_t), ABSENT, &page)
    check(status, "pinning a page")
    if _words == NULL:  # unless another thread got here first
        _words = <uint32_t*>page
    return 0


def shut(stream):
    """Stop `stream` after the work queued so far, and return the key for `open`."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef Stream held = resolve_stream(stream, None)
    cdef CUresult status
    cdef CUdeviceptr address = 0
    cdef ContextGuard entered
    if _words == NULL:
        _pin_words()
    cdef Timeline* timeline = stream_timeline(held)
    if is_captured(timeline):
        release_timeline(timeline)
        raise ValueError("a capturing stream cannot be held")
    if not _unused:
        release_timeline(timeline)
        raise RuntimeError(f"at most {WORDS} holds can be active at once")
    cdef int key = _unused.pop()
    stream_acquire(held)
    with nogil:
        entered = enter_context(timeline.context)
        status = entered.status or fence(timeline)  # what came before is not held
        status = status or _locate(timeline.context, key, &address)
        status = status or cu.cuStreamWaitValue32(held._handle, address, _words[key] + 1,
                                                  CU_STREAM_WAIT_VALUE_GEQ)
        release_timeline(timeline)
    stream_release(held)
    if status != CUDA_SUCCESS:
        _unused.append(key)
    check(status, "holding a stream")
    return key


def open(int key):
    """Let the stream that `shut` gave this key for go on."""
    cdef RuntimeLock _runtime = lock_runtime()
    if not 0 <= key < WORDS or key in _unused:
        raise ValueError(f"{key} is not the key of a held stream")
    __atomic_fetch_add(<uint32_t*>_words + key, 1, __ATOMIC_RELEASE)
    _unused.append(key)
