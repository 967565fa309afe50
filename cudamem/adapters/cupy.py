"""CuPy's default pools, made to act on cudamem's.

Programs keep references to those two objects, so installing changes their class and does not
replace them. CuPy's own pool lives on inside each. It holds the arrays from before, and the limit,
which CuPy thus parses and checks by itself.
"""

import gc
from typing import Any

import cupy
from cupy import cuda

from cudamem.adapters import cupy_copies, cupy_memory
from cudamem.adapters.client import client
from cudamem.adapters.cupy_memory import Usage, device_usage, pinned_usage, set_class
from cudamem.memory.pinned import pinned_pool
from cudamem.memory.pool import MemPool

_UNLIMITED = 2**64 - 1

route_copies, copy_obstacle = cupy_copies.route_copies, cupy_copies.obstacle

_client = client("cupy")
_former_allocator: Any = None  # None unless installed


class PooledMemory(cuda.UnownedMemory):  # type: ignore[misc]
    """An array's `data.mem`."""

    __slots__ = ()
    identity = "Memory"  # CuPy's word for plain device memory

    def free(self) -> None:
        """Give the memory back to the pool now."""
        self.ptr = 0  # type: ignore[misc]
        self._owner.free()


class MemoryPool(cuda.MemoryPool):  # type: ignore[misc]
    """The class of CuPy's default pool while cudamem is installed. Figures count only CuPy."""

    __slots__ = ()
    malloc = cupy_memory.malloc

    def used_bytes(self) -> int:
        """Return the bytes in CuPy's arrays on the current device."""
        return int(super().used_bytes()) + device_usage()[0].used

    def free_bytes(self) -> int:
        """Return the bytes that CuPy has freed, and that are still cached."""
        usage, pool = device_usage()
        return int(super().free_bytes()) + usage.free_bytes(pool)

    def total_bytes(self) -> int:
        """Return the sum of the used and the free bytes."""
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        """Count the free blocks. All that cudamem has cached counts as one."""
        usage, pool = device_usage()
        return int(super().n_free_blocks()) + bool(usage.free_bytes(pool))

    def free_all_blocks(self, stream: Any = None) -> None:
        """Return cached memory to the driver. cudamem returns that of every stream."""
        super().free_all_blocks(stream)
        usage, pool = device_usage()
        usage.empty_cache(pool)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Limit CuPy's memory on the current device."""
        super().set_limit(size, fraction)
        cupy_memory.forget_limits()

    def _make_room(self, usage: Usage, size: int) -> None:
        """Raise unless the limit allows `size` bytes more, after what CuPy would free for them."""
        limit = self.get_limit()
        if not limit:
            usage.room = _UNLIMITED
            return
        if size <= limit < self.total_bytes() + size:
            self.free_all_blocks()
            if limit < self.total_bytes() + size:
                gc.collect()
                self.free_all_blocks()
        usage.room = max(limit - super().total_bytes(), 0)
        if usage.used + size > usage.room:
            raise cuda.memory.OutOfMemoryError(size, self.total_bytes(), limit)


class PinnedMemoryPool(cuda.PinnedMemoryPool):  # type: ignore[misc]
    """The class of CuPy's default pinned pool while cudamem is installed."""

    __slots__ = ()

    def malloc(self, size: int) -> Any:
        """Return a PinnedMemoryPointer to `size` bytes."""
        if not isinstance(self, PinnedMemoryPool):  # the program kept this method past `uninstall`
            return self.malloc(size)
        return cupy_memory.malloc_pinned(size)

    def n_free_blocks(self) -> int:
        """Count the free blocks. All that cudamem has cached counts as one."""
        return int(super().n_free_blocks()) + bool(pinned_usage().free_bytes(pinned_pool()))

    def free_all_blocks(self) -> None:
        """Return cached pinned memory to the driver."""
        super().free_all_blocks()  # which also drops the staging buffers of finished copies
        pinned_usage().empty_cache(pinned_pool())


def install(pool: MemPool | None) -> None:
    """Make CuPy allocate from `pool`, or from the default pools."""
    global _former_allocator
    device, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    allocator = cuda.get_allocator()
    cuda.set_allocator(allocator)  # inside `using_allocator`, raises before anything has changed
    cupy_memory.connect(PooledMemory)
    cupy_memory.forget_limits()
    _client.use(pool)
    set_class(device, MemoryPool)
    set_class(pinned, PinnedMemoryPool)
    cuda.set_allocator(device.malloc)
    cuda.set_pinned_memory_allocator(cupy_memory.malloc_pinned)
    _former_allocator = _former_allocator or allocator


def uninstall() -> None:
    """Give CuPy back the device allocator that it had, and its own default pools."""
    global _former_allocator
    if _former_allocator is None:
        return
    device, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    cuda.set_allocator(_former_allocator)
    set_class(device, cuda.MemoryPool)
    set_class(pinned, cuda.PinnedMemoryPool)
    cuda.set_pinned_memory_allocator(pinned.malloc)
    _former_allocator = None
    _client.use(None)
