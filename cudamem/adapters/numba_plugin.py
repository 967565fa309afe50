"""The memory manager for Numba's built-in CUDA target, Numba-CUDA and numba-cuda-mlir.

Each has its own copy of the module `cudadrv.driver`, and accepts only objects of the classes there.
So the classes here are mixins, which `_manager_class` completes for each copy.

Numba names no stream and drops arrays while kernels run, so a block is reused only after all work
that preceded its free. Each is a whole slab, as IPC handles need. Pinned, mapped and managed
arrays stay with Numba's own code.
"""

import functools
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from cudamem.adapters import numba_copies
from cudamem.adapters.client import SLABS, UNKNOWN_STREAMS, client
from cudamem.driver.errors import OutOfMemoryError
from cudamem.memory.pool import MemPool
from cudamem.runtime.device import Device

_client = client("numba", UNKNOWN_STREAMS | SLABS)
_former: dict[ModuleType, type] = {}  # the manager that each driver had before `install`


class _Pointer:
    """A MemoryPointer whose memory is freed with its last view."""

    _driver: Any
    _address_class: Any

    def __init__(self, context: Any, device: int, size: int) -> None:
        self._memory = _client.allocate(max(size, 1), 0, device)
        address = self._address_class(self._memory.ptr)
        self._driver.MemoryPointer.__init__(self, context, address, size)

    def free(self) -> None:
        self._memory.free()

    def own(self) -> Any:
        # Numba's refers to this weakly, counting on a manager that lists every allocation.
        return self._driver.OwnedPointer(self)


class _Manager:
    """The EMM plugin for one of Numba's contexts.

    `reset` and `defer_cleanup` are inherited, and concern host and managed memory. A device array
    stays valid until it is dropped, since after a reset it could else write to another library's
    block; and dropping one never waits, so there is nothing to defer.
    """

    interface_version = 1
    deallocations: Any
    _driver: Any
    _pointer_class: type[_Pointer]
    _out_of_memory: int

    def __init__(self, *, context: Any) -> None:
        self._driver.HostOnlyCUDAMemoryManager.__init__(self, context=context)
        self.context, self._device = context, int(context.device.id)

    def initialize(self) -> None:
        """Let Numba batch its host frees, as it does by itself. It calls this all the time."""
        if not self.deallocations.memory_capacity:
            # A new manager may follow cuda.close(), which this also makes cudamem notice.
            self.deallocations.memory_capacity = Device(self._device).total_memory

    def memalloc(self, size: int) -> Any:
        """Return a MemoryPointer to `size` bytes, usable on any stream."""
        try:
            return self._pointer_class(self.context, self._device, size)
        except OutOfMemoryError:
            self.deallocations.clear()
        try:
            return self._pointer_class(self.context, self._device, size)
        except OutOfMemoryError as error:
            raise self._driver.CudaAPIError(self._out_of_memory, str(error)) from error

    def get_memory_info(self) -> Any:
        """Return the bytes left to allocate, with the pool's cache and limit, and the device's."""
        pool = _client.pool(self._device)
        stats = pool.stats()
        free, total = pool.device.memory_info()
        free += stats.cached
        if pool.max_size is not None:
            free = min(free, max(pool.max_size - stats.used_current, 0))
        return self._driver.MemoryInfo(free=free, total=total)


@functools.cache
def _manager_class(driver: ModuleType) -> type:
    # Numba's built-in target calls the driver through ctypes, and the others through cuda-python.
    if getattr(driver, "USE_NV_BINDING", True):
        bindings = import_module("cuda.bindings.driver")
        address_class, statuses = bindings.CUdeviceptr, bindings.CUresult
    else:
        address_class, statuses = driver.drvapi.cu_device_ptr, driver.enums

    class Pointer(_Pointer, driver.MemoryPointer):  # type: ignore[name-defined, misc]
        _driver = driver
        _address_class = address_class

    class Manager(_Manager, driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager):  # type: ignore[name-defined, misc]
        _driver = driver
        _pointer_class = Pointer
        _out_of_memory = statuses.CUDA_ERROR_OUT_OF_MEMORY

    return Manager


def _driver_of(context_class: type) -> ModuleType:
    return sys.modules[context_class.__module__]


class MemoryManager:
    """The plugin to give to any Numba. Calling it makes the manager that a context needs."""

    interface_version = _Manager.interface_version

    def __new__(cls, *, context: Any) -> Any:
        """Return the manager for `context`. Numba passes None when it only wants the version."""
        if context is None:
            return super().__new__(cls)
        return _manager_class(_driver_of(type(context)))(context=context)


def _switch(driver: ModuleType, plugin: type) -> None:
    driver.set_memory_manager(plugin)
    # That reaches only the contexts to come.
    kind = _manager_class(driver) if plugin is MemoryManager else plugin
    for device in driver.driver.devices.values():
        context = device.primary_context
        if context is None or type(context.memory_manager) is kind:
            continue
        old = context.memory_manager
        managers = context.extras.setdefault(__name__, {})
        managers[type(old)] = old  # its arrays may need it
        new = managers.get(kind) or kind(context=context)
        if all(isinstance(each, driver.HostOnlyCUDAMemoryManager) for each in (old, new)):
            # Frees of the old manager's arrays go on being deferred and flushed.
            new.allocations, new.deallocations = old.allocations, old.deallocations
            old.deallocations.clear()
        context.memory_manager = new  # Numba initializes it before each use


def _find_driver(package: str) -> ModuleType:
    # The module of that name may only re-export the real one.
    return _driver_of(import_module(f"{package}.cudadrv.driver").Context)


def install(package: str, pool: MemPool | None) -> None:
    """Make the Numba whose `cuda` is `package` allocate from cudamem, even if it is in use."""
    driver = _find_driver(package)
    driver._ensure_memory_manager()
    if driver._memory_manager is not MemoryManager:
        _former[driver] = driver._memory_manager
    _former.setdefault(driver, driver.NumbaCUDAMemoryManager)
    _client.use(pool)
    _switch(driver, MemoryManager)


def uninstall(package: str) -> None:
    """Give that Numba back the manager that it had, or else its own."""
    driver = _find_driver(package)
    former = _former.pop(driver, driver.NumbaCUDAMemoryManager)
    if driver._memory_manager is MemoryManager:
        _switch(driver, former)
    if not _former:  # they share the client
        _client.use(None)


def route_copies(package: str, routing: bool) -> None:
    """Start or stop routing that Numba's host copies."""
    numba_copies.route_copies(_find_driver(package), routing)


def copy_obstacle(package: str) -> str | None:
    """Return why that Numba's copies cannot be routed, or None if they can."""
    return numba_copies.obstacle(_find_driver(package))
