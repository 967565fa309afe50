"""Loading compiled code onto a device."""

from libc.stdint cimport uintptr_t

from cudamem.driver.cuda cimport (
    CU_JIT_ERROR_LOG_BUFFER,
    CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    CUDA_ERROR_NOT_FOUND,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUfunction,
    CUjit_option,
    CUmodule,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.kernels.code cimport BORROWED_CODE, MODULE, new_code, parse_borrowed
from cudamem.kernels.function cimport new_function
from cudamem.runtime.device cimport DeviceState, resolve_device
from cudamem.runtime.sync.registry cimport enter_relaxed
from cudamem.runtime.sync.release_queue cimport IF_IDLE, release_due

import os

from cudamem.buffers.device import DeviceBuffer
from cudamem.driver.errors import CudaError
from cudamem.kernels.compiler import compile_error, compile_source, encode_text
from cudamem.kernels.images import check_image, check_ptx
from cudamem.kernels.names import advice, find_symbol


cdef extern from "cuda.h":
    enum:
        CUDA_ERROR_INVALID_IMAGE
        CUDA_ERROR_NO_BINARY_FOR_GPU
        CUDA_ERROR_INVALID_PTX
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION

cdef enum:
    LOG_BYTES = 64 << 10

cdef tuple _REFUSALS = (CUDA_ERROR_INVALID_IMAGE, CUDA_ERROR_NO_BINARY_FOR_GPU,
                        CUDA_ERROR_INVALID_PTX, CUDA_ERROR_UNSUPPORTED_PTX_VERSION)


cdef Module _wrap(type cls, Code code, dict kernels):
    cdef Module module = Module.__new__(cls)
    module._code = code
    module._kernels = kernels
    module._symbols = {}
    module._log = ""
    return module


cdef Module _load(type cls, bytes image, dict kernels, DeviceState device):
    """Load an image that has been checked. Like all bytes, it is followed by the NUL PTX needs."""
    cdef bytearray log = bytearray(LOG_BYTES)
    cdef const char* data = image
    cdef CUjit_option[2] options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    cdef void* values[2]
    cdef CUmodule handle = NULL
    cdef ContextGuard entered
    cdef CUresult status
    values[0], values[1] = <char*>log, <void*><uintptr_t>(LOG_BYTES - 1)
    release_due(IF_IDLE)  # for a program that loads and drops modules, and never synchronises
    with nogil:
        entered = enter_relaxed(device.context)
        status = entered.status or cu.cuModuleLoadDataEx(&handle, data, 2, options, values)
    try:
        check(status, "loading a module")
    except CudaError as error:
        if error.code not in _REFUSALS:
            raise
        said = log.partition(b"\0")[0].decode("utf-8", "replace").strip()
        raise compile_error(str(error), said, error.code, error.name) from None
    # The image is kept, since the driver loads each kernel only when it is needed.
    return _wrap(cls, new_code(handle, MODULE, device, image), kernels)


cdef bytes _bytes_of(object image):
    try:
        return image if type(image) is bytes else memoryview(image).tobytes()
    except TypeError:
        raise TypeError(f"the image must be bytes, not {type(image).__name__}") from None


cdef CUresult _look_up(Code code, bytes symbol, CUfunction* function, CUdeviceptr* address,
                       size_t* size) noexcept:
    """Find a kernel, or if `function` is NULL, a variable."""
    cdef const char* name = symbol
    cdef ContextGuard entered
    cdef CUresult status
    with nogil:
        entered = enter_relaxed(code.device.context)
        status = entered.status
        if status == CUDA_SUCCESS and function != NULL:
            status = cu.cuModuleGetFunction(function, <CUmodule>code.handle, name)
        elif status == CUDA_SUCCESS:
            status = cu.cuModuleGetGlobal(address, size, <CUmodule>code.handle, name)
    return status


cdef int _check_found(CUresult status, str missing) except -1:
    if status == CUDA_ERROR_NOT_FOUND:
        raise CudaError(f"this module has no {missing}", <int>status, "CUDA_ERROR_NOT_FOUND")
    return check(status, "looking in a module")


cdef class Module:
    """Compiled kernels, loaded on one device by one of the `from_` methods.

    It is unloaded when it and its functions are gone, their launches and graphs are over, and a
    later call finds the device idle.
    """

    def __init__(self, *args, **kwargs):
        raise TypeError("a Module comes from Module.from_source, from_ptx, from_file or from_bytes")

    @classmethod
    def from_ptx(cls, text, *, device=None):
        """Load PTX, as str or bytes, which the driver compiles for the device."""
        cdef RuntimeLock _runtime = lock_runtime()
        image = encode_text(text, "the PTX") if isinstance(text, str) else _bytes_of(text)
        return _load(cls, image, check_ptx(image), resolve_device(device))

    @classmethod
    def from_bytes(cls, image, *, device=None):
        """Load a cubin, a fatbin or PTX. One that is empty, foreign or truncated is refused."""
        cdef RuntimeLock _runtime = lock_runtime()
        image = _bytes_of(image)
        return _load(cls, image, check_image(image), resolve_device(device))

    @classmethod
    def from_file(cls, path, *, device=None):
        """Load a file that holds a cubin, a fatbin or PTX, whatever its name."""
        cdef RuntimeLock _runtime = lock_runtime()
        with open(os.fspath(path), "rb") as file:
            image = file.read()
        try:
            kernels = check_image(image)
        except ValueError as error:
            raise ValueError(f"{os.fsdecode(path)}: {error}") from None
        return _load(cls, image, kernels, resolve_device(device))

    @classmethod
    def from_source(cls, source, options=(), *, names=(), device=None):
        """Compile CUDA C++ for the device with NVRTC, and load it.

        `options` are NVRTC's. `names` are the template instances to make, such as "scale<float>",
        which `function` then knows by those names.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = resolve_device(device)
        made = compile_source(source, state.wrap().compute_capability, options, names)
        cdef Module module = _load(cls, made.image, check_ptx(made.ptx), state)
        module._symbols = made.symbols
        module._log = made.log
        return module

    @classmethod
    def borrow(cls, handle, owner=None, *, device=None):
        """Wrap a CUmodule that someone else loaded on `device`. It is never unloaded.

        `owner` is kept alive for as long as the module would have stayed loaded.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef void* address = parse_borrowed(handle, "CUmodule")
        return _wrap(cls, new_code(address, BORROWED_CODE, resolve_device(device), owner), {})

    cdef Code code(self):
        if self._code is None:
            raise ValueError("this Module is closed")
        return self._code

    @property
    def handle(self):
        """The CUmodule, as an integer."""
        cdef RuntimeLock _runtime = lock_runtime()
        return <uintptr_t>self.code().handle

    @property
    def device(self):
        """The Device that the module is loaded on."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.code().device.wrap()

    @property
    def log(self):
        """The warnings from `from_source`, if any."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.code()
        return self._log

    def function(self, name):
        """Return a kernel by its symbol, or by its C++ name where only one kernel has that."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Code code = self.code()
        cdef dict kernels = self._kernels
        cdef CUfunction handle = NULL
        encode_text(name, "name")
        symbol = self._symbols.get(name) or find_symbol(name, kernels)
        cdef CUresult status = _look_up(code, encode_text(symbol, "name"), &handle, NULL, NULL)
        if status != CUDA_SUCCESS:
            _check_found(status,
                         f"kernel {name!r}: {advice(kernels)}. A template needs "
                         "from_source(..., names=['kernel<float>'])")
        return new_function(handle, code, str(name), str(symbol), kernels.get(symbol))

    def variable(self, name, dtype="uint8", *, stream=None):
        """Return a `__device__` or `__constant__` variable as a 1-D DeviceBuffer.

        Kernels that use it without taking it as an argument are ordered with it only by `stream`.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Code code = self.code()
        cdef CUdeviceptr address = 0
        cdef size_t size = 0
        encode_text(name, "name")
        symbol = encode_text(self._symbols.get(name, name), "name")
        _check_found(_look_up(code, symbol, NULL, &address, &size), f"variable {name!r}")
        return DeviceBuffer.from_ptr(address, size, owner=code, stream=stream,
                                     device=code.device.wrap()).view(dtype)

    def close(self):
        """Let go of the module. Its functions, queued launches and graphs go on working."""
        cdef RuntimeLock _runtime = lock_runtime()
        self._code = None
        release_due(IF_IDLE)

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.code()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __reduce__(self):
        raise TypeError("a Module cannot be pickled: it belongs to this process")

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._code is None:
            return "<Module closed>"
        borrowed = ", borrowed" if self._code.kind == BORROWED_CODE else ""
        return (f"<Module {<uintptr_t>self._code.handle:#x} "
                f"on device {self._code.device.context.ordinal}{borrowed}>")
