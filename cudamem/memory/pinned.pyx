"""The process's pool of pinned host memory."""

from cudamem.driver.loader cimport require_driver
from cudamem.memory.arena cimport Request, allocate_cached
from cudamem.memory.blocks cimport SLABS
from cudamem.memory.reclaim cimport arena_new
from cudamem.runtime.device cimport any_device

from cudamem.runtime.host import usable_memory

cdef PinnedPool _pool = None


cdef class PinnedPool(Pool):
    """The cache behind PinnedHostBuffer. There is one, from `pinned_pool()`.

    Pinned memory cannot be swapped out, so `max_size` starts at three quarters of the RAM.
    """

    def __init__(self):
        raise TypeError("there is one pinned pool; get it from cudamem.pinned_pool()")

    cdef Block* take(self, uint64_t nbytes) except NULL:
        # No timeline: the host writes at once, so only memory whose work has finished will do.
        cdef Request request = Request(nbytes, NULL, NULL, SLABS, 0)
        cdef Block* block = allocate_cached(self._arena, &request)
        if block != NULL:
            return block
        request.context = any_device().context
        return self.take_slowly(&request)


cdef PinnedPool the_pinned_pool():
    global _pool
    cdef PinnedPool pool
    require_driver()
    if _pool is None:
        pool = PinnedPool.__new__(PinnedPool)
        pool._arena = arena_new(NULL)
        pool._arena.max_size = usable_memory() // 4 * 3
        pool._open = True
        if _pool is None:  # unless another thread got here first
            _pool = pool
    return _pool


def pinned_pool():
    """Return the pool that pinned host buffers come from."""
    return the_pinned_pool()
