"""The pinned pool, for code that has no buffers. Only binding needs the GIL."""

from cudamem.driver.cuda cimport CUDA_ERROR_NOT_INITIALIZED, CUDA_ERROR_NOT_READY, CUDA_SUCCESS
from cudamem.driver.guards cimport LightLock, ScopeGuard, locked
from cudamem.driver.loader cimport forked
from cudamem.memory.allocator.allocation cimport SHARED_SLABS
from cudamem.memory.allocator.arena cimport (
    Request,
    Shortage,
    allocate,
    allocate_cached,
    free_after_all,
)
from cudamem.memory.allocator.trimming cimport arena_release
from cudamem.memory.pinned cimport the_pinned_pool
from cudamem.memory.reclaim cimport allocate_or_reclaim_natively
from cudamem.runtime.units cimport SMALL_PAGE, round_up


cdef cppclass Binding:
    LightLock lock
    Arena* arena  # holds a reference

cdef struct Wanted:
    Request request
    PinnedBlock* found

cdef Binding* _binding = new Binding()


cdef int bind_pinned() except -1:
    """A reset replaces the pool, so clients call this whenever they bind."""
    cdef Arena* arena = the_pinned_pool().arena()
    arena.references.fetch_add(1)
    cdef ScopeGuard lock = locked(_binding.lock)
    arena, _binding.arena = _binding.arena, arena
    lock.reset()
    if arena != NULL:
        arena_release(arena)
    return 0


cdef Arena* pinned_arena() noexcept nogil:
    """A new reference."""
    cdef ScopeGuard _lock = locked(_binding.lock)
    _binding.arena.references.fetch_add(1)
    return _binding.arena


cdef CUresult _attempt(void* state, Shortage* shortage) noexcept nogil:
    cdef Wanted* wanted = <Wanted*>state
    return allocate(wanted.found.arena, &wanted.request, &wanted.found.block, shortage)


cdef CUresult allocate_pinned(
    Context* context, uint64_t nbytes, int owner, PinnedBlock* found
) noexcept nogil:
    """Memory that the host may write at once. With no context to pin in, NOT_READY on a miss."""
    cdef uint64_t size = round_up(nbytes, SMALL_PAGE)  # so every block suits direct I/O
    cdef Wanted wanted = Wanted(Request(size, NULL, context, SHARED_SLABS, owner), found)
    cdef CUresult status = CUDA_SUCCESS
    if forked:
        return CUDA_ERROR_NOT_INITIALIZED
    found.arena = pinned_arena()
    found.block = allocate_cached(found.arena, &wanted.request)
    if found.block == NULL:
        status = (CUDA_ERROR_NOT_READY if context == NULL
                  else allocate_or_reclaim_natively(_attempt, &wanted))
    if status != CUDA_SUCCESS:
        arena_release(found.arena)
    return status


cdef void free_pinned(PinnedBlock freed, SyncSet* users) noexcept nogil:
    free_after_all(freed.arena, freed.block, users)
    arena_release(freed.arena)
