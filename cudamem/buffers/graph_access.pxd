cimport cython
from libc.stdint cimport uint64_t
from libcpp.map cimport map
from libcpp.vector cimport vector

from cudamem.buffers.base cimport Buffer
from cudamem.runtime.sync.hazards cimport Range, RangeUse
from cudamem.runtime.sync.registry cimport SyncPoint, SyncSet, Timeline


cdef struct Edge:  # how many more uses cover the bytes after an address than before it
    long uses
    long writes


cdef struct AccessedRange:
    Range range
    RangeUse* sole_use  # as of `GraphAccessSet.generation`


@cython.final
cdef class GraphAccessSet:
    cdef uint64_t capture_id
    cdef map[uint64_t, Edge] edges
    cdef vector[AccessedRange] ranges  # disjoint; made from the edges when the capture ends
    cdef SyncSet prior  # work outside the hazard tracker that a replay must follow
    cdef dict held  # roots, by id
    cdef list resources  # on which a replay is a call: each pool once, and each borrowed buffer's
    cdef vector[uint64_t] addresses  # for those calls
    cdef int reset_count  # at which all of its memory was last known to be alive
    cdef uint64_t generation  # the hazard tracker's, if the last replay was each range's sole use

    cdef int start(self, uint64_t capture_id) except -1
    cdef int finish(self) except -1
    cdef void hold(self, Buffer root) noexcept
    cdef int require_alive(self) except -1
    cdef void add_resource(self, Buffer root) noexcept
    cdef void end_calls(self, size_t count) noexcept
    cdef bint repeats(self, Timeline*) noexcept
    cdef int begin_replay(self, Timeline*, SyncSet* awaited) except -1
    cdef void end_replay(self, SyncPoint done, SyncSet* awaited) noexcept


cdef void note_captured(Timeline*, Range, Buffer root) noexcept
