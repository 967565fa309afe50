from typing import final

from typing_extensions import Self

from cudamem.memory.pool import MemPool

@final
class PoolScope:
    def __new__(cls, pool: MemPool) -> Self: ...
    @property
    def pool(self) -> MemPool | None: ...
    def close(self) -> None: ...

def current_scope(ordinal: int) -> PoolScope | None: ...
