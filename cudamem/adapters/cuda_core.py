"""A memory resource for cuda.core.

cuda.core gives each thread its own Device objects, so `install` reaches the calling thread only.
Another thread calls it too, or allocates from a `PoolResource`.
"""

from typing import Any

from cuda.core import Buffer, Device, MemoryResource
from cuda.core._utils.cuda_utils import CUDAError

from cudamem.adapters.client import ClientMemory, client
from cudamem.driver.errors import OutOfMemoryError
from cudamem.driver.loader import device_count
from cudamem.memory.pool import MemPool

_client = client("cuda.core")
_former: list[tuple[Any, Any]] = []  # a Device, and the resource that it had


class PoolResource(MemoryResource):  # type: ignore[misc]
    """Stream-ordered memory from cudamem's pool on the device with this ordinal."""

    is_device_accessible = True
    is_host_accessible = False
    is_managed = False

    def __init__(self, device_id: int) -> None:
        self._device_id = Device(device_id).device_id
        self._live: dict[int, ClientMemory] = {}

    @property
    def device_id(self) -> int:
        """The device's ordinal."""
        return int(self._device_id)

    def allocate(self, size: int, *, stream: Any) -> Any:
        """Return a Buffer of `size` bytes, usable in the order of a Stream or GraphBuilder."""
        try:
            allocation = _client.allocate(size, self._handle(stream), self._device_id)
        except OutOfMemoryError as error:
            raise CUDAError(f"{error.name}: {error}") from error
        buffer = Buffer.from_handle(allocation.ptr, size, mr=self, stream=stream)
        if allocation.ptr:
            self._live[allocation.ptr] = allocation
        return buffer

    def deallocate(self, ptr: Any, size: int, *, stream: Any) -> None:
        """Free memory, to be reused after the work on `stream` and on the one it was made on."""
        address = int(ptr)
        if not address:
            return
        if address not in self._live:
            raise ValueError(f"{address:#x} is not a live allocation of this resource")
        handle = self._handle(stream)
        allocation = self._live.pop(address)
        try:
            allocation.record_stream(handle)
        finally:  # as when the stream's capture has failed
            allocation.free()

    @staticmethod
    def _handle(stream: Any) -> int:
        if not hasattr(stream, "__cuda_stream__"):
            raise TypeError(f"stream must be a Stream or GraphBuilder, not {type(stream).__name__}")
        return int(stream.__cuda_stream__()[1])


def install(pool: MemPool | None) -> None:
    """Make this thread's `Device.allocate` use `pool`, or the default pools."""
    _client.use(pool)
    for device in map(Device, range(device_count())):
        if not isinstance(device.memory_resource, PoolResource):
            _former.append((device, device.memory_resource))
            device.memory_resource = PoolResource(device.device_id)


def uninstall() -> None:
    """Give the devices of every thread back the resources that they had."""
    while _former:
        device, resource = _former.pop()
        device.memory_resource = resource
    _client.use(None)
