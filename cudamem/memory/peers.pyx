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
from cudamem.driver.loader cimport check, cu
from cudamem.memory.allocator.blocks cimport SLABS, Arena
from cudamem.memory.allocator.pages cimport grant_pages
from cudamem.runtime.device cimport DeviceState, device_by_ordinal, find_device, only_device
from cudamem.runtime.sync.timeline cimport enter, leave

from cudamem.driver.errors import NotSupportedError
from cudamem.driver.loader import device_count

cdef enum:
    MAX_PEERS = 8  # that one device can be connected to without NVSwitch


cdef int granted_access(Pool pool, int ordinal) except -1:
    cdef int flags = CU_MEM_ACCESS_FLAGS_PROT_NONE
    pool.lock_open()
    for grant in pool._arena.access:
        if grant.location.id == ordinal:
            flags = grant.flags
    pool._arena.lock.unlock()
    return flags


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
    cdef bint pushed
    cdef CUresult status
    with nogil:
        status = enter(peer.context, &pushed)
        if status == CUDA_SUCCESS:
            status = cu.cuCtxEnablePeerAccess(home.context.handle, 0)
        leave(pushed)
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


cdef int _change_grant(Pool pool, int ordinal, int flags) except -1:
    cdef Arena* arena = pool._arena
    cdef vector[CUmemAccessDesc] grants
    cdef bint pushed
    cdef CUresult status = CUDA_SUCCESS
    pool.lock()
    cdef CUmemAccessDesc change = arena.access[0]
    change.location.id = ordinal
    change.flags = <CUmemAccess_flags>flags
    with nogil:
        if arena.page_segment != NULL and not arena.asleep:
            status = enter(arena.context, &pushed)
            if status == CUDA_SUCCESS:
                status = grant_pages(arena, change)
            leave(pushed)
        if status == CUDA_SUCCESS:
            for grant in arena.access:
                if grant.location.id != ordinal:
                    grants.push_back(grant)
            if flags:
                grants.push_back(change)
            arena.access.swap(grants)
        arena.lock.unlock()
    check(status, "granting access")
    pool._settled_peers.add(ordinal)
    return 0
