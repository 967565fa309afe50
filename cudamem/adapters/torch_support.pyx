"""The table in torch_shim/support.h, which describes each function."""

from libc.stdint cimport uint64_t, uintptr_t
from libcpp cimport bool
from libcpp.vector cimport vector

from cudamem.adapters.native_client cimport (
    ClientRequest,
    NativeClient,
    Source,
    client_attempt,
    client_record_in,
    client_source,
    list_shared_arenas,
)
from cudamem.capi cimport cudamem_client
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult, CUstream
from cudamem.driver.guards cimport ScopeGuard
from cudamem.driver.loader cimport forked
from cudamem.memory.allocator.allocation cimport WHOLE_SLABS, Backing
from cudamem.memory.allocator.arena cimport Shortage, hold_outside
from cudamem.memory.allocator.blocks cimport Arena, RangeVisitor, range_watcher, resident_bytes
from cudamem.memory.allocator.observers cimport list_ranges
from cudamem.memory.allocator.trimming cimport ArenaPointer, arena_release, lock_arena
from cudamem.memory.reclaim cimport allocate_or_empty_pools
from cudamem.runtime.device cimport open_context
from cudamem.runtime.sync.capture cimport notice_capture


cdef extern from "torch_shim/support.h" nogil:
    ctypedef struct HeldPool "cudamem_held_pool":
        void* arena
        int backing
        bool scoped

    ctypedef struct Support "cudamem_torch_support":
        void (*reserved)(int, uint64_t*, uint64_t*) noexcept nogil
        void (*list_ranges)(int, RangeVisitor, void*) noexcept nogil
        void (*watch_ranges)(RangeVisitor) noexcept nogil
        void (*notice_stream)(cudamem_client*, int, void*) noexcept nogil
        int (*record_stream)(cudamem_client*, void*, int, void*) noexcept nogil
        HeldPool (*hold_pool)(cudamem_client*, int) noexcept nogil
        void (*drop_pool)(HeldPool) noexcept nogil
        int (*allocate_segment)(cudamem_client*, HeldPool, void**, size_t, bool) noexcept nogil
        bool (*count_foreign)(HeldPool, size_t) noexcept nogil
        void (*uncount_foreign)(HeldPool, size_t) noexcept nogil


cdef void _add_reserved(Arena* arena, uint64_t* current, uint64_t* high) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    current[0] += resident_bytes(arena)
    high[0] += arena.reserved_high


cdef void _reserved(int device, uint64_t* current, uint64_t* high) noexcept nogil:
    cdef vector[ArenaPointer] arenas
    current[0] = high[0] = 0
    list_shared_arenas(device, &arenas)
    for arena in arenas:
        _add_reserved(arena, current, high)
        arena_release(arena)


cdef void _visit(Arena* arena, RangeVisitor visit, void* argument) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    list_ranges(arena, visit, argument)


cdef void _list_ranges(int device, RangeVisitor visit, void* argument) noexcept nogil:
    cdef vector[ArenaPointer] arenas
    list_shared_arenas(device, &arenas)
    for arena in arenas:
        _visit(arena, visit, argument)
        arena_release(arena)


cdef void _watch_ranges(RangeVisitor visit) noexcept nogil:
    range_watcher.store(visit)


cdef HeldPool _hold_pool(cudamem_client* client, int device) noexcept nogil:
    cdef Source source = client_source(<NativeClient*>client, device)
    return HeldPool(source.arena, source.backing, source.scoped)


cdef void _drop_pool(HeldPool pool) noexcept nogil:
    if not forked:
        arena_release(<Arena*>pool.arena)


cdef void _notice_stream(cudamem_client* client, int device, void* stream) noexcept nogil:
    if forked:  # a child drops tensors too, and another thread may have held a lock
        return
    cdef Arena* arena = client_source(<NativeClient*>client, device).arena
    if open_context(arena.context) == CUDA_SUCCESS:
        notice_capture(arena.context, <CUstream>stream)
    arena_release(arena)


cdef int _record_stream(cudamem_client* client, void* ptr, int device, void* stream) noexcept nogil:
    cdef NativeClient* native = <NativeClient*>client
    if ptr == NULL or forked:
        return CUDA_SUCCESS
    cdef Arena* arena = client_source(native, device).arena
    cdef CUresult status = open_context(arena.context)
    status = status or client_record_in(native, <uint64_t>ptr, arena.context, <CUstream>stream)
    arena_release(arena)
    return status


cdef int _allocate_segment(
    cudamem_client* client, HeldPool pool, void** ptr, size_t nbytes, bool fixed
) noexcept nogil:
    cdef Backing backing = WHOLE_SLABS if fixed else <Backing>pool.backing
    cdef Source source = Source(<Arena*>pool.arena, backing, pool.scoped)
    cdef ClientRequest wanted = ClientRequest(
        <NativeClient*>client, nbytes, source.arena.context.ordinal, NULL, <uint64_t*>ptr, &source)
    return allocate_or_empty_pools(client_attempt, &wanted)


cdef bool _count_foreign(HeldPool pool, size_t nbytes) noexcept nogil:
    cdef Shortage unused
    return hold_outside(<Arena*>pool.arena, nbytes, &unused) == CUDA_SUCCESS


cdef void _uncount_foreign(HeldPool pool, size_t nbytes) noexcept nogil:
    if forked:
        return
    cdef ScopeGuard _lock = lock_arena(<Arena*>pool.arena)
    (<Arena*>pool.arena).held_outside -= nbytes


cdef Support _support = Support(
    _reserved, _list_ranges, _watch_ranges, _notice_stream, _record_stream, _hold_pool, _drop_pool,
    _allocate_segment, _count_foreign, _uncount_foreign)

SUPPORT_ADDRESS = <uintptr_t>&_support
