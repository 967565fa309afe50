"""`cudamem info`."""

import platform
from importlib.util import find_spec

import numpy as np

import cudamem as cm
from cudamem.adapters import registry
from cudamem.runtime import host
from cudamem.runtime.options import format_size
from cudamem.runtime.properties import runtime_version

_FEATURES = {
    "virtual memory": cm.DeviceAttribute.VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    "host registration": cm.DeviceAttribute.HOST_REGISTER_SUPPORTED,
    "read-only registration": cm.DeviceAttribute.READ_ONLY_HOST_REGISTER_SUPPORTED,
    "mapped host memory": cm.DeviceAttribute.CAN_MAP_HOST_MEMORY,
    "managed memory": cm.DeviceAttribute.MANAGED_MEMORY,
    "driver pools": cm.DeviceAttribute.MEMORY_POOLS_SUPPORTED,
    "interprocess events": cm.DeviceAttribute.IPC_EVENT_SUPPORTED,
    "GPUDirect RDMA": cm.DeviceAttribute.GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
}


def _version(number: int) -> str:
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def _describe(device: cm.Device) -> None:
    major, minor = device.compute_capability
    print(f"Device {device.ordinal}: {device.name}, compute capability {major}.{minor}")
    try:
        free = format_size(device.memory_info()[0])
    except cm.CudaError as error:  # as when another process has it to itself
        free = f"unknown ({error.name})"
    print(f"  memory: {free} free of {format_size(device.total_memory)}")
    properties = device.properties()
    print(
        f"  {properties.multiprocessor_count} multiprocessors, "
        f"{format_size(properties.l2_cache_size)} of L2 cache, "
        f"{properties.async_engine_count} copy engines"
    )
    for title, wanted in (("supports", True), ("lacks", False)):
        names = [name for name, key in _FEATURES.items() if bool(device.attribute(key)) == wanted]
        if names:
            print(f"  {title}: {', '.join(names)}")


def _describe_routing() -> None:
    if not registry.copies_are_allowed():
        print("Host copies: left alone, since CUDAMEM_NO_COPIES is set")
    elif host.copy_threads() < 2:
        print("Host copies: left alone, since there is only one thread for copies")
    else:
        for name, obstacle in registry.copy_obstacles().items():
            print(f"Host copies of {name}: {f'left alone; {obstacle}' if obstacle else 'routed'}")


def run() -> int:
    """Print what cudamem finds on this machine. Having no GPU is a finding, not a failure."""
    print(f"cudamem {cm.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    print(
        f"Host: {host.usable_cpus()} CPUs, {host.copy_threads()} for copies; "
        f"{format_size(host.usable_memory())} of memory"
    )
    libraries = [name for name in ("cupy", "numba", "torch", "jax") if find_spec(name)]
    print(f"Libraries: {', '.join(libraries) or 'none of CuPy, Numba, PyTorch and JAX'}")
    try:
        version = cm.driver_version()
    except cm.DriverNotFoundError as error:
        print(f"Driver: none. {error}")
        return 0
    simulated = " (simulator)" if cm.testing.is_simulated() else ""
    print(f"Driver: {_version(version)}{simulated}")
    print(f"Runtime: {_version(runtime_version())}")
    for ordinal in range(cm.device_count()):
        _describe(cm.Device(ordinal))
    _describe_routing()
    return 0
