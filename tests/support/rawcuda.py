"""Plays "another library": plain ctypes calls on whichever driver cudamem is using.

Functions go by their base names. Handles and addresses are ints; any other argument is a ctypes
object or `bytes`.
"""

import contextlib
import ctypes
import enum
import functools
import importlib.resources
import importlib.util
import mmap
import os
import pathlib

NULL_STREAM, LEGACY_STREAM, PER_THREAD_STREAM = 0, 1, 2
GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2  # capture modes
NO_ACCESS, READ, READ_WRITE = 0, 1, 3
DEVICE, HOST, NUMA, NUMA_CURRENT = 1, 2, 3, 4  # kinds of location
DESCRIPTOR = 1  # the POSIX handle type

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# The bare symbols of these are older functions with other signatures.
_V2 = {
    "cuCtxCreate",
    "cuCtxDestroy",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuDeviceGetUuid",
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxReset",
    "cuDevicePrimaryCtxSetFlags",
    "cuDeviceTotalMem",
    "cuEventDestroy",
    "cuGetProcAddress",
    "cuIpcOpenMemHandle",
    "cuMemAlloc",
    "cuMemFree",
    "cuMemGetAddressRange",
    "cuMemGetInfo",
    "cuMemHostGetDevicePointer",
    "cuMemHostRegister",
    "cuMemcpy2DAsync",
    "cuMemcpy3DAsync",
    "cuMemcpyDtoDAsync",
    "cuMemcpyDtoH",
    "cuMemcpyDtoHAsync",
    "cuMemcpyHtoD",
    "cuMemcpyHtoDAsync",
    "cuModuleGetGlobal",
    "cuStreamBeginCapture",
    "cuStreamDestroy",
    "cuStreamGetCaptureInfo",
    "cuStreamWaitValue32",
}


class Status(enum.IntEnum):
    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    INVALID_PTX = 218
    OPERATING_SYSTEM = 304
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    CONTEXT_IS_DESTROYED = 709
    ALREADY_REGISTERED = 712
    NOT_REGISTERED = 713
    NOT_PERMITTED = 800
    NOT_SUPPORTED = 801
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_MERGE = 902
    CAPTURE_UNMATCHED = 903
    CAPTURE_UNJOINED = 904
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    INVALID_CLUSTER_SIZE = 912


class PoolAttribute(enum.IntEnum):
    FOLLOW_EVENTS = 1
    OPPORTUNISTIC = 2
    INSERT_WAITS = 3
    RELEASE_THRESHOLD = 4
    RESERVED = 5
    RESERVED_HIGH = 6
    USED = 7
    USED_HIGH = 8


class DriverError(Exception):
    def __init__(self, function, code):
        super().__init__(f"{function} failed with status {code}")
        self.function = function
        self.code = code


class PageProperties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("device", ctypes.c_int),
        ("unused", ctypes.c_uint64 * 2),
    )


class Location(ctypes.Structure):
    """CUmemLocation."""

    _fields_ = (("type", ctypes.c_int), ("id", ctypes.c_int))


