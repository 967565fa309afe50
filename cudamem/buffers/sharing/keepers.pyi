from collections.abc import Callable
from typing import Any, final

from numpy.typing import DTypeLike
from typing_extensions import Self

from cudamem.buffers.base import _Shape
from cudamem.buffers.device import DeviceBuffer
from cudamem.runtime.stream import Stream, _StreamLike

@final
class Keeper:
    def __new__(
        cls, held: object, release: Callable[[], None] | None = None, stalls: bool = False
    ) -> Self: ...
    @property
    def held(self) -> Any: ...

def release_finished() -> None: ...
def stream_for(ordinal: int, stream: _StreamLike | None) -> Stream: ...
def borrow(
    keeper: Keeper, address: int, shape: _Shape, dtype: DTypeLike, stream: Stream
) -> DeviceBuffer: ...
