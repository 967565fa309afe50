from typing import Any, NoReturn, SupportsIndex

from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self

from cudamem.buffers.base import Buffer, _Shape
from cudamem.ipc.handle import IpcHandle
from cudamem.memory.pool import MemPool
from cudamem.runtime.device import Device, _DeviceLike, _Handle
from cudamem.runtime.stream import Stream, _StreamLike

class DeviceBuffer(Buffer):
    def __init__(
        self,
        shape: _Shape,
        dtype: DTypeLike = "uint8",
        *,
        stream: _StreamLike | None = None,
        pool: MemPool | None = None,
        device: _DeviceLike = None,
    ) -> None: ...
    @classmethod
    def zeros(
        cls,
        shape: _Shape,
        dtype: DTypeLike = "uint8",
        *,
        stream: _StreamLike | None = None,
        pool: MemPool | None = None,
        device: _DeviceLike = None,
    ) -> Self: ...
    @classmethod
    def full(
        cls,
        shape: _Shape,
        value: object,
        dtype: DTypeLike | None = None,
        *,
        stream: _StreamLike | None = None,
        pool: MemPool | None = None,
        device: _DeviceLike = None,
    ) -> Self: ...
    @classmethod
    def from_host(
        cls,
        array: object,
        *,
        stream: _StreamLike | None = None,
        pool: MemPool | None = None,
        device: _DeviceLike = None,
    ) -> Self: ...
    @classmethod
    def from_host_async(
        cls,
        array: object,
        *,
        stream: _StreamLike | None = None,
        pool: MemPool | None = None,
        device: _DeviceLike = None,
    ) -> Self: ...
    @classmethod
    def unpooled(
        cls,
        shape: _Shape,
        dtype: DTypeLike = "uint8",
        *,
        stream: _StreamLike | None = None,
        device: _DeviceLike = None,
    ) -> Self: ...
    @classmethod
    def from_ptr(
        cls,
        ptr: _Handle,
        shape: _Shape,
        dtype: DTypeLike = "uint8",
        *,
        owner: object = None,
        stream: _StreamLike | None = None,
        device: _DeviceLike = None,
    ) -> Self: ...
    @classmethod
    def adopt(
        cls,
        ptr: _Handle,
        shape: _Shape,
        dtype: DTypeLike = "uint8",
        *,
        stream: _StreamLike | None = None,
        device: _DeviceLike = None,
    ) -> Self: ...
    def detach(self) -> int: ...
    @property
    def device(self) -> Device: ...
    @property
    def stream(self) -> Stream: ...
    @property
    def pool(self) -> MemPool | None: ...
    def copy_from(self, src: object, stream: _StreamLike | None = None) -> None: ...
    def copy_to(self, dst: object, stream: _StreamLike | None = None) -> None: ...
    def copy_from_async(self, src: object, stream: _StreamLike | None = None) -> None: ...
    def copy_to_async(self, dst: object, stream: _StreamLike | None = None) -> None: ...
    def to_host(self, pinned: bool = False, stream: _StreamLike | None = None) -> NDArray[Any]: ...
    def copy(self, stream: _StreamLike | None = None) -> Self: ...
    def fill(self, value: object, stream: _StreamLike | None = None) -> None: ...
    def memset(self, byte: SupportsIndex, stream: _StreamLike | None = None) -> None: ...
    def zero(self, stream: _StreamLike | None = None) -> None: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __dlpack__(
        self,
        *,
        stream: int | Any | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def record_stream(self, stream: _StreamLike) -> None: ...
    def close(self, stream: _StreamLike | None = None) -> None: ...
    def ipc_handle(self) -> IpcHandle: ...
    def __copy__(self) -> Self: ...
    def __reduce__(self) -> tuple[Any, ...]: ...
    def __deepcopy__(self, memo: dict[int, Any]) -> Self: ...
    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn: ...

def asbuffer(obj: object, *, stream: _StreamLike | None = None) -> DeviceBuffer: ...
def from_dlpack(obj: object, *, stream: _StreamLike | None = None) -> DeviceBuffer: ...
