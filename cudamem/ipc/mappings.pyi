from collections.abc import Callable
from typing import Any, ClassVar, final

from numpy.typing import DTypeLike
from typing_extensions import Self, disjoint_base

from cudamem.buffers.base import _Shape
from cudamem.buffers.device import DeviceBuffer
from cudamem.ipc.wire import Description
from cudamem.runtime.stream import Stream, _StreamLike

@final
class KeepAlive:
    def __new__(
        cls, held: object, release: Callable[[], None] | None = None, waits_for_device: bool = False
    ) -> Self: ...
    @property
    def held(self) -> Any: ...

def release_finished() -> None: ...
def stream_for(ordinal: int, stream: _StreamLike | None) -> Stream: ...
def borrow(
    keep_alive: KeepAlive, address: int, shape: _Shape, dtype: DTypeLike, stream: Stream
) -> DeviceBuffer: ...
def context_key(ordinal: int) -> int: ...

@disjoint_base
class Mapping:
    def __new__(cls, ordinal: int, hold: object) -> Self: ...
    @property
    def base(self) -> int: ...
    def release(self) -> None: ...

@final
class PageMapping(Mapping):
    waits_for_device: ClassVar[bool]
    def open(self, description: Description, descriptors: list[int], exporter: bytes) -> None: ...
    def mapped_until(self, offset: int) -> int: ...
    def add(self, offset: int, size: int, descriptor: int) -> None: ...

@final
class AllocationMapping(Mapping):
    waits_for_device: ClassVar[bool]
    def open(self, description: Description, descriptors: list[int], exporter: bytes) -> None: ...

@final
class PoolMapping(Mapping):
    waits_for_device: ClassVar[bool]
    def open(self, description: Description, descriptors: list[int], exporter: bytes) -> None: ...
