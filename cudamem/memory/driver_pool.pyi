from enum import Enum
from typing import Literal, SupportsIndex

from typing_extensions import Self, disjoint_base

from cudamem.memory.access import Location, LocationLike
from cudamem.memory.enums import HandleType
from cudamem.memory.pool import MemPool
from cudamem.memory.pool_base import _Size
from cudamem.runtime.device import _DeviceLike, _Handle

@disjoint_base
class DriverMemPool(MemPool):
    def __init__(
        self,
        device: _DeviceLike = None,
        *,
        max_size: _Size | None = None,
        initial_size: _Size = 0,
        release_threshold: _Size | None = None,
        location: LocationLike | None = None,
        handle_type: SupportsIndex | Enum | str | None = None,
        usage: SupportsIndex = 0,
        backing: Literal["auto"] = "auto",
        debug: Literal[False] = False,
    ) -> None: ...
    @classmethod
    def default(cls, device: _DeviceLike = None) -> Self: ...
    @classmethod
    def borrow(
        cls, handle: _Handle, owner: object = None, *, device: _DeviceLike = None
    ) -> Self: ...
    @property
    def handle(self) -> int: ...
    @property
    def location(self) -> Location | None: ...
    @property
    def handle_type(self) -> HandleType | None: ...
    def attribute(self, attribute: SupportsIndex | Enum | str) -> int: ...
    def set_attribute(self, attribute: SupportsIndex | Enum | str, value: _Size | None) -> None: ...
