"""Lending pool memory by address, to code that has no buffers. None of it needs the GIL."""

from cython.operator cimport dereference
from libc.stdint cimport UINT64_MAX

from cudamem.capi cimport CUDAMEM_LASTING_STREAMS, CUDAMEM_SLABS, CUDAMEM_UNKNOWN_STREAMS
from cudamem.driver.cuda cimport (
    CU_STREAM_PER_THREAD,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_INITIALIZED,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUcontext,
    CUdevice,
)
from cudamem.driver.loader cimport cu, forked
from cudamem.memory.arena cimport Request, allocate, allocate_cached, free_after, free_after_all
from cudamem.memory.blocks cimport UNLIMITED, WHOLE_SLABS
from cudamem.memory.reclaim cimport arena_lock, arena_release, trim_patiently
from cudamem.runtime.capture cimport add_running_captures, latest_capture, timeline_in_hand
from cudamem.runtime.device cimport open_context
from cudamem.runtime.timeline cimport (
    FOREIGN,
    Context,
    Ticket,
    fence_in_passing,
    is_captured,
    release,
    ticket_now,
    tickets_add,
    tickets_clear,
)
from cudamem.runtime.witness cimport any_capture_running, capture_is_running


cdef void account_bind(Account* account, int device, Arena* arena, Backing backing) noexcept nogil:
    """Take a device's new blocks from `arena`. Those that are live go back where they came from."""
    arena.references.fetch_add(1)
    account.lock.lock()
    while account.shares.size() <= <size_t>device:
        account.shares.push_back(Share(NULL, backing, 0, 0, 0, 0, UNLIMITED))
    cdef Arena* former = account.shares[device].arena
    account.shares[device].arena = arena
    account.shares[device].backing = WHOLE_SLABS if account.flags & CUDAMEM_SLABS else backing
    account.lock.unlock()
    if former != NULL:
        arena_release(former)


cdef CUresult account_device(Account* account, int* device) noexcept nogil:
    """Check an ordinal, or turn -1 into the current one."""
    cdef CUcontext current = NULL
    cdef CUdevice found = 0
    cdef CUresult status = CUDA_SUCCESS
    if forked:
        return CUDA_ERROR_NOT_INITIALIZED
    if device[0] == -1:
        if account.shares.size() > 1:
            status = cu.cuCtxGetCurrent(&current)
        if current != NULL:
            status = cu.cuCtxGetDevice(&found)
        device[0] = found
    return status if <size_t>device[0] < account.shares.size() else CUDA_ERROR_INVALID_VALUE


cdef inline Arena* _arena_of(Account* account, int device) noexcept nogil:
    """A new reference to the device's arena. The account's lock is held."""
    cdef Arena* arena = account.shares[device].arena
    arena.references.fetch_add(1)
    return arena


cdef CUresult _take(
    Account* account, Arena* arena, Request* request, CUstream stream, bint patient, Block** block
) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    if arena.context.handle == NULL:
        status = open_context(arena.context) if patient else CUDA_ERROR_NOT_READY
    if status == CUDA_SUCCESS and not account.flags & CUDAMEM_UNKNOWN_STREAMS:
        status = timeline_in_hand(arena.context, stream, &request.timeline)
    if status != CUDA_SUCCESS:
        return status
    block[0] = allocate_cached(arena, request)
    if block[0] == NULL:
        status = allocate(arena, request, block) if patient else CUDA_ERROR_NOT_READY
    return status


cdef inline void _move(Lent* source, Lent* target) noexcept nogil:
    target.block, target.arena, target.home = source.block, source.arena, source.home
    target.latest_capture, target.former = source.latest_capture, source.former
    target.recorded.swap(source.recorded)


cdef inline Lent* _new_entry(Account* account, uint64_t address) noexcept nogil:
    cdef Lent* lent = &account.lent[address]
    cdef Lent* former
    if lent.block != NULL:
        former = new Lent()
        _move(lent, former)
        lent.former = former
    return lent


cdef inline bint _remove_entry(Account* account, uint64_t address, Lent* removed) noexcept nogil:
    """A free cannot say which block at an address it means, so the living one goes last."""
    found = account.lent.find(address)
    if found == account.lent.end():
        return False
    cdef Lent* entry = &dereference(found).second
    cdef Lent* former = entry.former
    if former == NULL:
        _move(entry, removed)
        account.lent.erase(found)
    else:
        _move(former, removed)
        entry.former = former.former
        del former
    return True


cdef CUresult account_allocate(
    Account* account, uint64_t* address, uint64_t nbytes, int device, CUstream stream, bint patient
) noexcept nogil:
    cdef Block* block = NULL
    cdef Tickets captures
    cdef CUresult status = account_device(account, &device)
    address[0] = 0
    if status != CUDA_SUCCESS or nbytes == 0:
        return status
    account.lock.lock()
    cdef Share* share = &account.shares[device]
    if nbytes > <uint64_t>1 << 62 or share.used + nbytes > share.limit:
        account.lock.unlock()
        return CUDA_ERROR_OUT_OF_MEMORY
    share.used += nbytes  # now, so that threads cannot pass the limit together
    cdef Arena* arena = _arena_of(account, device)
    cdef Request request = Request(nbytes, NULL, arena.context, share.backing, account.owner)
    account.lock.unlock()

    status = _take(account, arena, &request, stream, patient, &block)
    if status == CUDA_SUCCESS and request.timeline == NULL:  # any of them may be its stream's
        add_running_captures(arena.context, NULL, 0, &captures)

    account.lock.lock()
    share = &account.shares[device]
    if status == CUDA_SUCCESS:
        address[0] = block.address
        lent = _new_entry(account, block.address)
        lent.block, lent.arena, lent.home = block, arena, request.timeline
        lent.latest_capture = latest_capture()
        lent.recorded.swap(captures)
        share.used_high = max(share.used_high, share.used)
        share.allocations += 1
        share.total_allocations += 1
    else:
        share.used -= nbytes
    account.lock.unlock()
    if status != CUDA_SUCCESS:
        release(request.timeline)
        arena_release(arena)
    return status


