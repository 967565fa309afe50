from typing import Any, NoReturn, SupportsIndex, final

from _typeshed import HasFileno
from numpy.typing import DTypeLike
from typing_extensions import Self

from cudamem.buffers.base import _Shape
from cudamem.buffers.device import DeviceBuffer
from cudamem.runtime.device import Device, _DeviceLike
from cudamem.runtime.stream import _StreamLike

@final
class ExternalMemory:
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    @staticmethod
    def from_fd(
        fd: SupportsIndex | HasFileno,
        size: SupportsIndex | str,
        *,
        dedicated: bool = False,
        device: _DeviceLike = None,
    ) -> ExternalMemory: ...
    def map(
        self,
        offset: SupportsIndex | str,
        shape: _Shape,
        dtype: DTypeLike = "uint8",
        *,
        stream: _StreamLike | None = None,
    ) -> DeviceBuffer: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> Device: ...
    @property
    def handle(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def __reduce__(self) -> NoReturn: ...
