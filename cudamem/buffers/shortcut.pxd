# A short cut for a small fill or copy on the default stream, when it only repeats the last or
# gives a new buffer its first contents.
#
# Nothing need be waited for or looked up, so in place of an Operation there is:
#
#     begin_short; with nogil: enter, the driver call, leave; note_repeat or note_first; end_short

from cudamem.buffers.base cimport DEVICE_POOL, Buffer, drop_hold, range_of
from cudamem.buffers.operation cimport LONG, repeats
from cudamem.memory.pool cimport MemPool
from cudamem.runtime.stream cimport LEGACY
from cudamem.runtime.sync.hazards cimport note_use
from cudamem.runtime.sync.registry cimport SyncSet, Timeline, reset_count
from cudamem.runtime.sync.timeline cimport point_now


cdef inline bint can_repeat(Buffer buf, Timeline* timeline, bint write) noexcept:
    return buf._open == reset_count and repeats(buf, timeline, write)


cdef inline bint begin_short(Buffer buf, Buffer root) noexcept:
    """Hold a device buffer for a use on `root._home`, if the short cut serves."""
    if not (root._source == DEVICE_POOL and buf._open == reset_count
            and buf._stream._ownership == LEGACY and buf._stream._timeline == root._home
            and buf._nbytes < LONG and root._home.eager_fences.load() <= 0
            and not root._pool._arena.asleep):
        return False
    root._holds += 1
    (<MemPool>root._pool)._calls += 1
    return True


cdef inline bint begin_repeat(Buffer buf, Buffer root, bint write) noexcept:
    return repeats(buf, root._home, write) and begin_short(buf, root)


cdef inline void _note_afresh(Buffer buf, Timeline* timeline, bint write) noexcept:
    cdef SyncSet none
    note_use(range_of(buf, write), point_now(timeline), &none)


cdef inline void note_repeat(Buffer buf, Timeline* timeline, bint write) noexcept:
    if repeats(buf, timeline, write):
        buf._sole_use.point.epoch = point_now(timeline).epoch
    else:  # another thread has been at the hazard tracker
        _note_afresh(buf, timeline, write)


cdef inline void note_first(Buffer root) noexcept:
    root._born = point_now(root._home).epoch
    root._ready_wrote = True


cdef inline void end_short(Buffer root) noexcept:
    """It comes last, because releasing memory can run any code."""
    (<MemPool>root._pool)._calls -= 1
    drop_hold(root)
