"""What names an interprocess event in another process."""

import os
import weakref
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cudamem.driver.loader import device_count
from cudamem.driver.runtime_lock import fork_safe
from cudamem.runtime.device import Device

if TYPE_CHECKING:
    from cudamem.runtime.device import _DeviceLike
    from cudamem.runtime.event import Event

_VERSION = 1
_RAW_BYTES = 64

# The driver refuses to open a handle in the process that made it, so those are looked up here.
_THIS_PROCESS = os.urandom(16)
_exported: "weakref.WeakValueDictionary[int, Event]" = fork_safe(weakref.WeakValueDictionary())
_exports = iter(range(2**63))


class EventIpcHandle:
    """What `Event.ipc_handle` returns: pickle it to another process, and `open` it there.

    The exporter must keep its event open for as long as anybody uses what they opened.
    """

    __module__ = "cudamem"
    _fields: tuple[bytes, str, bytes, int] = (b"", "", b"", -1)  # until it is initialised

    def __init__(self, version: int, *fields: Any) -> None:
        if version != _VERSION:
            raise ValueError(
                f"this event handle has format {version!r}, and this cudamem reads {_VERSION}"
            )
        kinds = tuple(type(field) for field in fields)
        if kinds != (bytes, str, bytes, int) or len(fields[0]) != _RAW_BYTES:
            raise ValueError("this event handle is damaged")
        self._fields = fields
        self._event: Event | None = None  # the exporter's, kept alive

    def open(self, device: "_DeviceLike" = None) -> "Event":
        """Return an Event that is the exporter's. `device` defaults to the GPU that it is on."""
        raw, uuid, process, number = self._fields
        if process != _THIS_PROCESS:
            events = import_module("cudamem.runtime.event")
            place = find_gpu(uuid, "event") if device is None else device
            opened: Event = events.open_exported(raw, place)
            opened._exported = self._fields
            return opened
        event = _exported.get(number)
        if event is None:
            raise ValueError("the Event that this handle was made from is closed")
        if device is not None and Device(device) != event.device:
            raise ValueError(f"in the process that made it, the event stays on {event.device!r}")
        return event._alias()

    def __reduce__(self) -> tuple[Any, ...]:
        return EventIpcHandle, (_VERSION, *self._fields)

    def __eq__(self, other: object) -> bool:
        return (
            self._fields == other._fields if isinstance(other, EventIpcHandle) else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        return f"<EventIpcHandle on GPU {self._fields[1]}>"


def find_gpu(uuid: str, what: str) -> Device:
    """Return the device that another process's `what` is on. Ordinals differ between processes."""
    for ordinal in range(device_count()):
        if Device(ordinal).uuid == uuid:
            return Device(ordinal)
    raise ValueError(
        f"this {what} is on GPU-{uuid}, which this process cannot see; check CUDA_VISIBLE_DEVICES"
    )


def register(event: "Event", raw: bytes) -> tuple[bytes, str, bytes, int]:
    """Return the fields of the handles of an event of ours, whose driver handle is `raw`."""
    number = next(_exports)
    _exported[number] = event
    return raw, event.device.uuid, _THIS_PROCESS, number


def handle_of(event: "Event") -> EventIpcHandle:
    """Return a handle for an event that has been registered or opened."""
    assert event._exported is not None
    handle = EventIpcHandle(_VERSION, *event._exported)
    handle._event = event
    return handle
