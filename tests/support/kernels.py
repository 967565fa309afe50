"""Kernels that need no compiler: empty ones, which the simulator launches too, and an echo."""

import ctypes
import re
import struct
import time

import pytest

import cudamem as cm
from cudamem.kernels.compiler import load_nvrtc
from support.driver_table import replaced

HEADER = ".version 7.8\n.target sm_75\n.address_size 64\n"
ONE = cm.LaunchConfig(1, 1)


def entry(name, *types, body=""):
    """PTX for a kernel. A type is PTX's, such as "u32", or the size of a struct."""
    declared = [
        f".param .align 8 .b8 p{n}[{kind}]" if isinstance(kind, int) else f".param .{kind} p{n}"
        for n, kind in enumerate(types)
    ]
    return f".visible .entry {name}({', '.join(declared)})\n{{\n{body}ret;\n}}\n"


def empty_kernel(*types, device=None):
    return cm.Module.from_ptx(HEADER + entry("empty", *types), device=device).function("empty")


def pointer_kernel(count):
    """An empty kernel that has run once: on a GPU, a first launch waits for held streams."""
    kernel = empty_kernel(*["u64"] * count)
    kernel.launch(ONE, *[None] * count)
    cm.Device().synchronize()
    return kernel


def size_of(kind):
    return kind if isinstance(kind, int) else int(re.sub(r"\D", "", kind)) // 8


def echo_ptx(types):
    """A kernel that stores the bytes of its parameters at the address in one more."""
    lines = [".reg .b16 %byte;", ".reg .b64 %out;", f"ld.param.u64 %out, [p{len(types)}];"]
    places = [f"p{n}+{byte}" for n, kind in enumerate(types) for byte in range(size_of(kind))]
    for offset, place in enumerate(places):
        lines += [f"ld.param.u8 %byte, [{place}];", f"st.u8 [%out+{offset}], %byte;"]
    return HEADER + entry("echo", *types, "u64", body="\n".join(lines) + "\n")


def launches_go_to(function):
    """The simulator runs no code, so stand in for it in cudamem's table of driver functions.

    `function` is given the stream, and the addresses of the arguments.
    """
    shape = [ctypes.c_void_p, *[ctypes.c_uint] * 7, ctypes.c_void_p]
    shape += [ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p]
    return replaced("cuLaunchKernel", shape, lambda _, *given: function(*given[-3:-1]) or 0)


def received(types, *args, borrowed=False):
    """The bytes that a kernel with parameters of these types gets for `args`."""
    kernel = cm.Module.from_ptx(echo_ptx(types)).function("echo")
    if borrowed:  # which hides the PTX
        kernel = cm.Function.borrow(kernel.handle, kernel)
    sizes, seen = list(map(size_of, types)), []
    with cm.DeviceBuffer(sum(sizes)) as out:
        if not cm.testing.is_simulated():
            kernel.launch(ONE, *args, out)
            return out.to_host().tobytes()

        def read(stream, values):
            seen.extend(ctypes.string_at(values[n], size) for n, size in enumerate(sizes))

        with launches_go_to(read):
            kernel.launch(ONE, *args, out)
    return b"".join(seen)


def require_nvrtc():
    try:
        return load_nvrtc()
    except cm.NotSupportedError as error:
        pytest.skip(str(error))


def eventually(condition):
    """The driver tells of a graph's end on a thread of its own, a moment later."""
    for _ in range(2000):
        cm.Device(0).synchronize()
        if condition():
            return True
        time.sleep(0.001)
    return False


def made_up_cubin():
    names = b"\0.names\0.symtab\0kernel\0"
    symbols = bytes(24) + struct.pack("<IBB18x", 16, 0x12, 0x10)
    start = 64 + len(names) + len(symbols)
    sections = [(0, 0, 0, 0, 0), (1, 3, 64, len(names), 0), (8, 2, 64 + len(names), 48, 1)]
    header = b"\x7fELF\2\1\1" + struct.pack(
        "<9xHHIQQQI6H", 2, 190, 1, 0, start + 192, start, 0, 64, 56, 1, 64, 3, 1
    )
    tables = b"".join(struct.pack("<II16xQQI20x", *section) for section in sections)
    return header + names + symbols + tables + struct.pack("<8xQ16xQ16x", 64, 8)


def fatbin_of(*cubins):
    entries = b"".join(struct.pack("<HHIQ48x", 2, 0x101, 64, len(one)) + one for one in cubins)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


CUBIN = made_up_cubin()
