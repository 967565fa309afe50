from libc.stdint cimport uint64_t

from cudamem.runtime.sync.registry cimport SyncPoint, SyncSet, Timeline


cdef enum:  # for `write`
    READ
    WRITE

cdef struct Range:
    uint64_t low
    uint64_t high
    bint write

cdef struct RangeUse:
    SyncPoint point
    bint write
    uint64_t inherited  # the last epoch at which it took the place of another timeline's use

# Changes whenever anything but the epoch of a sole use does.
cdef uint64_t generation

cdef void find_conflicts(Range, Timeline* ignored, SyncSet* found) noexcept
cdef void find_inherited(Range, Timeline*, SyncSet* found) noexcept
cdef RangeUse* note_use(Range, SyncPoint, SyncSet* awaited) noexcept
cdef void forget_range(uint64_t low, uint64_t high, SyncSet* found) noexcept
cdef void forget_finished_uses() noexcept
