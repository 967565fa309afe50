"""Sends a CuPy array in cudamem's pool to a child process through UCX, which checks it.

Arguments: the built over_ucx.c, and whether UCX starts "before" or "after" the first allocation.
"""

import ctypes
import subprocess
import sys

import cupy
import libucx

import cudamem as cm

COUNT = 16 * 2**20
path, when, *receiving = sys.argv[1:]


def start():
    libucx.load_library()
    ucx = ctypes.CDLL(path)
    ucx.send_to.argtypes = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t
    ucx.receive.argtypes = ctypes.c_void_p, ctypes.c_size_t
    address, length = ctypes.create_string_buffer(2**16), ctypes.c_size_t()
    assert ucx.start(address, ctypes.byref(length)) == 0
    return ucx, address.raw[: length.value]


cm.install("cupy")
cupy.cuda.runtime.free(0)  # UCX wants a context
started = start() if when == "before" else None
array = cupy.zeros(COUNT, "int32") if receiving else cupy.arange(COUNT, dtype="int32")
cupy.cuda.runtime.deviceSynchronize()
ucx, address = started or start()

if receiving:
    print(address.hex(), flush=True)
    assert ucx.receive(array.data.ptr, array.nbytes) == 0
    print(int((array != cupy.arange(COUNT, dtype="int32")).sum()), "wrong", flush=True)
    while True:  # the sender may need more answers, and ends this process
        ucx.progress()

with subprocess.Popen(
    [sys.executable, *sys.orig_argv[1:], "receive"], stdout=subprocess.PIPE
) as child:
    try:
        peer = bytes.fromhex(child.stdout.readline().decode())
        assert ucx.send_to(peer, array.data.ptr, array.nbytes) == 0
        print(child.stdout.readline().decode().strip())
    finally:
        child.kill()
