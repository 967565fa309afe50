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
    uint64_t inherited  # the latest epoch at which it replaced an unfinished use on another stream

# It rises when the table changes, which invalidates every remembered `RangeUse*`.
cdef uint64_t generation

cdef void find_conflicts(Range, Timeline* ignored, SyncSet* found) noexcept
cdef void find_inherited(Range, Timeline*, SyncSet* found) noexcept
cdef RangeUse* note_use(Range, SyncPoint, SyncSet* awaited) noexcept
cdef void forget_range(uint64_t low, uint64_t high, SyncSet* found) noexcept
cdef void forget_finished_uses() noexcept
