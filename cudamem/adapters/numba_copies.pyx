"""Numba's copies between the host and the device, routed.

In each of its CUDA targets, they all go through two functions of the driver module. The wrappers
are compiled so that small copies do not notice them.
"""

cimport cython
from libc.stdint cimport uintptr_t

from cudamem.adapters.client cimport Client
from cudamem.adapters.routing cimport SMALLEST_ROUTED, api_download, api_upload
from cudamem.capi cimport (
    CUDAMEM_MAY_WAIT,
    CUDAMEM_SLABS,
    CUDAMEM_SYNCHRONOUS,
    CUDAMEM_UNKNOWN_STREAMS,
    cudamem_client,
)
from cudamem.driver.cuda cimport CU_STREAM_PER_THREAD
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.device cimport notice_resets

from cudamem.adapters.client import client

cdef Client _client = client("numba", CUDAMEM_UNKNOWN_STREAMS | CUDAMEM_SLABS)
cdef tuple _HOOKS = ("host_to_device", "device_to_host")


cdef uintptr_t _number(object handle) except? 0:
    """Of an int, a ctypes pointer or one of cuda-bindings' handles."""
    return int(getattr(handle, "value", handle) or 0)


@cython.final
@cython.internal
cdef class Wrapper:
    cdef object driver, own
    cdef bint upload
    cdef public bint routing

    def __cinit__(self, driver, own, bint upload):
        cdef RuntimeLock _runtime = lock_runtime()
        self.driver, self.own, self.upload = driver, own, upload

    cdef bint route(self, dst, src, size_t size, stream) except -1:
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uintptr_t host, address, handle = 0
        cdef int waiting = CUDAMEM_MAY_WAIT if stream else CUDAMEM_SYNCHRONOUS
        cdef cudamem_client* native = <cudamem_client*>_client.native
        driver = self.driver
        try:
            host = _number(driver.host_pointer(src if self.upload else dst, readonly=self.upload))
            address = _number(driver.device_pointer(dst if self.upload else src))
            if stream:
                if not isinstance(stream, driver.Stream):
                    return False
                handle = _number(stream.handle)
            elif getattr(driver.config, "CUDA_PER_THREAD_DEFAULT_STREAM", False):
                handle = <uintptr_t>CU_STREAM_PER_THREAD
        except Exception:  # Numba will raise its own
            return False
        notice_resets()
        if _client.pools is None:
            _client.bind()
        with nogil:
            if self.upload:
                status = api_upload(
                    native, <void*>address, <void*>host, size, -1, <void*>handle, waiting)
            else:
                status = api_download(native, <void*>host, <void*>address, size, -1, <void*>handle)
        return status == 0

    def __call__(self, dst, src, size, stream=0):
        if not (self.routing and size >= SMALLEST_ROUTED and self.route(dst, src, size, stream)):
            self.own(dst, src, size, stream)


def obstacle(driver):
    """Return why the copies of a Numba's driver module cannot be routed, or None if they can."""
    cdef RuntimeLock _runtime = lock_runtime()
    for name in (*_HOOKS, "host_pointer", "device_pointer", "config", "Stream"):
        if not hasattr(driver, name):
            return f"{driver.__name__} has no {name}"
    return None


def route_copies(driver, bint routing):
    """Start or stop routing. The wrappers stay in place, since others may have wrapped them."""
    cdef RuntimeLock _runtime = lock_runtime()
    if obstacle(driver) is not None:
        return
    wrappers = vars(driver).setdefault("_cudamem_wrappers", [])
    if routing and not wrappers:
        for name in _HOOKS:
            wrappers.append(Wrapper(driver, getattr(driver, name), name == "host_to_device"))
            setattr(driver, name, wrappers[-1])
    for wrapper in wrappers:
        wrapper.routing = routing
