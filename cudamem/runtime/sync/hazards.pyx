"""The hazard tracker: which queued work reads and writes which bytes.

One table, keyed by address, covers host and device memory alike. So views, imports and arrays
that share bytes are ordered without knowing of each other. The GIL guards it.
"""

from cython.operator cimport dereference, predecrement, preincrement
from libcpp.map cimport map
from libcpp.vector cimport vector

from cudamem.runtime.sync.registry cimport release_timeline, retain_timeline
from cudamem.runtime.sync.timeline cimport add_point, is_captured, known_finished, poll

cdef enum:
    SWEEP_SLACK = 1024

cdef cppclass Interval:  # bytes that have the same uses
    uint64_t high
    vector[RangeUse] uses

ctypedef map[uint64_t, Interval] Intervals
ctypedef map[uint64_t, Interval].iterator Cursor

cdef Intervals* _intervals = new Intervals()
cdef size_t _sweep_at = SWEEP_SLACK
generation = 1


cdef inline Interval* _at(Cursor cursor) noexcept:
    return &dereference(cursor).second


cdef inline bint _starts_before(Cursor cursor, uint64_t address) noexcept:
    return cursor != _intervals.end() and dereference(cursor).first < address


cdef inline Cursor _first_reaching(uint64_t address) noexcept:
    cdef Cursor cursor = _intervals.upper_bound(address), previous = cursor
    if cursor != _intervals.begin() and _at(predecrement(previous)).high > address:
        return previous
    return cursor


cdef void _split(uint64_t address) noexcept:
    cdef Cursor cursor = _first_reaching(address)
    if _starts_before(cursor, address):
        interval = _at(cursor)
        _intervals[0][address] = interval[0]
        interval.high = address
        for use in interval.uses:
            retain_timeline(use.point.timeline)


cdef Cursor _erase(Cursor cursor) noexcept:
    interval = _at(cursor)
    for use in interval.uses:
        release_timeline(use.point.timeline)
    return _intervals.erase(cursor)


cdef void find_conflicts(Range wanted, Timeline* ignored, SyncSet* found) noexcept:
    """Add the unfinished work, on timelines other than `ignored`, that `wanted` must follow."""
    cdef Cursor cursor = _first_reaching(wanted.low)
    while _starts_before(cursor, wanted.high):
        interval = _at(cursor)
        for use in interval.uses:
            if use.point.timeline != ignored and (use.write or wanted.write):
                add_point(found, use.point)
        preincrement(cursor)


cdef void find_inherited(Range wanted, Timeline* timeline, SyncSet* found) noexcept:
    """Add the work on `timeline` that stands for other work, which may not have finished."""
    cdef Cursor cursor = _first_reaching(wanted.low)
    while _starts_before(cursor, wanted.high):
        interval = _at(cursor)
        for use in interval.uses:
            if use.point.timeline == timeline:
                add_point(found, SyncPoint(timeline, use.inherited))
        preincrement(cursor)


cdef inline bint _superseded(RangeUse old, RangeUse new_use, SyncSet* awaited) noexcept:
    if old.point.timeline == new_use.point.timeline:
        return new_use.write == old.write or (
            new_use.write and new_use.point.epoch >= old.point.epoch)
    if known_finished(old.point):
        return True
    # A graph may be replayed at any time, so it neither stands for other work nor other for it.
    if (not new_use.write or is_captured(old.point.timeline)
            or is_captured(new_use.point.timeline)):
        return False
    # Another thread may have added a use since this write looked for conflicts.
    for point in awaited[0]:
        if point.timeline == old.point.timeline and point.epoch >= old.point.epoch:
            return True
    return False


