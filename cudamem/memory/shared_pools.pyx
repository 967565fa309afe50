"""Marking the pools that other libraries may allocate from, and so count as their own."""

from cudamem.driver.guards cimport ScopeGuard
from cudamem.memory.allocator.blocks cimport Arena, RangeVisitor, range_watcher
from cudamem.memory.allocator.observers cimport list_ranges
from cudamem.memory.pool_base cimport lock_holding_gil


cdef int share_pool(Pool pool) except -1:
    cdef Arena* arena = pool.arena()
    if arena.shared.load():
        return 0
    cdef ScopeGuard _lock = lock_holding_gil(arena)
    cdef RangeVisitor visit = range_watcher.load()
    # The watcher will hear when this memory goes, so it must hear that it is there.
    if not arena.shared.exchange(True) and visit != NULL:
        list_ranges(arena, visit, NULL)
    return 0