class PoolProperties(ctypes.Structure):
    """CUmemPoolProps."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location", Location),
        ("security", ctypes.c_void_p),
        ("max_size", ctypes.c_size_t),
        ("usage", ctypes.c_ushort),
        ("unused", ctypes.c_ubyte * 54),
    )


class Opaque(ctypes.Structure):
    """CUipcMemHandle, CUipcEventHandle or CUmemPoolPtrExportData."""

    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def page_properties(device=0, handle_types=0):
    return ctypes.byref(PageProperties(1, handle_types, DEVICE, device))


def pool_properties(location=(DEVICE, 0), **fields):
    return ctypes.byref(PoolProperties(type=1, location=location, **fields))


def opaque(data):
    return Opaque.from_buffer_copy(data)


class Graph:
    """Usable once its capture has ended."""

    def __init__(self, cuda):
        self._cuda = cuda
        self.handle = self.executable = None

    def launch(self, stream):
        if self.executable is None:
            self.executable = self._cuda.create("cuGraphInstantiateWithFlags", self.handle, 0)
        self._cuda.call("cuGraphLaunch", self.executable, stream)

    def destroy(self):
        if self.executable is not None:
            self._cuda.call("cuGraphExecDestroy", self.executable)
        if self.handle is not None:
            self._cuda.call("cuGraphDestroy", self.handle)
        self.handle = self.executable = None


class Driver:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        self.context = None

    def status(self, function, *arguments):
        """Call a function and return its status."""
        symbol = getattr(self.library, function + "_v2" if function in _V2 else function)
        # Every integer argument has a 64-bit register or stack slot, whatever its declared width.
        return symbol(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments))

    def call(self, function, *arguments):
        """Call a function and raise DriverError if it fails."""
        code = self.status(function, *arguments)
        if code != Status.SUCCESS:
            raise DriverError(function, code)

    def create(self, function, *arguments, kind=ctypes.c_uint64):
        """Call a function whose first parameter receives its result, and return that."""
        result = kind()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def get(self, function, *arguments, kind=ctypes.c_uint64):
        """Call a function whose last parameter receives its result, and return that."""
        result = kind()
        self.call(function, *arguments, ctypes.byref(result))
        return result.value

    def export(self, function, handle):
        """Return the bytes of an Opaque that stands for `handle` in other processes."""
        result = Opaque()
        self.call(function, ctypes.byref(result), handle)
        return bytes(result)

    def make_current(self):
        if self.context is None:
            self.call("cuInit", 0)
            self.context = self.create("cuDevicePrimaryCtxRetain", 0)
        self.call("cuCtxSetCurrent", self.context)

    def create_stream(self, blocking=False):
        return self.create("cuStreamCreate", 0 if blocking else 1)

    def destroy_stream(self, stream):
        self.call("cuStreamDestroy", stream)

    def create_event(self, timing=False):
        return self.create("cuEventCreate", 0 if timing else 2)

    def destroy_event(self, event):
        self.call("cuEventDestroy", event)

    def order(self, first, then):
        """Make stream `then` wait for what is on stream `first` now."""
        event = self.create_event()
        try:
            self.call("cuEventRecord", event, first)
            self.call("cuStreamWaitEvent", then, event, 0)
        finally:
            self.destroy_event(event)

    def synchronize(self, stream=None):
        """Wait for a stream, or for the whole context."""
        if stream is None:
            self.call("cuCtxSynchronize")
        else:
            self.call("cuStreamSynchronize", stream)

    def alloc(self, size):
        return self.create("cuMemAlloc", size)

    def free(self, address):
        self.call("cuMemFree", address)

    def alloc_host(self, size):
        """Return the address of mapped, portable pinned memory."""
        return self.create("cuMemHostAlloc", size, 3)

    def free_host(self, address):
        self.call("cuMemFreeHost", address)

    def mem_info(self):
        """Return the device's free and total bytes."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def memset(self, address, value, size, stream=NULL_STREAM):
        self.call("cuMemsetD8Async", address, value, size, stream)

    def copy(self, destination, source, size, stream=NULL_STREAM):
        self.call("cuMemcpyAsync", destination, source, size, stream)

    def upload(self, address, data, stream=NULL_STREAM):
        """Queue a copy of `data`, which need not outlive the call."""
        data = bytes(data)
        self.call("cuMemcpyHtoDAsync", address, data, len(data), stream)

    def download(self, address, size, stream=NULL_STREAM):
        """Return the bytes at `address` as `stream` sees them."""
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoHAsync", data, address, size, stream)
        self.synchronize(stream)
        return data.raw

    def set_access(self, address, size, access=READ_WRITE, device=0):
        self.call("cuMemSetAccess", address, size, (ctypes.c_int * 3)(1, device, access), 1)

    @contextlib.contextmanager
    def hold(self, stream):
        """Keep a stream busy. On the way out, wait until the hold itself is over."""
        flag, passed = self.alloc_host(4), self.create_event()
        word = ctypes.c_uint32.from_address(flag)
        word.value = 0
        self.call("cuStreamWaitValue32", stream, flag, 1, 1)
        self.call("cuEventRecord", passed, stream)

        def release():
            word.value = 1

        try:
            yield release
        finally:
            release()
            self.call("cuEventSynchronize", passed)
            self.destroy_event(passed)
            self.free_host(flag)

    @contextlib.contextmanager
    def capture(self, stream, mode=GLOBAL):
        """Capture a Graph. Raises DriverError at the end if the capture was ruined."""
        graph, handle = Graph(self), ctypes.c_uint64()
        self.call("cuStreamBeginCapture", stream, mode)
        try:
            yield graph
        except BaseException:
            if self.status("cuStreamEndCapture", stream, ctypes.byref(handle)) == Status.SUCCESS:
                self.call("cuGraphDestroy", handle)
            raise
        graph.handle = self.get("cuStreamEndCapture", stream)