cdef void _add_use(Interval* interval, RangeUse use, SyncSet* awaited) noexcept:
    cdef size_t kept = 0, count = interval.uses.size()
    # Streams that only ever read, and are gone, would otherwise pile up.
    cdef bint crowded = count >= 16 and count & (count - 1) == 0
    retain_timeline(use.point.timeline)
    for old in interval.uses:
        if not (_superseded(old, use, awaited) or (crowded and poll(old.point))):
            interval.uses[kept] = old
            kept += 1
            continue
        if old.point.timeline == use.point.timeline:  # threads may note uses out of order
            use.point.epoch = max(use.point.epoch, old.point.epoch)
            use.inherited = max(use.inherited, old.inherited)
        elif not known_finished(old.point):
            use.inherited = use.point.epoch
        release_timeline(old.point.timeline)
    interval.uses.resize(kept)
    interval.uses.push_back(use)


cdef inline bint _same_single_use(Interval* a, Interval* b) noexcept:
    return (a.uses.size() == b.uses.size() == 1 and a.uses[0].write == b.uses[0].write
            and a.uses[0].point.timeline == b.uses[0].point.timeline
            and a.uses[0].point.epoch == b.uses[0].point.epoch
            and a.uses[0].inherited == b.uses[0].inherited)


cdef inline RangeUse* _sole_use(Interval* interval, Timeline* timeline) noexcept:
    """The use on `timeline`, if the interval has no other that work there could have to follow."""
    cdef RangeUse* sole = NULL
    cdef size_t index
    for index in range(interval.uses.size()):
        if sole == NULL and interval.uses[index].point.timeline == timeline:
            sole = &interval.uses[index]
        elif is_captured(timeline) or not is_captured(interval.uses[index].point.timeline):
            return NULL
    return sole


cdef RangeUse* note_use(Range used, SyncPoint point, SyncSet* awaited) noexcept:
    """Record work that was queued after waiting for the sync points `awaited`.

    If it only repeats the sole use of just these bytes, return that, good for this `generation`.
    """
    global generation
    cdef RangeUse* sole
    cdef RangeUse use = RangeUse(point, used.write, 0)
    cdef Cursor cursor = _intervals.find(used.low)
    cdef uint64_t address = used.low
    cdef Interval* previous = NULL
    if cursor != _intervals.end() and _at(cursor).high == used.high:
        sole = _sole_use(_at(cursor), point.timeline)
        if sole != NULL and sole.write == used.write:
            sole.point.epoch = max(sole.point.epoch, point.epoch)
            return sole
    generation += 1
    if _intervals.size() > _sweep_at:
        _sweep(ask_driver=True)
    _split(used.low)
    _split(used.high)
    while address < used.high:
        cursor = _intervals.lower_bound(address)
        if not _starts_before(cursor, address + 1):
            _intervals[0][address].high = (
                dereference(cursor).first if _starts_before(cursor, used.high) else used.high)
            cursor = _intervals.find(address)
        _add_use(_at(cursor), use, awaited)
        address = _at(cursor).high
        if previous != NULL and _same_single_use(previous, _at(cursor)):
            previous.high = address
            _erase(cursor)
        else:
            previous = _at(cursor)
    return NULL


cdef void forget_range(uint64_t low, uint64_t high, SyncSet* found) noexcept:
    """Move every unfinished use of memory that is being freed to `found`."""
    global generation
    generation += 1
    _split(low)
    _split(high)
    cdef Cursor cursor = _intervals.lower_bound(low)
    while _starts_before(cursor, high):
        interval = _at(cursor)
        for use in interval.uses:
            add_point(found, use.point)
        cursor = _erase(cursor)


cdef void _sweep(bint ask_driver) noexcept:
    global _sweep_at, generation
    generation += 1
    cdef Cursor cursor = _intervals.begin()
    cdef size_t kept
    while cursor != _intervals.end():
        kept = 0
        interval = _at(cursor)
        for use in interval.uses:
            if known_finished(use.point) or (ask_driver and poll(use.point)):
                release_timeline(use.point.timeline)
            else:
                interval.uses[kept] = use
                kept += 1
        interval.uses.resize(kept)
        cursor = preincrement(cursor) if kept else _intervals.erase(cursor)
    _sweep_at = 2 * _intervals.size() + SWEEP_SLACK


cdef void forget_finished_uses() noexcept:
    _sweep(ask_driver=False)
