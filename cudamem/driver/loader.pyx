"""Opens the driver on first use, and turns its statuses into exceptions."""

from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym

from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport (
    CU_GET_PROC_ADDRESS_LEGACY_STREAM,
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_DEINITIALIZED,
    CUDA_ERROR_NO_DEVICE,
    CUDA_ERROR_NOT_INITIALIZED,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_ERROR_STUB_LIBRARY,
    driver_symbol_count,
    driver_symbols,
)
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime

import os
import threading
import warnings

from cudamem.driver.errors import (
    CudaError,
    DriverNotFoundError,
    NotSupportedError,
    OutOfMemoryError,
)


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)

ctypedef CUresult (*GetProcAddress)(const char*, void**, int, uint64_t, int*) noexcept nogil

SIMULATOR_PATH = os.path.join(os.path.dirname(os.path.dirname(__file__)), "sim", "libcuda_sim.so")

cdef str _NO_GPU_HINT = "To run without a GPU, on the simulator, set CUDAMEM_DRIVER=sim."
cdef str _FORKED = (
    "CUDA cannot be used in a child made by fork after the parent has used it; "
    "use multiprocessing's 'spawn' or 'forkserver' start method"
)
cdef object _loading = threading.RLock()
cdef object _path = None


cdef CUresult _unloaded() noexcept nogil:
    return CUDA_ERROR_NOT_INITIALIZED


cdef CUresult _absent() noexcept nogil:
    return CUDA_ERROR_NOT_SUPPORTED


cdef inline void** _entry(size_t index) noexcept nogil:
    return <void**>(<char*>&cu + driver_symbols[index].offset)


cdef void _empty_table() noexcept nogil:
    cdef size_t index
    for index in range(driver_symbol_count):
        _entry(index)[0] = <void*>_unloaded


cdef void _after_fork() noexcept nogil:
    global loaded, forked
    loaded = False
    forked = True
    _empty_table()


cdef int _open(path) except -1:
    cdef bytes encoded = os.fsencode(path)
    cdef void* library = dlopen(encoded, RTLD_NOW)
    if library == NULL:
        reason = os.fsdecode(<bytes>dlerror())
        raise DriverNotFoundError(f"The NVIDIA driver was not found ({reason}). {_NO_GPU_HINT}")
    cdef GetProcAddress find = <GetProcAddress>dlsym(library, "cuGetProcAddress_v2")
    if find == NULL:
        raise DriverNotFoundError(f"{path} is not a driver for CUDA 12 or later. {_NO_GPU_HINT}")

    cdef size_t index
    cdef void* function
    for index in range(driver_symbol_count):
        function = NULL
        find(driver_symbols[index].name, &function, driver_symbols[index].version,
             CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL)
        _entry(index)[0] = function if function != NULL else <void*>_absent
    return 0


cdef int load() except -1:
    global loaded, _path
    cdef CUresult status
    if forked:
        raise CudaError(_FORKED, CUDA_ERROR_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED")
    with _loading:
        if loaded:
            return 0
        choice = os.environ.get("CUDAMEM_DRIVER") or "libcuda.so.1"
        path = SIMULATOR_PATH if choice == "sim" else choice
        _open(path)
        with nogil:
            status = cu.cuInit(0)
        if status == CUDA_ERROR_NO_DEVICE or status == CUDA_ERROR_STUB_LIBRARY:
            raise DriverNotFoundError(f"The NVIDIA driver sees no GPU. {_NO_GPU_HINT}")
        check(status, "starting the driver (was this process forked after CUDA was used?)"
              if status == CUDA_ERROR_NOT_INITIALIZED else "starting the driver")
        check(cu.cuDriverGetVersion(&version), "reading the driver's version")
        pthread_atfork(NULL, NULL, _after_fork)
        _path = path
        loaded = True
    return 0


cdef object _error(CUresult status, const char* action):
    cdef const char* raw_name = NULL
    cdef const char* raw_text = NULL
    cu.cuGetErrorName(status, &raw_name)
    cu.cuGetErrorString(status, &raw_text)
    name = raw_name.decode() if raw_name != NULL else f"CUDA error {<int>status}"
    text = raw_text.decode() if raw_text != NULL else "no description"
    if status == CUDA_ERROR_CONTEXT_IS_DESTROYED:
        text = "the device has been reset since this object was made"
    if status == CUDA_ERROR_OUT_OF_MEMORY:
        kind = OutOfMemoryError
    elif status == CUDA_ERROR_NOT_SUPPORTED:
        kind = NotSupportedError
    elif status == CUDA_ERROR_NO_DEVICE:
        kind = DriverNotFoundError
    else:
        kind = CudaError
    return kind(f"{action.decode()} failed with {name}: {text}", <int>status, name)


cdef int fail(CUresult status, const char* action) except -1:
    if forked:
        load()
    raise _error(status, action)


cdef void warn(CUresult status, const char* action) noexcept:
    """What a destructor calls in place of `check`. What went with its context is no failure."""
    if not forked and status not in (
            CUDA_SUCCESS, CUDA_ERROR_DEINITIALIZED, CUDA_ERROR_CONTEXT_IS_DESTROYED):
        warnings.warn(str(_error(status, action)), RuntimeWarning)


def library_path():
    """Load the driver, and return the name that it was opened by."""
    cdef RuntimeLock _runtime = lock_runtime()
    require_driver()
    return _path


def driver_version():
    """Return the newest CUDA version that the driver supports, such as 13000 for 13.0."""
    cdef RuntimeLock _runtime = lock_runtime()
    require_driver()
    return version


def device_count():
    """Return the number of GPUs that this process can see."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef int count = 0
    require_driver()
    check(cu.cuDeviceGetCount(&count), "counting devices")
    return count


def is_available():
    """Return whether there is a driver and a GPU that this process can use. Never raises."""
    cdef RuntimeLock _runtime = lock_runtime()
    try:
        return device_count() > 0
    except CudaError:
        return False


_empty_table()
