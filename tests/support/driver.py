"""Helpers for the tests that call the driver directly."""

import contextlib
import ctypes
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64

import cudamem as cm
from support import TESTS, rawcuda
from support.rawcuda import Status

PAGE = 2 << 20
STEP = 32 << 20  # of a pool's reserved memory


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def finishes(cuda, function, handle):
    return any(cuda.status(function, handle) == Status.SUCCESS for _ in range(2000))


def attributes(cuda, address, *numbers):
    values = [c_uint64() for _ in numbers]
    pointers = (ctypes.c_void_p * len(numbers))(*map(ctypes.addressof, values))
    count = len(numbers)
    cuda.call("cuPointerGetAttributes", count, (c_int * count)(*numbers), pointers, address)
    return [value.value for value in values]


def reports():
    """Take the simulator's reports, and return the kind of each."""
    return [line.split(":")[0] for line in cm.testing.races()]


@contextlib.contextmanager
def other_context(cuda):
    context = cuda.create("cuCtxCreate", 0, 0)
    try:
        yield context
    finally:
        cuda.call("cuCtxDestroy", context)


def ptx(*items):
    return "\n".join([".version 8.0", ".target sm_90", ".address_size 64", *items, ""]).encode()


def kernel(parameters="", directives="", body=""):
    """Return the PTX of a kernel named k."""
    return f".visible .entry k({parameters})\n{directives}\n{{\n{body}\nret;\n}}"


def function_of(cuda, module):
    return cuda.create("cuModuleGetFunction", module, b"k")


def launch(cuda, function, grid=(1, 1, 1), block=(1, 1, 1), shared=0, stream=0, arguments=0):
    return cuda.status("cuLaunchKernel", function, *grid, *block, shared, stream, arguments, 0)


def pool_attribute(cuda, pool, attribute):
    return cuda.get("cuMemPoolGetAttribute", pool, attribute)


def set_pool_attribute(cuda, pool, attribute, value):
    return cuda.status("cuMemPoolSetAttribute", pool, attribute, byref(c_uint64(value)))


def start(source, descriptors=(), **settings):
    """Start code in a new process, where `cuda` is a driver that has not been initialised."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CUDAMEM_SIM_")}
    environment |= {f"CUDAMEM_SIM_{name.upper()}": value for name, value in settings.items()}
    preamble = "import ctypes; from support import rawcuda; "
    preamble += f"cuda = rawcuda.Driver({rawcuda.library_path()!r})\n"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", preamble + textwrap.dedent(source)],
        cwd=TESTS,
        env=environment,
        pass_fds=descriptors,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(source, **options):
    with start(source, **options) as process:
        try:
            printed = process.communicate(timeout=60)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *printed)


def output(source, **options):
    result = run(source, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


class RawMemory:
    """Another library's memory, which its destructor frees by a call that global mode forbids."""

    def __init__(self, cuda):
        self.cuda, self.ptr, self.freed = cuda, cuda.alloc(256), []

    def __del__(self):
        self.cuda.make_current()
        self.freed.append(self.cuda.status("cuMemFree", self.ptr))


class OtherContext:
    """A context that is not the primary one. It is destroyed with this object."""

    def __init__(self, cuda):
        self.cuda = cuda
        self.handle = cuda.create("cuCtxCreate", 0, 0)
        cuda.get("cuCtxPopCurrent")

    @contextlib.contextmanager
    def current(self):
        self.cuda.call("cuCtxPushCurrent", self.handle)
        try:
            yield
        finally:
            self.cuda.get("cuCtxPopCurrent")

    def __del__(self):
        if hasattr(self, "handle"):  # or a failure to make it would fail a later test too
            self.cuda.call("cuCtxDestroy", self.handle)


def is_open(ordinal):
    flags = ctypes.c_uint()
    return bool(rawcuda._load().get("cuDevicePrimaryCtxGetState", ordinal, ctypes.byref(flags)))
