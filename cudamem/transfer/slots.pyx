"""The pinned staging memory: a fixed set of slots, 240 MiB in all, each pinned on first use.

The main slot is not left with work queued, so a blocking copy can count on it. Side slots let an
upload return before its stream has run. Relay slots serve queued copies. Where the system refuses
to pin, there is no slot, and the copy makes do without.
"""

from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.memory.blocks cimport MIB
from cudamem.memory.slabs cimport pin_memory, register_memory
from cudamem.runtime.timeline cimport (
    FOREIGN,
    context_is_alive,
    fence,
    poll,
    release,
    retain,
    ticket_now,
)

cdef enum:
    SIDE_SLOTS = 10
    RESPITE = 64  # a try costs more than most copies

cdef cppclass Staging:
    Slot main
    Slot side[SIDE_SLOTS]
    Slot relay[RELAY_SLOTS]
    atomic[unsigned] turn

cdef Staging* _staging = new Staging()


cdef void _set_sizes() noexcept nogil:
    cdef int index
    _staging.main.size = 64 * MIB  # downloads need it all, and uploads half
    for index in range(SIDE_SLOTS):  # smallest first
        _staging.side[index].size = 2 * MIB if index < 8 else LARGEST_SIDE_SLOT
    for index in range(RELAY_SLOTS):
        _staging.relay[index].size = 32 * MIB


cdef inline bint _is_idle(Slot* slot) noexcept nogil:
    return slot.last_use.timeline == NULL or poll(slot.last_use)


cdef bint _pin(Slot* slot, Context* context) noexcept nogil:
    cdef uint64_t address = 0
    cdef CUresult status
    if slot.respite:
        slot.respite -= 1
        return False
    if slot.memory == NULL:
        status = pin_memory(context.primary, slot.size, &address)
        slot.memory = <char*>address
    else:  # a reset has unpinned it
        status = register_memory(context.primary, slot.memory, slot.size)
    if status == CUDA_SUCCESS:
        slot.pinned_in = context.primary
    else:
        slot.respite = RESPITE
    return status == CUDA_SUCCESS


cdef inline Slot* _pinned(Slot* slot, Context* context) noexcept nogil:
    """The slot, whose lock is held; or if it cannot be pinned, NULL, and the lock is released."""
    if (slot.pinned_in == context or (slot.pinned_in != NULL and context_is_alive(slot.pinned_in))
            or _pin(slot, context)):
        return slot
    slot.lock.unlock()
    return NULL


cdef Slot* main_slot(Context* context) noexcept nogil:
    _staging.main.lock.lock()
    if _is_idle(&_staging.main):  # as it is, unless the wait for an earlier copy failed
        return _pinned(&_staging.main, context)
    _staging.main.lock.unlock()
    return NULL


cdef Slot* try_side_slot(Context* context, uint64_t size, Timeline* sharer) noexcept nogil:
    """The smallest side slot with room past `taken`: an idle one, or one that `sharer` is using."""
    cdef Slot* slot
    cdef int index
    for index in range(SIDE_SLOTS):
        slot = &_staging.side[index]
        if slot.size >= size and slot.lock.try_lock():
            if slot.last_use.timeline == sharer != NULL and slot.taken + size <= slot.size:
                return _pinned(slot, context)
            if _is_idle(slot):
                slot.taken = 0
                return _pinned(slot, context)
            slot.lock.unlock()
    return NULL


cdef Slot* relay_slot(Timeline* timeline, int* number) noexcept nogil:
    """The stream's own relay slot, else an idle one, else one that it must queue behind."""
    cdef Slot* slot
    cdef int attempt
    for attempt in range(2 * RELAY_SLOTS):
        number[0] = attempt % RELAY_SLOTS
        slot = &_staging.relay[number[0]]
        if slot.lock.try_lock():
            if slot.last_use.timeline == timeline or (attempt >= RELAY_SLOTS and _is_idle(slot)):
                return _pinned(slot, timeline.context)
            slot.lock.unlock()
    number[0] = _staging.turn.fetch_add(1) % RELAY_SLOTS
    slot = &_staging.relay[number[0]]
    slot.lock.lock()
    return _pinned(slot, timeline.context)


cdef void return_slot(Slot* slot, Timeline* in_hand, bint fence_now) noexcept nogil:
    """Give a slot back, in use by the work queued so far on `in_hand` unless that is NULL."""
    if in_hand != NULL:
        release(slot.last_use.timeline)
        slot.last_use = ticket_now(retain(in_hand))
        if fence_now or in_hand.reach.load() == FOREIGN:
            fence(in_hand, True)
    slot.lock.unlock()


_set_sizes()