cdef void _add_use(Timeline* timeline, bint fence_now, Tickets* tickets) noexcept nogil:
    cdef Timeline* current = NULL
    tickets_add(tickets, ticket_now(timeline))
    if is_captured(timeline):
        # What a graph made is read between replays, on streams that nobody names.
        if not capture_is_running(timeline.driver_id):
            tickets_add(tickets, ticket_now(timeline.context.anywhere))
    elif (fence_now and timeline.reach.load() == FOREIGN
          and timeline.handle.load() != CU_STREAM_PER_THREAD
          and fence_in_passing(timeline) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED):
        # Meet the capture, or the fence that this ticket gets later would ruin it.
        timeline_in_hand(timeline.context, timeline.handle.load(), &current)
        release(current)


cdef void _return_in_use(Account* account, Lent* lent, Timeline* user) noexcept nogil:
    cdef Tickets tickets
    _add_use(user, False, &tickets)
    for ticket in lent.recorded:
        _add_use(ticket.timeline, account.flags & CUDAMEM_LASTING_STREAMS, &tickets)
    # A graph begun since may have taken its address.
    add_running_captures(lent.arena.context, NULL, lent.latest_capture, &tickets)
    tickets_clear(&lent.recorded)
    free_after_all(lent.arena, lent.block, &tickets)


cdef CUresult account_free(Account* account, uint64_t address) noexcept nogil:
    cdef Lent lent
    if address == 0 or forked:
        return CUDA_SUCCESS
    account.lock.lock()
    if not _remove_entry(account, address, &lent):
        account.lock.unlock()
        return CUDA_ERROR_INVALID_VALUE
    cdef Share* share = &account.shares[lent.arena.context.ordinal]
    share.used -= lent.block.requested
    share.allocations -= 1
    account.lock.unlock()

    cdef Timeline* user = lent.arena.context.anywhere if lent.home == NULL else lent.home
    if not is_captured(user) and lent.recorded.empty() and not any_capture_running():
        free_after(lent.arena, lent.block, ticket_now(user))
    else:
        _return_in_use(account, &lent, user)
    release(lent.home)
    arena_release(lent.arena)
    return CUDA_SUCCESS


cdef CUresult account_record(Account* account, uint64_t address, CUstream stream) noexcept nogil:
    cdef Timeline* timeline = NULL
    cdef Context* context = NULL
    if address == 0 or forked:
        return CUDA_SUCCESS
    account.lock.lock()
    if account.lent.count(address):
        context = account.lent[address].arena.context
    account.lock.unlock()
    if context == NULL:
        return CUDA_ERROR_INVALID_VALUE
    cdef CUresult status = timeline_in_hand(context, stream, &timeline)
    if status != CUDA_SUCCESS:
        return status
    account.lock.lock()
    if account.lent.count(address) and account.lent[address].home != timeline:
        tickets_add(&account.lent[address].recorded, Ticket(timeline, UINT64_MAX))
    account.lock.unlock()
    release(timeline)
    return CUDA_SUCCESS


cdef CUresult account_stats(
    Account* account, int device, cudamem_stats* stats, bint reset
) noexcept nogil:
    cdef CUresult status = account_device(account, &device)
    if status != CUDA_SUCCESS:
        return status
    account.lock.lock()
    if reset:
        account.shares[device].used_high = account.shares[device].used
    cdef Share share = account.shares[device]
    cdef Arena* arena = _arena_of(account, device)
    account.lock.unlock()
    arena_lock(arena)
    if reset:
        arena.reserved_high = arena.reserved
    stats[0] = cudamem_stats(
        share.used, share.used_high, share.allocations, share.total_allocations, share.limit,
        arena.used, arena.reserved - (arena.page_bytes if arena.asleep else 0), arena.reserved_high,
        arena.max_size)
    arena.lock.unlock()
    arena_release(arena)
    return CUDA_SUCCESS


cdef CUresult account_limit(Account* account, int device, uint64_t nbytes) noexcept nogil:
    cdef CUresult status = account_device(account, &device)
    if status == CUDA_SUCCESS:
        account.lock.lock()
        account.shares[device].limit = nbytes
        account.lock.unlock()
    return status


cdef CUresult account_trim(Account* account, int device) noexcept nogil:
    cdef CUresult status = account_device(account, &device)
    if status != CUDA_SUCCESS:
        return status
    account.lock.lock()
    cdef Arena* arena = _arena_of(account, device)
    account.lock.unlock()
    arena_lock(arena)
    status = trim_patiently(arena, 0, True)
    arena.lock.unlock()
    arena_release(arena)
    return status
