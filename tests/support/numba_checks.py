"""Uses the arrays of each `cuda` package that it is given, and prints what it saw as JSON.

Only with `--install` does it ask for cudamem, so that it can be run with and without.
"""

import gc
import json
import sys
from importlib import import_module

import numpy as np

import cudamem as cm

if not hasattr(np, "row_stack"):  # Numba-CUDA 0.30 needs it, and NumPy 2.5 dropped it
    np.row_stack = np.vstack

DATA = np.arange(1000, dtype="float32")


def load(package):
    cuda = import_module(package)
    driver = cuda.cudadrv.driver
    if cm.testing.is_simulated() and getattr(driver, "USE_NV_BINDING", True):
        # They open a context through cuda.core, which needs more than the simulator has.
        def get_primary_context(device):
            if device.primary_context is None:
                handle = driver.driver.cuDevicePrimaryCtxRetain(device.id)
                device.primary_context = driver.Context(device, handle)
            return device.primary_context

        driver.Device.get_primary_context = get_primary_context
    return cuda


def pooled():
    gc.collect()
    return cm.get_pool().stats().by_owner.get("numba", 0)


def use_arrays(cuda):
    view = cuda.to_device(DATA)[10:][10:]
    copy = cuda.device_array_like(DATA)
    copy.copy_to_device(DATA + 1)
    values = {"view": view.copy_to_host()[:3].tolist(), "copy": float(copy.copy_to_host().sum())}
    try:
        cuda.device_array(2**50, "u1")
    except cuda.cudadrv.driver.CudaAPIError as error:
        values["error"] = int(error.code)
    return values, [view, copy]


def use_a_kernel(cuda):
    @cuda.jit
    def kernel(out, source):
        index = cuda.grid(1)
        if index < out.size:
            out[index] = source[index] + 1

    stream = cuda.stream()
    array = cuda.to_device(DATA, stream=stream)
    for _ in range(20):
        out = cuda.device_array_like(DATA, stream=stream)
        kernel[8, 128, stream](out, array)
        array = out  # drops the source under its kernel
    stream.synchronize()
    return bool((array.copy_to_host() == DATA + 20).all())


def main(packages, install):
    modules = {package: load(package) for package in packages}
    early = [cuda.to_device(DATA) for cuda in modules.values() if install]
    adapters = [import_module(f"cudamem.adapters.{name.partition('.')[0]}") for name in packages]
    for adapter in adapters if install else ():
        adapter.install(None)

    values, kept, used = {}, [], []
    for package, cuda in modules.items():
        values[package], arrays = use_arrays(cuda)
        if not cm.testing.is_simulated():
            values[package]["kernel"] = use_a_kernel(cuda)
        kept += arrays
        used.append(pooled())
    del kept, arrays
    used.append(pooled())

    for adapter, cuda in zip(adapters if install else (), modules.values(), strict=False):
        adapter.uninstall()
        early.append(cuda.to_device(DATA))
    assert pooled() == 0 and all((array.copy_to_host() == DATA).all() for array in early)
    print(json.dumps({"values": values, "used": used}))


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--install"], "--install" in sys.argv)
