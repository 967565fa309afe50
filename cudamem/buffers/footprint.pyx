"""The memory that a captured graph reads and writes, so that a replay is ordered like any work.

A footprint holds the buffers that the graph touches, because the ledger forgets the work on freed
memory. Pool blocks that are allocated within the capture are the exception: the capture may use
them again, the ledger remembers them, and their pool keeps them from everybody else.
"""

cimport cython

from cudamem.buffers.base cimport BORROWED, DEVICE_POOL, drop_hold, is_alias, is_lost
from cudamem.buffers.ledger cimport find_conflicts, generation, note_use
from cudamem.driver.cuda cimport CUDA_ERROR_CONTEXT_IS_DESTROYED
from cudamem.driver.loader cimport fail, forked
from cudamem.memory.pool cimport (
    MemPool,
    begin_alias_call,
    end_alias_call,
    refuse_if_asleep,
    sleeping_pools,
)
from cudamem.runtime.registry cimport era
from cudamem.runtime.timeline cimport is_captured, ticket_now, tickets_add, tickets_clear

cdef dict _recording = {}  # by capture id


@cython.final
@cython.no_gc_clear
cdef class Footprint:
    """What one graph touches. It records from `start` until `finish`."""

    def __cinit__(self):
        self.held, self.pools, self.era = {}, [], era

    def __del__(self):
        # Not in __dealloc__: by then the collector may have emptied the dict.
        cdef Buffer root
        held, self.held = self.held, {}
        for root in held.values():
            drop_hold(root)

    def __dealloc__(self):
        if not forked:
            tickets_clear(&self.prior)

    cdef int start(self, uint64_t capture_id) except -1:
        self.capture_id = capture_id
        _recording[capture_id] = self
        return 0

    cdef int finish(self) except -1:
        cdef long uses = 0, writes = 0
        cdef uint64_t low = 0
        _recording.pop(self.capture_id, None)
        # Neighbours stay apart, as they are in the ledger, so that a replay finds each at once.
        for edge in self.edges:
            if uses:
                self.pieces.push_back(Piece(Range(low, edge.first, writes != 0), NULL))
            low = edge.first
            uses += edge.second.uses
            writes += edge.second.writes
        self.edges.clear()
        return 0

    cdef void hold(self, Buffer root) noexcept:
        if id(root) not in self.held:
            self.held[id(root)] = root
            root._holds += 1
            if is_alias(root):
                self.aliases.push_back(root._ptr)

    cdef int require_alive(self) except -1:
        """After a reset: the graph may be on another device than some of its memory was."""
        cdef Buffer root
        for root in self.held.values():
            if is_lost(root):
                fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "using a graph's buffer")
        self.era = era
        return 0

    cdef bint repeats(self, Timeline* timeline) noexcept:
        """Whether the ledger holds nothing for these bytes but the last replay, on `timeline`."""
        return (self.generation == generation and not self.pieces.empty()
                and self.pieces[0].sole_use.ticket.timeline == timeline)

    cdef int require_awake(self) except -1:
        cdef MemPool pool
        cdef size_t index
        if sleeping_pools:
            for index in range(self.pieces.size()):
                refuse_if_asleep(self.pieces[index].range.low)
        for pool in self.pools:
            if pool._arena.asleep:
                pool.refuse()
        return 0

    cdef int begin_replay(self, Timeline* timeline, Tickets* awaited) except -1:
        """Add what a replay must wait for. Unless this raises, `end_replay` must follow."""
        cdef MemPool pool
        if self.era != era:
            self.require_alive()
        for pool in self.pools:
            pool._calls += 1
        for address in self.aliases:
            begin_alias_call(address)
        try:
            self.require_awake()
        except BaseException:
            self.end_replay(Ticket(NULL, 0), awaited)
            raise
        for ticket in self.prior:
            if ticket.timeline != timeline:
                tickets_add(awaited, ticket)
        if not self.repeats(timeline):
            for piece in self.pieces:
                find_conflicts(piece.range, timeline, awaited)
        return 0

    cdef void end_replay(self, Ticket done, Tickets* awaited) noexcept:
        """Enter a replay in the ledger. `done` has no timeline if nothing was queued."""
        cdef MemPool pool
        cdef size_t index
        cdef uint64_t before = generation
        for pool in self.pools:
            pool._calls -= 1
        for address in self.aliases:
            end_alias_call(address)
        if done.timeline == NULL:
            return
        if self.repeats(done.timeline):
            for piece in self.pieces:
                piece.sole_use.ticket.epoch = max(piece.sole_use.ticket.epoch, done.epoch)
            return
        for index in range(self.pieces.size()):
            self.pieces[index].sole_use = note_use(self.pieces[index].range, done, awaited)
        self.generation = before  # already past, if any piece had no sole use


cdef void note_captured(Timeline* timeline, Range used, Buffer root) noexcept:
    """Add a use by captured work, if the capture is cudamem's own. `root` may be None."""
    cdef Footprint footprint = _recording.get(timeline.driver_id)
    if footprint is None or used.low == used.high:
        return
    cdef Edge* low = &footprint.edges[used.low]
    cdef Edge* high = &footprint.edges[used.high]
    low.uses += 1
    low.writes += used.write
    high.uses -= 1
    high.writes -= used.write
    if root is None:
        return
    cdef bint inside = root._home != NULL and is_captured(root._home)
    if root._source == DEVICE_POOL and root._pool not in footprint.pools:
        footprint.pools.append(root._pool)
    if inside and root._source == DEVICE_POOL and root._home.driver_id == timeline.driver_id:
        return
    footprint.hold(root)
    if inside and root._source == BORROWED:  # the import could not wait for the default stream
        tickets_add(&footprint.prior, ticket_now(timeline.context.legacy))
    elif root._born and not inside:
        tickets_add(&footprint.prior, Ticket(root._home, root._born))
