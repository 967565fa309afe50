"""The driver through ctypes, so that no library checks its own copies."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np

_MEMORY_TYPE_ATTRIBUTE, _HOST_MEMORY = 2, 1


def path() -> str:
    """Return the driver that cudamem will open."""
    choice = os.environ.get("CUDAMEM_DRIVER") or "libcuda.so.1"
    if choice != "sim":
        return choice
    spec = importlib.util.find_spec("cudamem")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("cudamem is not installed")
    return str(Path(spec.origin).parent / "sim" / "libcuda_sim.so")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(path())


def call(symbol: str, *arguments: Any) -> None:
    """Call a driver function, passing integers as 64 bits, and raise unless it succeeds."""
    widened = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
    if status := getattr(_library(), symbol)(*widened):
        raise RuntimeError(f"{symbol} failed with status {status}")


def fetch(symbol: str, *arguments: Any) -> int:
    """Call a function whose first parameter receives an unsigned result, and return that."""
    result = ctypes.c_uint64()
    call(symbol, ctypes.byref(result), *arguments)
    return result.value


def start() -> None:
    """Make the first device's primary context current, the one that every library uses."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", fetch("cuDevicePrimaryCtxRetain", 0))


def drain() -> None:
    """Wait for all work on the device."""
    call("cuCtxSynchronize")


def free_memory() -> int:
    """Return the device's free bytes."""
    return fetch("cuMemGetInfo_v2", ctypes.byref(ctypes.c_uint64()))


def pinned_array(nbytes: int) -> np.ndarray:
    """Return page-locked bytes that last as long as the process."""
    address = fetch("cuMemHostAlloc", nbytes, 0)
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def is_pinned(address: int) -> bool:
    """Return whether the driver knows `address` as page-locked host memory."""
    try:
        return fetch("cuPointerGetAttribute", _MEMORY_TYPE_ATTRIBUTE, address) == _HOST_MEMORY
    except RuntimeError:
        return False
