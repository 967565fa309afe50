"""The pinned staging buffers: a fixed set, 240 MiB in all, each pinned on first use.

The main buffer is never left with work queued, so a blocking copy can count on it. Side buffers let
an upload return before its stream has run. The others serve stream-ordered copies. Where the system
refuses to pin, the copy runs without one.
"""

from libc.stdint cimport UINT64_MAX
from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.driver.guards cimport ScopeGuard, locked, try_locked
from cudamem.runtime.pinning cimport ABSENT, pin_memory, register_memory
from cudamem.runtime.sync.registry cimport (
    FOREIGN,
    context_is_alive,
    release_timeline,
    retain_timeline,
)
from cudamem.runtime.sync.timeline cimport fence, host_wait, point_now, poll
from cudamem.runtime.units cimport MIB

cdef enum:
    SIDE_BUFFERS = 10
    REFUSALS = 64  # a try costs more than most copies

cdef cppclass StagingArea:
    StagingBuffer main
    StagingBuffer side[SIDE_BUFFERS]
    StagingBuffer ordered[STREAM_ORDERED_BUFFERS]
    atomic[unsigned] turn

cdef StagingArea* _area = new StagingArea()


cdef void _set_sizes() noexcept nogil:
    cdef int index
    _area.main.size = 64 * MIB  # downloads need it all, and uploads half
    for index in range(SIDE_BUFFERS):  # smallest first
        _area.side[index].size = 2 * MIB if index < 8 else LARGEST_SIDE_BUFFER
    for index in range(STREAM_ORDERED_BUFFERS):  # the last two are used only on a crowded link
        _area.ordered[index].size = (32 if index < 2 else 16) * MIB


cdef inline bint _is_idle(StagingBuffer* staging) noexcept nogil:
    return staging.last_use.timeline == NULL or poll(staging.last_use)


cdef bint _pin(StagingBuffer* staging, Context* context) noexcept nogil:
    cdef uint64_t address = 0
    cdef CUresult status
    if staging.refusals:
        staging.refusals -= 1
        return False
    if staging.memory == NULL:
        status = pin_memory(context.primary, staging.size, ABSENT, &address)
        staging.memory = <char*>address
    else:  # a reset has unpinned it
        status = register_memory(context.primary, staging.memory, staging.size)
    if status == CUDA_SUCCESS:
        staging.pinned_in = context.primary
    else:
        staging.refusals = REFUSALS
    return status == CUDA_SUCCESS


cdef inline StagingBuffer* _pinned(
    StagingBuffer* staging, Context* context, ScopeGuard* lock
) noexcept nogil:
    """The buffer, which stays locked until `return_staging`; NULL if it cannot be pinned."""
    if not (staging.pinned_in == context
            or (staging.pinned_in != NULL and context_is_alive(staging.pinned_in))
            or _pin(staging, context)):
        return NULL
    lock.dismiss()
    return staging


cdef StagingBuffer* main_staging(Context* context) noexcept nogil:
    cdef ScopeGuard lock = locked(_area.main.lock)
    if _is_idle(&_area.main):  # as it is, unless the wait for an earlier copy failed
        return _pinned(&_area.main, context, &lock)
    return NULL


cdef StagingBuffer* try_side_staging(
    Context* context, uint64_t size, Timeline* user
) noexcept nogil:
    """The smallest side buffer with room past `taken`: an idle one, or one that `user` is using."""
    cdef StagingBuffer* staging
    cdef ScopeGuard lock
    cdef int index
    for index in range(SIDE_BUFFERS):
        staging = &_area.side[index]
        if staging.size < size:
            continue
        lock = try_locked(staging.lock)
        if not lock.active():
            continue
        if staging.last_use.timeline == user != NULL and staging.taken + size <= staging.size:
            return _pinned(staging, context, &lock)
        if _is_idle(staging):
            staging.taken = 0
            return _pinned(staging, context, &lock)
    return NULL


cdef bint wait_for_own_side_staging(uint64_t size, Timeline* user) noexcept nogil:
    """Wait until the oldest side buffer of this size that `user` reads is idle, if there is one."""
    cdef StagingBuffer* staging
    cdef ScopeGuard lock
    cdef uint64_t epoch = UINT64_MAX
    cdef int index
    for index in range(SIDE_BUFFERS):
        staging = &_area.side[index]
        lock = try_locked(staging.lock)
        if lock.active() and staging.size >= size and staging.last_use.timeline == user:
            epoch = min(epoch, staging.last_use.epoch)
    lock.reset()
    return epoch != UINT64_MAX and host_wait(SyncPoint(user, epoch)) == CUDA_SUCCESS


cdef StagingBuffer* stream_ordered_staging(Timeline* timeline, int* number) noexcept nogil:
    """The buffer that the stream is using, else the first idle one, else one to queue behind."""
    cdef StagingBuffer* staging
    cdef ScopeGuard lock
    cdef int attempt
    for attempt in range(2 * STREAM_ORDERED_BUFFERS):
        number[0] = attempt % STREAM_ORDERED_BUFFERS
        staging = &_area.ordered[number[0]]
        lock = try_locked(staging.lock)
        if lock.active() and (
                _is_idle(staging) if attempt >= STREAM_ORDERED_BUFFERS
                else staging.last_use.timeline == timeline and not _is_idle(staging)):
            return _pinned(staging, timeline.context, &lock)
    lock.reset()
    number[0] = _area.turn.fetch_add(1) % STREAM_ORDERED_BUFFERS
    staging = &_area.ordered[number[0]]
    lock = locked(staging.lock)
    return _pinned(staging, timeline.context, &lock)


cdef void return_staging(StagingBuffer* staging, Timeline* user, bint fence_now) noexcept nogil:
    """Give a buffer back, in use by the work queued so far on `user` unless that is NULL."""
    if user != NULL:
        release_timeline(staging.last_use.timeline)
        staging.last_use = point_now(retain_timeline(user))
        if fence_now or user.kind.load() == FOREIGN:
            fence(user)
    staging.lock.unlock()


_set_sizes()
