import sys
from typing import Any

from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self

from cudamem.buffers.base import Buffer, _Shape
from cudamem.buffers.flags import HostFlags
from cudamem.runtime.stream import _StreamLike

class PinnedHostBuffer(Buffer):
    def __init__(
        self,
        shape: _Shape,
        dtype: DTypeLike = "uint8",
        *,
        portable: bool = True,
        mapped: bool = False,
        write_combined: bool = False,
    ) -> None: ...
    @classmethod
    def zeros(
        cls,
        shape: _Shape,
        dtype: DTypeLike = "uint8",
        *,
        portable: bool = True,
        mapped: bool = False,
        write_combined: bool = False,
    ) -> Self: ...
    @classmethod
    def from_host(
        cls,
        array: object,
        *,
        portable: bool = True,
        mapped: bool = False,
        write_combined: bool = False,
    ) -> Self: ...
    @classmethod
    def register(
        cls,
        array: object,
        *,
        read_only: bool = False,
        mapped: bool = False,
        io_memory: bool = False,
    ) -> Self: ...
    @property
    def flags(self) -> HostFlags: ...
    @property
    def device_ptr(self) -> int: ...
    def wait(self) -> None: ...
    def numpy(self) -> NDArray[Any]: ...
    def copy(self) -> Self: ...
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
    def __copy__(self) -> Self: ...
    def __reduce__(self) -> tuple[Any, ...]: ...
    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[Any]: ...
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...
        def __release_buffer__(self, buffer: memoryview, /) -> None: ...
