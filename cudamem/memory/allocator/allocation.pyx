"""Deciding which queued work may still use an allocation, for buffers and native clients alike."""

from libc.stdint cimport UINT64_MAX

from cudamem.driver.capturing cimport CAPTURING
from cudamem.runtime.sync.capture cimport add_running_captures, notice_capture
from cudamem.runtime.sync.capture_probe cimport capture_is_running
from cudamem.runtime.sync.registry cimport OURS, SyncPoint, retain_timeline
from cudamem.runtime.sync.timeline cimport (
    add_point,
    fence_foreign,
    is_captured,
    known_finished,
    point_now,
)

cdef enum:
    MOST_RECORDED = 64  # twice the streams that PyTorch has of each priority


cdef bint _is_recorded(Allocation* allocation, Timeline* timeline) noexcept nogil:
    for point in allocation.recorded:
        if point.timeline == timeline:
            return True
    return False


cdef void _merge_oldest(Allocation* allocation) noexcept nogil:
    """Let all the work of its context stand for the oldest stream. Nothing can for a live graph."""
    cdef size_t index
    for index in range(allocation.recorded.size()):
        oldest = allocation.recorded[index].timeline
        everything = oldest.context.unknown_streams
        if oldest == everything or (
                is_captured(oldest) and not known_finished(SyncPoint(oldest, UINT64_MAX - 1))):
            continue
        allocation.recorded.erase(index)
        if not _is_recorded(allocation, everything):
            allocation.recorded.adopt(SyncPoint(retain_timeline(everything), 0))
        return


cdef void add_recorded_stream(Allocation* allocation, Timeline* timeline) noexcept nogil:
    """Count all the work on a stream, up to the free, as using the memory."""
    if not _is_recorded(allocation, timeline):
        if allocation.recorded.size() >= MOST_RECORDED:
            _merge_oldest(allocation)
        allocation.recorded.adopt(SyncPoint(retain_timeline(timeline), 0))


cdef void _add_one_stream(Timeline* known, Timeline* current, SyncSet* work) noexcept nogil:
    """Add everything queued so far on one stream. It takes over the reference to `current`."""
    add_point(work, point_now(known))
    if current == NULL:
        add_running_captures(known.context, known.handle.load(), 0, work)
        # What a graph made is read between replays, on streams that nobody names.
        if is_captured(known) and not capture_is_running(known.driver_id):
            add_point(work, point_now(known.context.unknown_streams))
        return
    add_point(work, point_now(current))
    # Somebody else's stream can be fenced only now, while it is known to be alive.
    if current.kind.load() != OURS and fence_foreign(current) == CAPTURING:
        notice_capture(current.context, current.handle.load())
    release_timeline(current)


cdef void add_recorded_work(
    Allocation* allocation, FollowStream follow, void* holder, SyncSet* work
) noexcept nogil:
    """Add the work on the streams that the memory was recorded on."""
    cdef SyncSet streams  # a copy, since `follow` may run code that records more
    for point in allocation.recorded:
        streams.adopt(SyncPoint(retain_timeline(point.timeline), 0))
    for point in streams:
        _add_one_stream(point.timeline, follow(holder, point.timeline), work)


cdef void add_stream_work(
    Allocation* allocation, FollowStream follow, void* holder, SyncSet* work
) noexcept nogil:
    """Add the work on every stream that may be using the memory."""
    if allocation.on_allocation_stream:
        _add_one_stream(allocation.timeline, follow(holder, allocation.timeline), work)
    add_recorded_work(allocation, follow, holder, work)
    if allocation.on_unknown_streams:
        _add_one_stream(allocation.timeline.context.unknown_streams, NULL, work)
