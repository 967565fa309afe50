"""The memory that a captured graph reads and writes, so that a replay is ordered like any work.

A graph access set holds the buffers that the graph touches, because the hazard tracker forgets the
work on freed memory. Pool blocks that are allocated within the capture are the exception: the
capture may use them again, the hazard tracker remembers them, and their pool keeps them from
everybody else.
"""

cimport cython

from cudamem.buffers.base cimport drop_hold, is_lost, is_pooled, ready_point
from cudamem.driver.cuda cimport CUDA_ERROR_CONTEXT_IS_DESTROYED
from cudamem.driver.loader cimport fail
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.resource cimport Resource
from cudamem.memory.unpooled cimport borrowed_memory
from cudamem.runtime.sync.hazards cimport find_conflicts, generation, note_use
from cudamem.runtime.sync.registry cimport reset_count
from cudamem.runtime.sync.timeline cimport add_point, is_captured, point_now

cdef dict _recording = {}  # by capture id


@cython.final
@cython.no_gc_clear
cdef class GraphAccessSet:
    """What one graph touches. It records from `start` until `finish`."""

    def __cinit__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.held, self.resources, self.reset_count = {}, [], reset_count

    def __del__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        # Not in __dealloc__: by then the collector may have emptied the dict.
        cdef Buffer root
        held, self.held = self.held, {}
        for root in held.values():
            drop_hold(root)

    cdef int start(self, uint64_t capture_id) except -1:
        self.capture_id = capture_id
        _recording[capture_id] = self
        return 0

    cdef int finish(self) except -1:
        cdef long uses = 0, writes = 0
        cdef uint64_t low = 0
        _recording.pop(self.capture_id, None)
        # Neighbours stay apart, as they are in the hazard tracker, so that a replay finds each at
        # once.
        for edge in self.edges:
            if uses:
                self.ranges.push_back(AccessedRange(Range(low, edge.first, writes != 0), NULL))
            low = edge.first
            uses += edge.second.uses
            writes += edge.second.writes
        self.edges.clear()
        return 0

    cdef void hold(self, Buffer root) noexcept:
        if id(root) not in self.held:
            self.held[id(root)] = root
            root._holds += 1
            if root._resource is borrowed_memory:
                self.add_resource(root)

    cdef void add_resource(self, Buffer root) noexcept:
        self.resources.append(root._resource)
        self.addresses.push_back(root._ptr)

    cdef int require_alive(self) except -1:
        """After a reset: the graph may be on another device than some of its memory was."""
        cdef Buffer root
        for root in self.held.values():
            if is_lost(root):
                fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "using a graph's buffer")
        self.reset_count = reset_count
        return 0

    cdef bint repeats(self, Timeline* timeline) noexcept:
        """Whether the only tracked use of these bytes is the last replay, on `timeline`."""
        return (self.generation == generation and not self.ranges.empty()
                and self.ranges[0].sole_use.point.timeline == timeline)

    cdef void end_calls(self, size_t count) noexcept:
        cdef size_t index
        for index in range(count):
            (<Resource>self.resources[index]).end_call(self.addresses[index])

    cdef int begin_replay(self, Timeline* timeline, SyncSet* awaited) except -1:
        """Add what a replay must wait for. Unless this raises, `end_replay` must follow."""
        cdef size_t begun = 0
        if self.reset_count != reset_count:
            self.require_alive()
        try:
            while begun < self.addresses.size():
                begun += 1
                (<Resource>self.resources[begun - 1]).begin_call(self.addresses[begun - 1])
        except BaseException:
            self.end_calls(begun)
            raise
        for point in self.prior:
            if point.timeline != timeline:
                add_point(awaited, point)
        if not self.repeats(timeline):
            for accessed in self.ranges:
                find_conflicts(accessed.range, timeline, awaited)
        return 0

    cdef void end_replay(self, SyncPoint done, SyncSet* awaited) noexcept:
        """Enter a replay in the hazard tracker. `done` has no timeline if nothing was queued."""
        cdef size_t index
        cdef uint64_t before = generation
        self.end_calls(self.addresses.size())
        if done.timeline == NULL:
            return
        if self.repeats(done.timeline):
            for accessed in self.ranges:
                accessed.sole_use.point.epoch = max(accessed.sole_use.point.epoch, done.epoch)
            return
        for index in range(self.ranges.size()):
            self.ranges[index].sole_use = note_use(self.ranges[index].range, done, awaited)
        self.generation = before  # already past, if any range had no sole use


cdef void note_captured(Timeline* timeline, Range used, Buffer root) noexcept:
    """Add a use by captured work, if the capture is cudamem's own. `root` may be None."""
    cdef GraphAccessSet accesses = _recording.get(timeline.driver_id)
    if accesses is None or used.low == used.high:
        return
    cdef Edge* low = &accesses.edges[used.low]
    cdef Edge* high = &accesses.edges[used.high]
    low.uses += 1
    low.writes += used.write
    high.uses -= 1
    high.writes -= used.write
    if root is None:
        return
    cdef Timeline* origin = root._allocation.timeline
    cdef bint inside = origin != NULL and is_captured(origin)
    if is_pooled(root) and root._pool not in accesses.resources:
        accesses.add_resource(root)
    if inside and is_pooled(root) and origin.driver_id == timeline.driver_id:
        return
    accesses.hold(root)
    if not root._allocation.ready_epoch:
        return
    if not inside:
        add_point(&accesses.prior, ready_point(root))
    elif root._resource is borrowed_memory:  # the import could not wait for the default stream
        add_point(&accesses.prior, point_now(timeline.context.legacy))
