"""The process's pool of pinned host memory."""

from cudamem.driver.loader cimport require_driver
from cudamem.memory.allocator.arena cimport Request, allocate_cached
from cudamem.memory.allocator.blocks cimport SLABS, Arena
from cudamem.memory.allocator.trimming cimport arena_new
from cudamem.runtime.device cimport any_device, notice_resets
from cudamem.runtime.sync.registry cimport check_for_reset
from cudamem.runtime.sync.release_queue cimport WAIT, release_due

from cudamem.runtime.host import usable_memory

cdef PinnedPool _pool = None


cdef inline bint _has_room(Arena* arena, uint64_t nbytes) noexcept:
    return arena.reserved + arena.held_outside + nbytes <= arena.max_size


cdef class PinnedPool(Pool):
    """The cache behind PinnedHostBuffer. There is one, from `pinned_pool()`.

    Pinned memory cannot be swapped out, so `max_size` starts at three quarters of the RAM.
    """

    def __init__(self, *args, **kwargs):
        raise TypeError("there is one pinned pool; get it from cudamem.pinned_pool()")

    cdef Block* take(self, uint64_t nbytes) except NULL:
        # No timeline: the host writes at once, so only memory whose work has finished will do.
        cdef Request request = Request(nbytes, NULL, NULL, SLABS, 0)
        cdef Block* block = allocate_cached(self._arena, &request)
        if block != NULL:
            return block
        request.context = any_device().context
        return self.take_slowly(&request)

    cdef int count_outside(self, long long nbytes) except -1:
        """Count memory pinned some other way against the limit; a negative size uncounts it."""
        cdef Arena* arena = self._arena
        if nbytes > 0 and not _has_room(arena, nbytes):
            release_due(WAIT)
            self.shrink(0, True)
        self.lock()
        cdef bint fits = nbytes < 0 or _has_room(arena, nbytes)
        arena.held_outside += nbytes * fits
        arena.lock.unlock()
        if not fits:
            raise self.shortage(nbytes)
        return 0


cdef PinnedPool the_pinned_pool():
    global _pool
    cdef PinnedPool pool
    require_driver()
    if check_for_reset:
        notice_resets()
    if _pool is None or _pool._arena.lost_to_reset:
        former = _pool
        pool = PinnedPool.__new__(PinnedPool)
        pool._arena = arena_new(NULL)
        pool._arena.max_size = usable_memory() // 4 * 3 if _pool is None else _pool._arena.max_size
        pool._arena.held_outside = 0 if _pool is None else _pool._arena.held_outside
        pool._open = True
        if _pool is former:  # unless another thread got here first
            _pool = pool
    return _pool


def pinned_pool():
    """Return the pool that pinned host buffers come from."""
    return the_pinned_pool()
