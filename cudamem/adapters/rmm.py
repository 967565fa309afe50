"""A memory resource for RMM, and so for cuDF. Each call takes the GIL.

`rmm.reinitialize` replaces it, like any other resource.
"""

import ctypes
from contextlib import suppress
from functools import cache
from typing import Any

from rmm import mr

from cudamem.adapters.client import ClientMemory, client
from cudamem.driver.errors import CudaError
from cudamem.driver.loader import device_count
from cudamem.memory.pool import MemPool

_client = client("rmm")
_former: dict[int, Any] = {}


@cache
def resource(device: int, /) -> Any:
    """Return the RMM resource for cudamem's pool on the device with this ordinal."""
    live: dict[int, ClientMemory] = {}

    def allocate(size: int, stream: Any) -> int:
        # RMM turns any MemoryError, as ours is, into its own out_of_memory.
        allocation = _client.allocate(size, stream.__cuda_stream__()[1], device)
        if allocation.ptr:
            live[allocation.ptr] = allocation
        return allocation.ptr

    def deallocate(ptr: int, size: int, stream: Any) -> None:
        allocation = live.pop(ptr, None)
        if allocation is not None:
            with suppress(CudaError):  # the caller is a C++ destructor
                allocation.record_stream(stream.__cuda_stream__()[1])
                allocation.free()

    made = mr.CallbackMemoryResource(allocate, deallocate)
    # Buffers in C++ point to the callbacks without owning them, even while Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
    return made


def install(pool: MemPool | None) -> None:
    """Make RMM allocate from `pool`, or from the default pools, on every device."""
    _client.use(pool)
    for device in range(device_count()):
        current = mr.get_per_device_resource(device)
        if current is not resource(device):
            _former[device] = current
            mr.set_per_device_resource(device, resource(device))


def uninstall() -> None:
    """Give each device back the resource that it had."""
    while _former:
        mr.set_per_device_resource(*_former.popitem())
    _client.use(None)
