"""Numba's memory manager, by `install` or `NUMBA_CUDA_MEMORY_MANAGER=cudamem.adapters.numba`.

Numba names no stream and drops arrays while kernels run, so a block is reused only after all work
that preceded its free. Each is a whole slab, as IPC handles need. Pinned, mapped and managed
arrays stay with Numba's own code.
"""

from typing import Any

from numba.cuda.cudadrv import driver

from cudamem.adapters.client import SLABS, UNKNOWN_STREAMS, client
from cudamem.driver.errors import OutOfMemoryError
from cudamem.memory.pool import MemPool
from cudamem.runtime.device import Device

# Numba-CUDA calls the driver through cuda-python, and Numba's built-in target through ctypes.
if getattr(driver, "USE_NV_BINDING", True):
    from cuda.bindings.driver import CUdeviceptr as _Address
    from cuda.bindings.driver import CUresult as _Status
else:
    from numba.cuda.cudadrv import enums as _Status
    from numba.cuda.cudadrv.drvapi import cu_device_ptr as _Address

_client = client("numba", UNKNOWN_STREAMS | SLABS)
_former: type | None = None


class _Pointer(driver.MemoryPointer):  # type: ignore[misc]
    """Its memory is freed with its last view."""

    def __init__(self, context: Any, device: int, size: int) -> None:
        self._memory = _client.allocate(max(size, 1), 0, device)
        super().__init__(context, _Address(self._memory.ptr), size)

    def free(self) -> None:
        self._memory.free()

    def own(self) -> Any:
        # Numba's refers to this weakly, counting on a manager that lists every allocation.
        return driver.OwnedPointer(self)


class MemoryManager(driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """The EMM plugin for one of Numba's contexts.

    `reset` and `defer_cleanup` are inherited, and concern host and managed memory. A device array
    stays valid until it is dropped, since after a reset it could else write to another library's
    block; and dropping one never waits, so there is nothing to defer.
    """

    interface_version = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._device = -1 if self.context is None else int(self.context.device.id)

    def initialize(self) -> None:
        """Let Numba batch its host frees, as it does by itself. It calls this all the time."""
        if not self.deallocations.memory_capacity:
            # A new manager may follow cuda.close(), which this also makes cudamem notice.
            self.deallocations.memory_capacity = Device(self._device).total_memory

    def memalloc(self, size: int) -> Any:
        """Return a MemoryPointer to `size` bytes, usable on any stream."""
        try:
            return _Pointer(self.context, self._device, size)
        except OutOfMemoryError:
            self.deallocations.clear()
        try:
            return _Pointer(self.context, self._device, size)
        except OutOfMemoryError as error:
            raise driver.CudaAPIError(_Status.CUDA_ERROR_OUT_OF_MEMORY, str(error)) from error

    def get_memory_info(self) -> Any:
        """Return the bytes left to allocate, with the pool's cache and limit, and the device's."""
        pool = _client.pool(self._device)
        stats = pool.stats()
        free, total = pool.device.memory_info()
        free += stats.cached
        if pool.max_size is not None:
            free = min(free, max(pool.max_size - stats.used_current, 0))
        return driver.MemoryInfo(free=free, total=total)


_numba_memory_manager = MemoryManager


def _switch_to(kind: type) -> None:
    driver.set_memory_manager(kind)
    # That reaches only the contexts to come.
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


def install(pool: MemPool | None) -> None:
    """Make Numba allocate from `pool`, or from the default pools, even if it is in use already."""
    global _former
    driver._ensure_memory_manager()
    if driver._memory_manager is not MemoryManager:
        _former = driver._memory_manager
    _client.use(pool)
    _switch_to(MemoryManager)


def uninstall() -> None:
    """Give Numba back the manager that it had, or else its own."""
    if driver._memory_manager is MemoryManager:
        _switch_to(_former or driver.NumbaCUDAMemoryManager)
    _client.use(None)