class Scope(contextlib.ExitStack):
    """Makes things that are given back, last first, when the scope closes."""

    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def _own(self, handle, function, *arguments):
        self.callback(self._cuda.call, function, handle, *arguments)
        return handle

    def stream(self, blocking=False):
        return self._own(self._cuda.create_stream(blocking), "cuStreamDestroy")

    def event(self, timing=False):
        return self._own(self._cuda.create_event(timing), "cuEventDestroy")

    def memory(self, size):
        return self._own(self._cuda.alloc(size), "cuMemFree")

    def pinned(self, size):
        return self._own(self._cuda.alloc_host(size), "cuMemFreeHost")

    def managed(self, size):
        return self._own(self._cuda.create("cuMemAllocManaged", size, 1), "cuMemFree")

    def pageable(self, size):
        """Return the address of page-aligned, ordinary memory."""
        memory = self.enter_context(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        return ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def pool(self, **properties):
        handle = self._cuda.create("cuMemPoolCreate", pool_properties(**properties))
        self._own(handle, "cuMemPoolDestroy")
        self.callback(self._cuda.synchronize)
        return handle

    def block(self, pool, size, stream=NULL_STREAM):
        address = self._cuda.create("cuMemAllocFromPoolAsync", size, pool, stream)
        self._own(address, "cuMemFree")
        self.callback(self._cuda.synchronize)
        return address

    def module(self, image):
        handle = self._cuda.create("cuModuleLoadDataEx", image, 0, 0, 0)
        self._own(handle, "cuModuleUnload")
        self.callback(self._cuda.synchronize)
        return handle

    def descriptor(self, function, handle):
        """Export a page or a pool."""
        descriptor = self._cuda.create(function, handle, DESCRIPTOR, 0, kind=ctypes.c_int)
        self.callback(os.close, descriptor)
        return descriptor

    def reservation(self, size):
        address = self._cuda.create("cuMemAddressReserve", size, 0, 0, 0)
        return self._own(address, "cuMemAddressFree", size)

    def page(self, size, handle_types=0):
        handle = self._cuda.create("cuMemCreate", size, page_properties(0, handle_types), 0)
        return self._own(handle, "cuMemRelease")

    def mapping(self, address, size, page, access=READ_WRITE):
        self._cuda.call("cuMemMap", address, size, 0, page, 0)
        self._own(address, "cuMemUnmap", size)
        self.callback(self._cuda.synchronize)
        if access != NO_ACCESS:
            self._cuda.set_access(address, size, access)
        return address


def library_path():
    choice = os.environ.get("CUDAMEM_DRIVER") or "libcuda.so.1"
    if choice != "sim":
        return choice
    for folder in importlib.util.find_spec("cudamem").submodule_search_locations:
        path = pathlib.Path(folder, "sim", "libcuda_sim.so")
        if path.exists():
            return str(path)
    # An editable install leaves the library in its build folder.
    return str(importlib.resources.files("cudamem") / "sim" / "libcuda_sim.so")


@functools.cache
def _load():
    return Driver(library_path())


def driver():
    """Return the one Driver, with device 0's primary context current on this thread."""
    cuda = _load()
    cuda.make_current()
    return cuda


def driver_variables(folder):
    """The variables that give Numba and cuda-python the simulator, if that is in use."""
    if os.environ.get("CUDAMEM_DRIVER") != "sim":
        return {}
    (folder / "libcuda.so.1").symlink_to(library_path())
    return {"NUMBA_CUDA_DRIVER": folder / "libcuda.so.1", "LD_LIBRARY_PATH": folder}
