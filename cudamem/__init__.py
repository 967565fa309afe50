"""A fast GPU memory runtime: allocate, fill, copy and share, safely across streams.

Importing touches no driver. Whatever is not exported here is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

try:
    from cudamem.driver.loader import device_count, driver_version, is_available
except ModuleNotFoundError as _error:
    if _error.name != "cudamem.driver.loader":
        raise
    raise ImportError(
        f"cudamem was imported from its source folder ({__path__[0]}), which holds no compiled "
        "code. Run 'pip install .' in the folder above it, then start Python from another folder. "
        "To work in this one, make the editable install in docs/contributing.md."
    ) from None

from cudamem.buffers.device import DeviceBuffer, asbuffer, from_dlpack
from cudamem.buffers.flags import HostFlags
from cudamem.buffers.pinned import PinnedHostBuffer
from cudamem.driver.errors import (
    CudaError,
    DriverNotFoundError,
    NotSupportedError,
    OutOfMemoryError,
)
from cudamem.memory.access import Access, Location
from cudamem.memory.default_pool import get_pool, set_pool
from cudamem.memory.pinned import pinned_pool
from cudamem.memory.pool import MemPool
from cudamem.memory.stats import PoolStats
from cudamem.memory.use_pool import use_pool
from cudamem.runtime.device import Device
from cudamem.runtime.enums import DeviceAttribute
from cudamem.runtime.event import Event
from cudamem.runtime.stream import Stream

__version__ = "0.2.0"

__all__ = [
    "Access",
    "Advice",
    "Attach",
    "CacheConfig",
    "CaptureMode",
    "CaptureStatus",
    "CompileError",
    "CudaError",
    "Device",
    "DeviceAttribute",
    "DeviceBuffer",
    "DeviceFlags",
    "DeviceProperties",
    "DriverMemPool",
    "DriverNotFoundError",
    "Event",
    "EventIpcHandle",
    "ExternalMemory",
    "Function",
    "FunctionAttribute",
    "Graph",
    "HandleType",
    "HostFlags",
    "IpcHandle",
    "LaunchConfig",
    "Location",
    "ManagedBuffer",
    "MemPool",
    "MemcpyKind",
    "MemoryType",
    "Module",
    "NotSupportedError",
    "OutOfMemoryError",
    "PinnedHostBuffer",
    "PointerInfo",
    "PoolAttribute",
    "PoolStats",
    "Stream",
    "asbuffer",
    "data",
    "device_count",
    "driver_version",
    "from_dlpack",
    "get_include",
    "get_pool",
    "install",
    "is_available",
    "load",
    "memcpy",
    "memset",
    "pinned_pool",
    "pointer_info",
    "runtime_version",
    "save",
    "save_async",
    "set_pool",
    "testing",
    "uninstall",
    "use_pool",
]

if TYPE_CHECKING:
    from cudamem import data, testing
    from cudamem.adapters.registry import get_include, install, uninstall
    from cudamem.buffers.managed import ManagedBuffer
    from cudamem.buffers.raw import PointerInfo, memcpy, memset, pointer_info
    from cudamem.io.loading import load
    from cudamem.io.saving import save, save_async
    from cudamem.ipc.external import ExternalMemory
    from cudamem.ipc.handle import IpcHandle
    from cudamem.kernels.compiler import CompileError
    from cudamem.kernels.config import LaunchConfig
    from cudamem.kernels.enums import CacheConfig, CaptureMode, FunctionAttribute
    from cudamem.kernels.function import Function
    from cudamem.kernels.graph import Graph
    from cudamem.kernels.module import Module
    from cudamem.memory.driver_pool import DriverMemPool
    from cudamem.memory.enums import (
        Advice,
        Attach,
        HandleType,
        MemcpyKind,
        MemoryType,
        PoolAttribute,
    )
    from cudamem.runtime.enums import CaptureStatus, DeviceFlags
    from cudamem.runtime.event import EventIpcHandle
    from cudamem.runtime.properties import DeviceProperties, runtime_version
else:
    # These are not worth their import time to a program that does not use them.
    _ON_DEMAND = {
        "adapters.registry": ["get_include", "install", "uninstall"],
        "buffers.managed": ["ManagedBuffer"],
        "buffers.raw": ["PointerInfo", "memcpy", "memset", "pointer_info"],
        "cli.notebook": ["load_ipython_extension", "unload_ipython_extension"],
        "ipc.external": ["ExternalMemory"],
        "ipc.handle": ["IpcHandle"],
        "io.loading": ["load"],
        "io.saving": ["save", "save_async"],
        "kernels.compiler": ["CompileError"],
        "kernels.config": ["LaunchConfig"],
        "kernels.enums": ["CacheConfig", "CaptureMode", "FunctionAttribute"],
        "kernels.function": ["Function"],
        "kernels.graph": ["Graph"],
        "kernels.module": ["Module"],
        "memory.driver_pool": ["DriverMemPool"],
        "memory.enums": [
            "Advice", "Attach", "HandleType", "MemcpyKind", "MemoryType", "PoolAttribute",
        ],
        "runtime.enums": ["CaptureStatus", "DeviceFlags"],
        "runtime.event": ["EventIpcHandle"],
        "runtime.properties": ["DeviceProperties", "runtime_version"],
    }  # fmt: skip

    def __getattr__(name: str) -> object:
        if name in ("data", "testing"):
            return import_module(f"cudamem.{name}")
        for module, names in _ON_DEMAND.items():
            if name in names:
                globals()[name] = getattr(import_module(f"cudamem.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'cudamem' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
