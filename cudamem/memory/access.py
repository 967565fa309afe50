"""Naming who may reach a pool's memory, and how."""

from dataclasses import dataclass
from enum import IntEnum
from typing import SupportsIndex

from cudamem.runtime.device import Device


class Access(IntEnum):
    """What a device may do with a pool's memory."""

    NONE = 0
    READ = 1
    READ_WRITE = 3


@dataclass(frozen=True)
class Location:
    """A place that can reach memory. Make one with `Location.device`."""

    kind: str
    id: int

    @classmethod
    def device(cls, device: Device | SupportsIndex) -> "Location":
        """Return the location of a Device, or of the device with this ordinal."""
        return cls("device", Device(device).ordinal)


def ordinal_of(location: Location | Device | SupportsIndex) -> int:
    """Return the ordinal of the device that `location` names."""
    if location is None:
        raise TypeError("location must be a Location, a Device or an ordinal, not None")
    if not isinstance(location, Location):
        return Device(location).ordinal
    if location.kind != "device":
        raise ValueError(f"access can be given to devices only, not to {location}")
    return Device(location.id).ordinal
