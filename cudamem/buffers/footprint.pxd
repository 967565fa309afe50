cimport cython
from libc.stdint cimport uint64_t
from libcpp.map cimport map
from libcpp.vector cimport vector

from cudamem.buffers.base cimport Buffer
from cudamem.buffers.ledger cimport Range, Use
from cudamem.runtime.timeline cimport Ticket, Tickets, Timeline


cdef struct Edge:  # how many more uses cover the bytes after an address than before it
    long uses
    long writes


cdef struct Piece:
    Range range
    Use* sole_use  # as of `Footprint.generation`


@cython.final
cdef class Footprint:
    cdef uint64_t capture_id
    cdef map[uint64_t, Edge] edges
    cdef vector[Piece] pieces  # disjoint; made from the edges when the capture ends
    cdef Tickets prior  # work outside the ledger that a replay must follow
    cdef dict held  # roots, by id
    cdef vector[uint64_t] aliases  # the addresses of those that are borrowed
    cdef list pools
    cdef int era  # in which all of its memory was last known to be alive
    cdef uint64_t generation  # of the ledger, if every piece had a sole use at the last replay

    cdef int start(self, uint64_t capture_id) except -1
    cdef int finish(self) except -1
    cdef void hold(self, Buffer root) noexcept
    cdef int require_alive(self) except -1
    cdef int require_awake(self) except -1
    cdef bint repeats(self, Timeline*) noexcept
    cdef int begin_replay(self, Timeline*, Tickets* awaited) except -1
    cdef void end_replay(self, Ticket done, Tickets* awaited) noexcept


cdef void note_captured(Timeline*, Range, Buffer root) noexcept
