"""Choosing the pool for a block of code."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from cudamem.driver.errors import NotSupportedError
from cudamem.memory.pool import MemPool
from cudamem.memory.pool_scope import PoolScope


def check_pool_for_libraries(pool: MemPool) -> None:
    """Raise unless `pool` is open, and of a kind that other libraries can allocate from."""
    if not isinstance(pool, MemPool):
        raise TypeError(f"pool must be a MemPool, not {type(pool).__name__}")
    pool.stats()  # raises if it is closed
    if pool.backing == "driver":
        raise NotSupportedError("libraries cannot allocate from a DriverMemPool; use a MemPool")


@contextmanager
def use_pool(pool: MemPool) -> Iterator[MemPool]:
    """Within the block, this thread's new memory on the device of `pool` comes from it.

    That covers cudamem's buffers, unless they name a pool, and the arrays of installed libraries.
    Blocks nest. Other threads and other devices are not affected.
    """
    check_pool_for_libraries(pool)
    with closing(PoolScope(pool)):
        yield pool
