"""Which queued work reads and writes which bytes.

One table, keyed by address, covers host and device memory alike. So views, imports and arrays
that share bytes are ordered without knowing of each other. The GIL guards it.
"""

from cython.operator cimport dereference, predecrement, preincrement
from libcpp.map cimport map
from libcpp.vector cimport vector

from cudamem.runtime.deferred cimport POLL, Patience, add_chore
from cudamem.runtime.timeline cimport (
    is_captured,
    known_finished,
    poll,
    release,
    retain,
    tickets_add,
)

cdef enum:
    SWEEP_SLACK = 1024

cdef cppclass Segment:  # bytes that have the same uses
    uint64_t high
    vector[Use] uses

ctypedef map[uint64_t, Segment] Segments
ctypedef map[uint64_t, Segment].iterator Cursor

cdef Segments* _segments = new Segments()
cdef size_t _sweep_at = SWEEP_SLACK
generation = 1


cdef inline Segment* _at(Cursor cursor) noexcept:
    return &dereference(cursor).second


cdef inline bint _starts_before(Cursor cursor, uint64_t address) noexcept:
    return cursor != _segments.end() and dereference(cursor).first < address


cdef inline Cursor _first_reaching(uint64_t address) noexcept:
    cdef Cursor cursor = _segments.upper_bound(address), previous = cursor
    if cursor != _segments.begin() and _at(predecrement(previous)).high > address:
        return previous
    return cursor


cdef void _split(uint64_t address) noexcept:
    cdef Cursor cursor = _first_reaching(address)
    if _starts_before(cursor, address):
        segment = _at(cursor)
        _segments[0][address] = segment[0]
        segment.high = address
        for use in segment.uses:
            retain(use.ticket.timeline)


cdef Cursor _erase(Cursor cursor) noexcept:
    segment = _at(cursor)
    for use in segment.uses:
        release(use.ticket.timeline)
    return _segments.erase(cursor)


cdef void find_conflicts(Range wanted, Timeline* ignored, Tickets* found) noexcept:
    """Add the unfinished work, on timelines other than `ignored`, that `wanted` must follow."""
    cdef Cursor cursor = _first_reaching(wanted.low)
    while _starts_before(cursor, wanted.high):
        segment = _at(cursor)
        for use in segment.uses:
            if use.ticket.timeline != ignored and (use.write or wanted.write):
                tickets_add(found, use.ticket)
        preincrement(cursor)


cdef void find_inherited(Range wanted, Timeline* timeline, Tickets* found) noexcept:
    """Add the work on `timeline` that stands for other work, which may not have finished."""
    cdef Cursor cursor = _first_reaching(wanted.low)
    while _starts_before(cursor, wanted.high):
        segment = _at(cursor)
        for use in segment.uses:
            if use.ticket.timeline == timeline:
                tickets_add(found, Ticket(timeline, use.inherited))
        preincrement(cursor)


cdef inline bint _superseded(Use old, Use new_use, Tickets* awaited) noexcept:
    if old.ticket.timeline == new_use.ticket.timeline:
        return new_use.write == old.write or (
            new_use.write and new_use.ticket.epoch >= old.ticket.epoch)
    if known_finished(old.ticket):
        return True
    # A graph may be replayed at any time, so it neither stands for other work nor other for it.
    if (not new_use.write or is_captured(old.ticket.timeline)
            or is_captured(new_use.ticket.timeline)):
        return False
    # Another thread may have added a use since this write looked for conflicts.
    for ticket in awaited[0]:
        if ticket.timeline == old.ticket.timeline and ticket.epoch >= old.ticket.epoch:
            return True
    return False


