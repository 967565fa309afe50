"""`cudamem demo`: an array goes to the GPU, to another library, and back."""

import os
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cudamem as cm
from cudamem.runtime.options import format_size


class WrongResultError(ValueError):
    """The data did not come back as it should have."""


def _load(path: str) -> NDArray[Any]:
    with open(path, "rb") as file:
        try:
            np.lib.format.read_magic(file)
        except ValueError:
            raise ValueError(f"{path} is not a .npy file") from None
    try:
        array: NDArray[Any] = np.load(path, allow_pickle=False)
    except MemoryError:
        raise
    except Exception as error:  # a damaged header can fail anywhere in NumPy's parser
        raise ValueError(f"{path} cannot be read: {error}") from None
    if array.dtype.itemsize == 0:
        raise ValueError(f"{path} has dtype {array.dtype}, which has no size")
    return array


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    # By field, since padding holds no value; by bytes, since NaN is not equal to itself.
    if a.dtype.names:
        return all(_same(a[name], b[name]) for name in a.dtype.names)
    return np.array_equal(_as_bytes(a), _as_bytes(b.astype(a.dtype, copy=False)))


def _check(step: str, right: bool) -> None:
    if not right:
        raise WrongResultError(f"{step}: the result is wrong")
    print(f"  {step}: ok")


def _invert_with_cupy(buf: cm.DeviceBuffer) -> None:
    cupy = import_module("cupy")
    view = cupy.from_dlpack(buf)
    cupy.invert(view, out=view)


def _invert_with_numba(buf: cm.DeviceBuffer) -> None:
    cuda = import_module("numba.cuda")

    def invert(data: Any) -> None:
        for index in range(cuda.grid(1), data.size, cuda.gridsize(1)):
            data[index] = 255 - data[index]

    cuda.jit(invert)[1024, 256](cuda.as_cuda_array(buf))


def _hand_over(raw: cm.DeviceBuffer) -> None:
    before = raw.to_host()
    for name, invert in (("CuPy", _invert_with_cupy), ("Numba", _invert_with_numba)):
        if find_spec(name.lower()):
            try:
                invert(raw)
            except Exception as error:  # an installed library that cannot run is not our failure
                print(f"  {name} is installed but did not run: {type(error).__name__}: {error}")
                continue
            _check(f"{name} inverts every byte in place", np.array_equal(raw.to_host(), ~before))
            return
    print("  hand-over: skipped, as neither CuPy nor Numba is usable")


def _rate(copy: Callable[[], object], stream: cm.Stream, nbytes: int) -> float:
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        copy()
        stream.synchronize()
        seconds.append(time.perf_counter() - start)
    return nbytes / statistics.median(seconds[1:]) / 1e9


def _print_rates(raw: cm.DeviceBuffer, host: NDArray[np.uint8]) -> None:
    driver = import_module("cuda.bindings.driver")
    raw.device.make_current()
    back = host.copy()

    def plainly(function: Callable[..., tuple[Any]], *addresses: int) -> None:
        (status,) = function(*addresses, host.nbytes)
        if status:
            raise cm.CudaError(f"the plain copy failed with {status.name}", status, status.name)

    rows: list[tuple[str, Callable[[], None], Callable[[], None]]] = [
        (
            "upload",
            lambda: raw.copy_from(host),
            lambda: plainly(driver.cuMemcpyHtoD, raw.ptr, host.ctypes.data),
        ),
        (
            "download",
            lambda: raw.copy_to(back),
            lambda: plainly(driver.cuMemcpyDtoH, back.ctypes.data, raw.ptr),
        ),
    ]
    print(f"\n  {'GB/s':<10}{'cudamem':>9}{'plain driver copy':>20}")
    for name, ours, plain in rows:
        fast, slow = (_rate(copy, raw.stream, host.nbytes) for copy in (ours, plain))
        print(f"  {name:<10}{fast:>9.1f}{slow:>20.1f}   {fast / slow:.1f}x")


def run(path: str | None) -> int:
    """Run the demo on a .npy file, or on random numbers."""
    array = None if path is None else _load(path)
    try:
        cm.device_count()
    except cm.DriverNotFoundError:
        print("No GPU was found, so this runs on the simulator.")
        os.environ["CUDAMEM_DRIVER"] = "sim"
    simulated = cm.testing.is_simulated()
    if array is None:
        array = np.random.default_rng(0).random((2048 if simulated else 65536, 2048), np.float32)
    print(f"{cm.Device().name}: {array.shape} {array.dtype}, {format_size(array.nbytes)}")

    buf = cm.DeviceBuffer.from_host(array)
    raw = buf.reshape(-1).view("uint8")
    _check("allocate, upload and download", _same(buf.to_host(), array))
    if not simulated and array.size:
        _hand_over(raw)
    raw.fill(0x5A)
    _check("fill", bool((raw.to_host() == 0x5A).all()))

    if simulated:
        print("The simulator runs no kernels and has no speed, so there are no rates to print.")
    elif array.size:
        _print_rates(raw, _as_bytes(array))
    print(f"\n{cm.get_pool().report()}")
    return 0
