from collections.abc import Callable

from cudamem.memory.pool import MemPool
from cudamem.runtime.device import _DeviceLike

default_pool_watchers: list[Callable[[MemPool], None]]

def get_pool(device: _DeviceLike = None) -> MemPool: ...
def set_pool(pool: MemPool) -> None: ...