cdef void _add_use(Segment* segment, Use use, Tickets* awaited) noexcept:
    cdef size_t kept = 0, count = segment.uses.size()
    # Streams that only ever read, and are gone, would otherwise pile up.
    cdef bint crowded = count >= 16 and count & (count - 1) == 0
    retain(use.ticket.timeline)
    for old in segment.uses:
        if not (_superseded(old, use, awaited) or (crowded and poll(old.ticket))):
            segment.uses[kept] = old
            kept += 1
            continue
        if old.ticket.timeline == use.ticket.timeline:  # threads may note uses out of order
            use.ticket.epoch = max(use.ticket.epoch, old.ticket.epoch)
            use.inherited = max(use.inherited, old.inherited)
        elif not known_finished(old.ticket):
            use.inherited = use.ticket.epoch
        release(old.ticket.timeline)
    segment.uses.resize(kept)
    segment.uses.push_back(use)


cdef inline bint _same_single_use(Segment* a, Segment* b) noexcept:
    return (a.uses.size() == b.uses.size() == 1 and a.uses[0].write == b.uses[0].write
            and a.uses[0].ticket.timeline == b.uses[0].ticket.timeline
            and a.uses[0].ticket.epoch == b.uses[0].ticket.epoch
            and a.uses[0].inherited == b.uses[0].inherited)


cdef inline Use* _sole_use(Segment* segment, Timeline* timeline) noexcept:
    """The use on `timeline`, if the segment has no other that work there could have to follow."""
    cdef Use* sole = NULL
    cdef size_t index
    for index in range(segment.uses.size()):
        if sole == NULL and segment.uses[index].ticket.timeline == timeline:
            sole = &segment.uses[index]
        elif is_captured(timeline) or not is_captured(segment.uses[index].ticket.timeline):
            return NULL
    return sole


cdef Use* note_use(Range used, Ticket ticket, Tickets* awaited) noexcept:
    """Record work that was queued after waiting for the tickets `awaited`.

    If it only repeats the sole use of just these bytes, return that, good for this `generation`.
    """
    global generation
    cdef Use* sole
    cdef Use use = Use(ticket, used.write, 0)
    cdef Cursor cursor = _segments.find(used.low)
    cdef uint64_t address = used.low
    cdef Segment* previous = NULL
    if cursor != _segments.end() and _at(cursor).high == used.high:
        sole = _sole_use(_at(cursor), ticket.timeline)
        if sole != NULL and sole.write == used.write:
            sole.ticket.epoch = max(sole.ticket.epoch, ticket.epoch)
            return sole
    generation += 1
    if _segments.size() > _sweep_at:
        _sweep(True)
    _split(used.low)
    _split(used.high)
    while address < used.high:
        cursor = _segments.lower_bound(address)
        if not _starts_before(cursor, address + 1):
            _segments[0][address].high = (
                dereference(cursor).first if _starts_before(cursor, used.high) else used.high)
            cursor = _segments.find(address)
        _add_use(_at(cursor), use, awaited)
        address = _at(cursor).high
        if previous != NULL and _same_single_use(previous, _at(cursor)):
            previous.high = address
            _erase(cursor)
        else:
            previous = _at(cursor)
    return NULL


cdef void forget_range(uint64_t low, uint64_t high, Tickets* found) noexcept:
    """Move every unfinished use of memory that is being freed to `found`."""
    global generation
    generation += 1
    _split(low)
    _split(high)
    cdef Cursor cursor = _segments.lower_bound(low)
    while _starts_before(cursor, high):
        segment = _at(cursor)
        for use in segment.uses:
            tickets_add(found, use.ticket)
        cursor = _erase(cursor)


cdef void _sweep(bint ask_driver) noexcept:
    global _sweep_at, generation
    generation += 1
    cdef Cursor cursor = _segments.begin()
    cdef size_t kept
    while cursor != _segments.end():
        kept = 0
        segment = _at(cursor)
        for use in segment.uses:
            if known_finished(use.ticket) or (ask_driver and poll(use.ticket)):
                release(use.ticket.timeline)
            else:
                segment.uses[kept] = use
                kept += 1
        segment.uses.resize(kept)
        cursor = preincrement(cursor) if kept else _segments.erase(cursor)
    _sweep_at = 2 * _segments.size() + SWEEP_SLACK


cdef void _sweep_when_idle(Patience patience) noexcept:
    if patience > POLL:
        _sweep(False)


add_chore(_sweep_when_idle)
