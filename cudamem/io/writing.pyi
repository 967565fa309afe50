from collections.abc import Callable, Iterable, Mapping
from typing import Any, final

from numpy.typing import NDArray
from typing_extensions import Self

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.pinned import PinnedHostBuffer
from cudamem.io.gpu_views import GpuView
from cudamem.runtime.stream import Stream

PIECE_BYTES: int
WRITERS: int

@final
class ReadAccess:
    def __new__(
        cls, buffers: Iterable[DeviceBuffer], stream: Stream, scratch: DeviceBuffer | None = None
    ) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...

def scratch_bytes() -> int: ...
def unforked_pinned(nbytes: int) -> PinnedHostBuffer: ...
def packed_copy(array: NDArray[Any]) -> NDArray[Any]: ...
def write_arrays(
    arrays: Iterable[NDArray[Any] | GpuView],
    descriptor: int,
    in_order: bool,
    poll: Callable[[], object] | None = None,
    scratch: Mapping[int, DeviceBuffer] | None = None,
) -> None: ...
