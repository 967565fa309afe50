from enum import Enum
from typing import SupportsIndex

from cudamem.buffers.pointers import PointerInfo as PointerInfo
from cudamem.memory.pool_base import _Size
from cudamem.runtime.device import _Handle
from cudamem.runtime.stream import _StreamLike

def pointer_info(ptr: _Handle) -> PointerInfo: ...
def memcpy(
    dst: _Handle,
    src: _Handle,
    nbytes: _Size,
    *,
    kind: SupportsIndex | Enum | str = "default",
    stream: _StreamLike | None = None,
) -> None: ...
def memset(
    ptr: _Handle, byte: SupportsIndex, nbytes: _Size, *, stream: _StreamLike | None = None
) -> None: ...
