"""The stored form of a buffer. Pickles name `restore` by this module's path, so both must stay."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cudamem.buffers.flags import HostFlags
from cudamem.driver.loader import device_count

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Each kind is stored in the first format that had it, so that the most releases can load it.
VERSION = 1
MANAGED_VERSION = 2


def reduce_buffer(kind: str, array: NDArray[Any], readonly: bool, detail: int) -> tuple[Any, ...]:
    """Return a buffer's `__reduce__`. `detail` is the device's ordinal, or the HostFlags."""
    return restore, (VERSION, kind, array, readonly, detail)


def reduce_managed(
    array: NDArray[Any], readonly: bool, ordinal: int, attach: int
) -> tuple[Any, ...]:
    """Return a ManagedBuffer's `__reduce__`."""
    return restore, (MANAGED_VERSION, "managed", array, readonly, ordinal, attach)


def restore(version: int, *fields: Any) -> Any:
    """Rebuild a buffer: on the device that it was on if this process has it, else the default."""
    if version not in (VERSION, MANAGED_VERSION):
        raise ValueError(f"this buffer was pickled in format {version}; it needs a newer cudamem")
    kind, array, readonly, detail, *more = fields
    # The classes import this module.
    from cudamem.buffers.device import DeviceBuffer
    from cudamem.buffers.managed import ManagedBuffer
    from cudamem.buffers.pinned import PinnedHostBuffer

    buf: DeviceBuffer | PinnedHostBuffer
    device = detail if detail < device_count() else None
    if kind == "device":
        buf = DeviceBuffer.from_host(array, device=device)
    elif kind == "managed":
        buf = ManagedBuffer.from_host(array, attach=more[0], device=device)
    else:
        flags = HostFlags(detail)
        buf = PinnedHostBuffer.from_host(
            array,
            portable=HostFlags.PORTABLE in flags,
            mapped=HostFlags.MAPPED in flags,
            write_combined=HostFlags.WRITE_COMBINED in flags,
        )
    return buf.as_readonly() if readonly else buf
