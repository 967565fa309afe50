from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUresult
from cudamem.driver.guards cimport ScopeGuard
from cudamem.memory.allocator.blocks cimport Arena, Block, FreeList
from cudamem.memory.allocator.observers cimport observe
from cudamem.runtime.sync.registry cimport Context, SyncSet
from cudamem.runtime.sync.release_queue cimport WaitPolicy

ctypedef Arena* ArenaPointer

cdef Arena* arena_new(Context*) noexcept nogil
cdef void arena_abandon(Arena*) noexcept nogil
cdef void arena_release(Arena*) noexcept nogil
cdef void list_arenas(vector[ArenaPointer]* found) noexcept nogil
cdef ScopeGuard lock_arena(Arena*) noexcept nogil
cdef ScopeGuard unlock_arena(Arena*) noexcept nogil
cdef void accept_contended_frees(Arena*) noexcept nogil
cdef void put_away(Arena*, Block*, SyncSet*) noexcept nogil

cdef uint64_t collect(Arena*, FreeList* skip) noexcept nogil
cdef uint64_t collect_within(Arena*, FreeList* skip, double timeout) noexcept nogil
cdef CUresult wait_for_frees(Arena*) noexcept nogil
cdef void wait_for_unfenceable_frees(Arena*) noexcept nogil
cdef CUresult trim(Arena*, uint64_t target, bint overshoot) noexcept nogil
cdef CUresult trim_without_waiting(Arena*, uint64_t target) noexcept nogil
cdef CUresult trim_on_request(Arena*, uint64_t target, bint overshoot) noexcept nogil
cdef CUresult lock_and_trim(Arena*, uint64_t target, bint overshoot) noexcept nogil
cdef bint any_arena_needs_trimming() noexcept nogil
cdef CUresult trim_arenas(WaitPolicy) noexcept nogil
cdef void stop_arenas_after_reset(Context* dead) noexcept nogil
cdef void empty_arena_caches(Context*, Arena* needy) noexcept nogil


cdef inline uint64_t kept_bytes(Arena* arena) noexcept nogil:
    return min(arena.max_size, arena.release_threshold)


cdef inline void count_free(Arena* arena, Block* block) noexcept nogil:
    if arena.observed:
        observe(arena, block, allocated=False)
    arena.used -= block.requested
    arena.handed_out -= block.size
    arena.used_by_owner[block.owner_id] -= block.requested
    arena.allocations -= 1
