"""The table in torch_shim/support.h, which describes each function."""

from libc.stdint cimport uint64_t, uintptr_t
from libcpp cimport bool
from libcpp.vector cimport vector

from cudamem.adapters.native_client cimport (
    ClientRequest,
    NativeClient,
    Source,
    client_attempt,
    client_context,
    client_record_in,
    client_source,
    list_shared_arenas,
)
from cudamem.adapters.native_pinned cimport PinnedBlock, allocate_pinned, free_pinned, pinned_arena
from cudamem.adapters.routing cimport advise_new_memory, count_routed
from cudamem.capi cimport cudamem_client
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult, CUstream
from cudamem.driver.guards cimport ScopeGuard
from cudamem.driver.loader cimport forked
from cudamem.memory.allocator.allocation cimport WHOLE_SLABS, Backing
from cudamem.memory.allocator.arena cimport Shortage, hold_outside
from cudamem.memory.allocator.blocks cimport (
    Arena,
    Block,
    RangeVisitor,
    range_watcher,
    resident_bytes,
)
from cudamem.memory.allocator.observers cimport list_ranges
from cudamem.memory.allocator.trimming cimport (
    ArenaPointer,
    arena_release,
    lock_and_trim,
    lock_arena,
)
from cudamem.memory.reclaim cimport allocate_or_empty_pools
from cudamem.runtime.sync.capture cimport notice_capture, timeline_of_handle
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport Context, SyncSet, Timeline, release_timeline
from cudamem.runtime.sync.timeline cimport add_point, context_synchronize, fence_foreign, point_now
from cudamem.runtime.threads cimport thread_limit
from cudamem.runtime.units cimport HUGE_PAGE


cdef extern from "torch_shim/support.h" nogil:
    ctypedef struct HeldPool "cudamem_held_pool":
        void* arena
        int backing
        bool scoped

    ctypedef struct Pinned "cudamem_pinned_block":
        void* ptr
        void* arena
        void* block

    ctypedef struct DeviceStream "cudamem_stream":
        int device
        void* handle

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
        int (*allocate_pinned)(cudamem_client*, Pinned*, size_t, int) noexcept nogil
        void (*free_pinned)(cudamem_client*, Pinned, const DeviceStream*, size_t) noexcept nogil
        int (*trim_pinned)() noexcept nogil
        uint64_t (*pinned_reserved)() noexcept nogil
        void (*advise_new_memory)(void*, size_t) noexcept nogil
        void (*count_routed)(bool, uint64_t, double) noexcept nogil
        bool (*is_asleep)(HeldPool) noexcept nogil
        int (*release_cache)(int, uint64_t) noexcept nogil
        bool (*routes_copies)() noexcept nogil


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
    cdef Context* context
    if client_context(<NativeClient*>client, device, &context) == CUDA_SUCCESS:
        notice_capture(context, <CUstream>stream)


cdef int _record_stream(cudamem_client* client, void* ptr, int device, void* stream) noexcept nogil:
    cdef NativeClient* native = <NativeClient*>client
    if ptr == NULL or forked:
        return CUDA_SUCCESS
    cdef Context* context
    return (client_context(native, device, &context)
            or client_record_in(native, <uint64_t>ptr, context, <CUstream>stream))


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


cdef int _allocate_pinned(
    cudamem_client* client, Pinned* found, size_t nbytes, int device
) noexcept nogil:
    cdef NativeClient* native = <NativeClient*>client
    cdef Context* context = NULL
    cdef PinnedBlock pinned
    cdef CUresult status = CUDA_SUCCESS
    if device >= 0:
        status = client_context(native, device, &context)
    status = status or allocate_pinned(context, nbytes, native.owner_id, &pinned)
    if status == CUDA_SUCCESS:
        found[0] = Pinned(<void*>pinned.block.address, pinned.arena, pinned.block)
    return status


cdef void _add_user(NativeClient* native, DeviceStream user, SyncSet* users) noexcept nogil:
    cdef Context* context
    cdef Timeline* timeline = NULL
    if client_context(native, user.device, &context) != CUDA_SUCCESS:
        return
    if timeline_of_handle(context, <CUstream>user.handle, &timeline) != CUDA_SUCCESS:
        add_point(users, point_now(context.unknown_streams))
        return
    add_point(users, point_now(timeline))
    fence_foreign(timeline)  # now, or the block would wait for later work too
    release_timeline(timeline)


cdef void _free_pinned(
    cudamem_client* client, Pinned freed, const DeviceStream* streams, size_t count
) noexcept nogil:
    cdef SyncSet users
    cdef size_t index
    if forked:
        return
    for index in range(count):
        _add_user(<NativeClient*>client, streams[index], &users)
    free_pinned(PinnedBlock(<Arena*>freed.arena, <Block*>freed.block), &users)


cdef int _trim_pinned() noexcept nogil:
    if forked:
        return CUDA_SUCCESS
    cdef Arena* arena = pinned_arena()
    cdef CUresult status = lock_and_trim(arena, 0, overshoot=True)
    arena_release(arena)
    return status


cdef uint64_t _pinned_reserved() noexcept nogil:
    cdef uint64_t current = 0, high = 0
    if not forked:
        arena = pinned_arena()
        _add_reserved(arena, &current, &high)
        arena_release(arena)
    return current


cdef void _count_routed(bool upload, uint64_t nbytes, double duration) noexcept nogil:
    count_routed(upload, nbytes, duration)


cdef bool _is_asleep(HeldPool pool) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(<Arena*>pool.arena)
    return (<Arena*>pool.arena).asleep


cdef uint64_t _cached(Arena* arena, uint64_t* reserved) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    reserved[0] = arena.reserved
    return arena.reserved - min(arena.used, arena.reserved)


cdef CUresult _release_from(Arena* arena, uint64_t* wanted) noexcept nogil:
    cdef uint64_t before = 0, after = 0
    cdef uint64_t cached = _cached(arena, &before)
    if cached >= HUGE_PAGE and not any_capture_running():
        context_synchronize(arena.context)  # the trim reports any error that matters
    cdef CUresult status = lock_and_trim(arena, before - min(wanted[0], before), overshoot=True)
    _cached(arena, &after)
    wanted[0] -= min(before - min(after, before), wanted[0])
    return status


cdef int _release_cache(int device, uint64_t nbytes) noexcept nogil:
    cdef vector[ArenaPointer] arenas
    cdef CUresult status = CUDA_SUCCESS
    list_shared_arenas(device, &arenas)
    for arena in arenas:
        if nbytes:
            status = status or _release_from(arena, &nbytes)
        arena_release(arena)
    return status


cdef bool _routes_copies() noexcept nogil:
    return thread_limit >= 2


cdef Support _support = Support(
    _reserved, _list_ranges, _watch_ranges, _notice_stream, _record_stream, _hold_pool, _drop_pool,
    _allocate_segment, _count_foreign, _uncount_foreign, _allocate_pinned, _free_pinned,
    _trim_pinned, _pinned_reserved, advise_new_memory, _count_routed, _is_asleep, _release_cache,
    _routes_copies)

SUPPORT_ADDRESS = <uintptr_t>&_support
