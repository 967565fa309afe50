"""The stored form of a buffer. Pickles name `restore` by this module's path, so both must stay."""

from typing import Any

from numpy.typing import NDArray

from cudamem.buffers.flags import HostFlags
from cudamem.driver.loader import device_count

VERSION = 1


def reduce_buffer(kind: str, array: NDArray[Any], readonly: bool, detail: int) -> tuple[Any, ...]:
    """Return a buffer's `__reduce__`. `detail` is the device's ordinal, or the HostFlags."""
    return restore, (VERSION, kind, array, readonly, detail)


def restore(version: int, *fields: Any) -> Any:
    """Rebuild a buffer: on the device that it was on if this process has it, else the default."""
    if version != VERSION:
        raise ValueError(f"this buffer was pickled in format {version}; it needs a newer cudamem")
    kind, array, readonly, detail = fields
    # The classes import this module.
    from cudamem.buffers.device import DeviceBuffer
    from cudamem.buffers.pinned import PinnedHostBuffer

    buf: DeviceBuffer | PinnedHostBuffer
    if kind == "device":
        buf = DeviceBuffer.from_host(array, device=detail if detail < device_count() else None)
    else:
        flags = HostFlags(detail)
        buf = PinnedHostBuffer.from_host(
            array,
            portable=HostFlags.PORTABLE in flags,
            mapped=HostFlags.MAPPED in flags,
            write_combined=HostFlags.WRITE_COMBINED in flags,
        )
    return buf.as_readonly() if readonly else buf
