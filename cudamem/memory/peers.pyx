"""Letting other devices' kernels reach a pool's memory."""

from libcpp.vector cimport vector

from cudamem.driver.cuda cimport (
    CU_MEM_ACCESS_FLAGS_PROT_NONE,
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
    CUDA_SUCCESS,
    CUmemAccess_flags,
    CUmemAccessDesc,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard
from cudamem.driver.loader cimport check, cu
from cudamem.memory.allocator.allocation cimport SLABS
from cudamem.memory.allocator.blocks cimport Arena
from cudamem.memory.allocator.pages cimport grant_pages
from cudamem.memory.allocator.trimming cimport lock_arena
from cudamem.memory.pool_base cimport lock_holding_gil
from cudamem.runtime.device cimport DeviceState, device_by_ordinal, find_device, only_device
from cudamem.runtime.sync.registry cimport enter_context

from cudamem.driver.errors import NotSupportedError
from cudamem.driver.loader import device_count

cdef enum:
    MAX_PEERS = 8  # that one device can be connected to without NVSwitch


cdef int granted_access(Pool pool, int ordinal) except -1:
    cdef ScopeGuard _lock = lock_holding_gil(pool.open_arena())
    for grant in pool._arena.access:
        if grant.location.id == ordinal:
            return grant.flags
    return CU_MEM_ACCESS_FLAGS_PROT_NONE


cdef bint _can_reach(Pool pool, int ordinal) except -1:
    cdef int possible = 0
    check(cu.cuDeviceCanAccessPeer(&possible, find_device(ordinal).context.device,
                                   pool._device.context.device), "asking about peer access")
    return possible != 0


cdef bint is_peer_grant(Pool pool, int ordinal, int flags) except -1:
    """Raise unless a device can be given this access. False for the pool's own, which has it."""
    if ordinal == pool.device.ordinal:
        if flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE:
            raise ValueError("a pool's own device always has read_write access")
        return False
    pool._device.open()
    if not _can_reach(pool, ordinal) and flags:
        raise NotSupportedError(f"device {ordinal} cannot reach device {pool.device.ordinal}")
    return True


cdef int wait_before_narrowing(Pool pool, int ordinal, int flags) except -1:
    """A device's queued kernels would fault on memory that it can no longer reach."""
    if flags < pool.access(ordinal):
        device_by_ordinal(ordinal).wrap().synchronize()
    return 0


cdef int _enable_peer(DeviceState peer, DeviceState home) except -1:
    cdef ContextGuard entered
    cdef CUresult status
    with nogil:
        entered = enter_context(peer.context)
        status = entered.status or cu.cuCtxEnablePeerAccess(home.context.handle.load(), 0)
    if status != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
        check(status, "enabling peer access")
    return 0


cdef int grant_access(Pool pool, Backing backing, int ordinal, int flags) except -1:
    if not is_peer_grant(pool, ordinal, flags):
        return 0
    if backing == SLABS and flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE:
        if flags or granted_access(pool, ordinal):
            raise NotSupportedError("access to slabs is read_write, and cannot be taken back")
        return 0
    if flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE:
        _enable_peer(device_by_ordinal(ordinal), pool._device)
    wait_before_narrowing(pool, ordinal, flags)
    return _change_grant(pool, ordinal, flags)


cdef bint open_to_peers(Pool pool) except -1:
    """Give other devices the access that the user has not chosen; say whether all can have it.

    Other libraries enable peer access between contexts, which does not cover mapped pages, and do
    not tell us when. This opens no context.
    """
    if only_device is not None:
        return True
    others = [n for n in range(device_count()) if n != pool._device.context.ordinal]
    peers = [ordinal for ordinal in others if _can_reach(pool, ordinal)][:MAX_PEERS]
    for ordinal in peers:
        if ordinal not in pool._settled_peers:
            _change_grant(pool, ordinal, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    return peers == others


cdef CUresult _set_grant(Arena* arena, int ordinal, int flags) noexcept nogil:
    cdef vector[CUmemAccessDesc] grants
    cdef ScopeGuard _lock = lock_arena(arena)
    cdef ContextGuard entered
    cdef CUmemAccessDesc change = arena.access[0]
    change.location.id = ordinal
    change.flags = <CUmemAccess_flags>flags
    if arena.page_segment != NULL and not arena.lost_to_reset:
        entered = enter_context(arena.context)
        status = entered.status or grant_pages(arena, change)
        if status != CUDA_SUCCESS:
            return status
    for grant in arena.access:
        if grant.location.id != ordinal:
            grants.push_back(grant)
    if flags:
        grants.push_back(change)
    arena.access.swap(grants)
    return CUDA_SUCCESS


cdef int _change_grant(Pool pool, int ordinal, int flags) except -1:
    cdef Arena* arena = pool.arena()
    with nogil:
        status = _set_grant(arena, ordinal, flags)
    check(status, "granting access")
    pool._settled_peers.add(ordinal)
    return 0
