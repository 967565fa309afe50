from typing import final

from typing_extensions import Self

from cudamem.memory.pool import MemPool

@final
class PoolScope:
    def __new__(cls, pool: MemPool) -> Self: ...
    def close(self) -> None: ...
