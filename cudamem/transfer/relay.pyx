"""A copy that the stream drives, so that the caller returns at once however large it is.

The stream alternates transfers with host functions, over the two halves of a slot. Each host
function finishes moving one half and sets helpers going on the other, which overlaps the next
transfer. None of them calls CUDA or needs the GIL, so none can deadlock.
"""

from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport CUDA_SUCCESS
from cudamem.driver.loader cimport cu
from cudamem.runtime.device cimport add_reset_hook
from cudamem.runtime.timeline cimport Context, stream_synchronize, stream_wait
from cudamem.runtime.workers cimport Task, thread_limit, workers
from cudamem.transfer.conveyor cimport FEW_THREADS, queue_dma
from cudamem.transfer.layout cimport gather, scatter
from cudamem.transfer.slots cimport RELAY_SLOTS, Slot, relay_slot, return_slot

cdef enum:
    PIECE = 256 << 10

cdef cppclass Runner:  # the leg that is being moved in one slot
    Task task
    Relay* relay
    char* memory
    uint64_t leg_number
    atomic[uint64_t] claimed

cdef cppclass Runners:
    Runner of_slot[RELAY_SLOTS]

cdef Runners* _runners = new Runners()


cdef inline uint64_t _length(Relay* relay, uint64_t leg) noexcept nogil:
    return min(relay.leg, relay.host.nbytes - leg * relay.leg)


cdef inline char* _half(Relay* relay, uint64_t leg) noexcept nogil:
    return (<Runner*>relay.runner).memory + leg % 2 * relay.leg


cdef void _move(void* argument) noexcept nogil:
    cdef Runner* runner = <Runner*>argument
    cdef Relay* relay = runner.relay
    cdef uint64_t leg = runner.leg_number, length = _length(relay, leg)
    cdef uint64_t piece = PIECE - PIECE % relay.host.itemsize
    cdef uint64_t start = runner.claimed.fetch_add(piece)
    while start < length:
        if relay.upload:
            gather(relay.host, leg * relay.leg + start, min(piece, length - start),
                   _half(relay, leg) + start)
        else:
            scatter(relay.host, leg * relay.leg + start, min(piece, length - start),
                    _half(relay, leg) + start)
        start = runner.claimed.fetch_add(piece)


cdef void _begin_leg(Relay* relay, uint64_t leg) noexcept nogil:
    cdef Runner* runner = <Runner*>relay.runner
    runner.relay = relay
    runner.leg_number = leg
    runner.claimed.store(0)
    runner.task.run = _move
    runner.task.argument = runner
    workers.post(&runner.task, <int>min(_length(relay, leg) // PIECE, <uint64_t>thread_limit) - 1)


cdef void _end_leg(Runner* runner) noexcept nogil:
    _move(runner)
    workers.join(&runner.task)


cdef void _hand_over(void* argument) noexcept nogil:
    # Runs before the transfer of an upload's leg, and after that of a download's.
    cdef Relay* relay = <Relay*>argument
    cdef Runner* runner = <Runner*>relay.runner
    cdef uint64_t leg = relay.reached
    relay.reached += 1
    if relay.upload:
        if leg == 0:
            _begin_leg(relay, 0)
        _end_leg(runner)
        if leg + 1 < relay.legs:
            _begin_leg(relay, leg + 1)
    else:
        if leg:
            _end_leg(runner)
        _begin_leg(relay, leg)
        if leg + 1 == relay.legs:
            _end_leg(runner)


cdef CUresult _queue_legs(Copy* copy, Relay* relay) noexcept nogil:
    cdef CUresult status = CUDA_SUCCESS
    cdef uint64_t leg = 0, handed = 0
    while status == CUDA_SUCCESS and leg < relay.legs:
        if copy.upload:
            status = cu.cuLaunchHostFunc(copy.stream, _hand_over, relay)
            handed += status == CUDA_SUCCESS
        if status == CUDA_SUCCESS:
            status = queue_dma(copy, leg * relay.leg, _half(relay, leg), _length(relay, leg))
        if status == CUDA_SUCCESS and not copy.upload:
            status = cu.cuLaunchHostFunc(copy.stream, _hand_over, relay)
            handed += status == CUDA_SUCCESS
        leg += 1
    if status != CUDA_SUCCESS:
        # No later host function will wait for the helpers that the last one sets going.
        if stream_synchronize(copy.timeline, copy.stream) != CUDA_SUCCESS:
            relay.legs = handed  # so if it has yet to run, it must set none going
        workers.join(&(<Runner*>relay.runner).task)
    return status


cdef bint queue_relay(Copy* copy, Relay* relay, CUresult* status) noexcept nogil:
    """Queue a copy, unless there is no slot to be had."""
    cdef int number
    cdef Slot* slot = relay_slot(copy.timeline, &number)
    if slot == NULL:
        return False
    # Its last user may be a device that has failed, which is no reason for this copy to.
    if slot.last_use.timeline != NULL and (
            stream_wait(copy.timeline, copy.stream, slot.last_use) != CUDA_SUCCESS):
        return_slot(slot, NULL, False)
        return False
    cdef Runner* runner = &_runners.of_slot[number]
    if runner.memory == NULL:
        runner.memory = slot.memory
    cdef uint64_t leg = slot.size // 2 - slot.size // 2 % copy.host.itemsize
    copy.host.past_cache = copy.upload or (
        copy.host.nbytes >= slot.size and thread_limit <= FEW_THREADS)
    relay[0] = Relay(copy.host, copy.upload, runner, leg, (copy.host.nbytes + leg - 1) // leg, 0)
    status[0] = _queue_legs(copy, relay)
    return_slot(slot, copy.timeline, True)
    return True


cdef int _recall_helpers(Context* context) except -1:
    """After a device error the driver skips host functions, so none may have waited for these."""
    cdef int number
    with nogil:
        for number in range(RELAY_SLOTS):
            workers.join(&_runners.of_slot[number].task)
    return 0


add_reset_hook(_recall_helpers)
