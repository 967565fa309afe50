"""The process's pool of pinned host memory."""

from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.driver.guards cimport ScopeGuard
from cudamem.driver.loader cimport require_driver
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport SHARED_SLABS, SLABS, UNFORKED_SLABS, Allocation
from cudamem.memory.allocator.arena cimport (
    Request,
    Shortage,
    allocate_cached,
    free_after,
    free_after_all,
    hold_outside,
)
from cudamem.memory.allocator.blocks cimport Arena, Block
from cudamem.memory.allocator.trimming cimport arena_new
from cudamem.memory.pool_base cimport lock_holding_gil
from cudamem.memory.reclaim cimport allocate_or_reclaim
from cudamem.runtime.device cimport any_device, notice_resets
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.registry cimport SyncPoint, SyncSet, check_for_reset
from cudamem.runtime.sync.release_queue cimport Release
from cudamem.runtime.units cimport SMALL_PAGE, round_up

from cudamem.runtime.host import usable_memory

cdef PinnedPool _pool = None


cdef struct Reservation:
    Arena* arena
    uint64_t nbytes


cdef CUresult _reserve(void* state, Shortage* shortage) noexcept nogil:
    return hold_outside((<Reservation*>state).arena, (<Reservation*>state).nbytes, shortage)


cdef class PinnedPool(Pool):
    """The cache behind PinnedHostBuffer. There is one, from `pinned_pool()`.

    Pinned memory cannot be swapped out, so `max_size` starts at three quarters of the RAM.
    """

    def __init__(self, *args, **kwargs):
        raise TypeError("there is one pinned pool; get it from cudamem.pinned_pool()")

    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1:
        # No timeline: the host writes at once, so only memory whose work has finished will do.
        cdef Request request = Request(allocation.nbytes, NULL, NULL, SLABS, 0)
        if allocation.backing in (SHARED_SLABS, UNFORKED_SLABS):  # every block suits direct I/O
            request.backing = allocation.backing
            request.nbytes = round_up(request.nbytes, SMALL_PAGE)
        cdef Block* block = allocate_cached(self._arena, &request)
        if block == NULL:
            request.context = any_device().context
            block = self.take_block(&request)
        allocation.block, allocation.address = block, block.address
        return 0

    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users):
        free_after_all(self._arena, <Block*>allocation.block, users)
        return None

    cdef bint free_at_once(self, Allocation* allocation, SyncPoint last_use) noexcept:
        free_after(self._arena, <Block*>allocation.block, last_use)
        return True

    cdef int count_outside(self, uint64_t nbytes) except -1:
        """Count memory that is pinned some other way against the limit."""
        cdef Reservation wanted = Reservation(self.arena(), nbytes)
        if allocate_or_reclaim(_reserve, &wanted) != CUDA_SUCCESS:
            raise self.shortage(nbytes)
        return 0

    cdef void uncount_outside(self, uint64_t nbytes) noexcept:
        cdef ScopeGuard _lock = lock_holding_gil(self._arena)
        self._arena.held_outside -= nbytes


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
    cdef RuntimeLock _runtime = lock_runtime()
    return the_pinned_pool()
