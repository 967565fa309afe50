"""What all buffers share: shape, views, and how long the memory lives.

The buffer that was made first is the root, and it holds the memory for its views. Each open
buffer, export and running call is a hold on the root. The last to go releases the memory, into
the care of whatever queued work still uses it.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow

from cudamem.buffers.items cimport (
    indexed,
    item_type,
    parse_shape,
    reshaped,
    retyped,
    why_not_viewable,
)
from cudamem.buffers.returns cimport free_later, free_managed_later, unpin_later
from cudamem.driver.cuda cimport CUDA_ERROR_CONTEXT_IS_DESTROYED
from cudamem.driver.loader cimport fail, forked
from cudamem.memory.allocator.arena cimport Request, free_after, free_after_all
from cudamem.memory.allocator.blocks cimport PAGES
from cudamem.memory.peers cimport open_to_peers
from cudamem.memory.pool cimport default_pool
from cudamem.runtime.device cimport (
    DeviceState,
    add_work_of_all_devices,
    find_device,
    notice_libraries,
    notice_resets,
)
from cudamem.runtime.stream cimport (
    LEGACY,
    OWNED,
    add_last_use,
    default_stream,
    reachable_timeline,
    stream_acquire,
    stream_release,
    stream_timeline,
)
from cudamem.runtime.sync.capture cimport add_running_captures
from cudamem.runtime.sync.hazards cimport find_conflicts, forget_range, note_use
from cudamem.runtime.sync.release_queue cimport bound_backlog, defer
from cudamem.runtime.sync.timeline cimport add_point, fence, is_captured, point_now, release, retain

import numpy as np

from cudamem.buffers.items import is_native


cdef extern from "Python.h":
    bint PyObject_IS_GC(object)

cdef enum:
    MAX_WATCHERS = 16  # beyond that, freeing fences the whole context

cdef list _owners_to_drop = []
cdef bint _dropping_owners = False


cdef int set_layout(Buffer buf, object shape, ItemType item) except -1:
    cdef int overflow = 0
    cdef long long length = -1
    buf._item = item
    if type(shape) is int:
        length = PyLong_AsLongLongAndOverflow(shape, &overflow)
    if 0 <= length < (<long long>1 << 40) and item.size < 1 << 20:
        buf._nbytes = length * item.size
    else:
        buf._shape = parse_shape(shape, item.size, &buf._nbytes)
    return 0


cdef int open_on_stream(Buffer buf, Stream stream) except -1:
    """Open a new root with `stream` as its own. Closing it undoes everything, at any point."""
    bound_backlog()
    buf._home = stream_timeline(stream)
    buf._stream = stream
    stream_acquire(stream)
    open_root(buf)
    return 0


cdef int allocate_from(
    Buffer buf, MemPool pool, Stream stream, Backing backing, int owner
) except -1:
    cdef Request request
    if not pool._open or pool._arena.asleep:
        pool.refuse()
    open_on_stream(buf, stream)
    buf._pool = pool
    if buf._nbytes:
        request = Request(buf._nbytes, buf._home, pool._arena.context, backing, owner)
        try:
            buf._block = pool.take(&request, stream, &buf._ptr)
        except BaseException:
            close_buffer(buf)
            raise
        buf._born = buf._block.epoch
        buf._source = DEVICE_POOL
        if buf._born and is_captured(buf._home):
            fence(buf._home, True)
    return 0


cdef int allocate_beside(Buffer buf, Buffer other, Stream stream) except -1:
    """Allocate from the pool of the device buffer `other` if that is open, else the default one."""
    cdef MemPool pool = <MemPool>root_of(other)._pool
    if pool is None or not pool._open:
        pool = default_pool(stream._device)
    return allocate_from(buf, pool, stream, pool._backing, 0)


cdef tuple shape_of(Buffer buf):
    return (buf._nbytes // buf._item.size,) if buf._shape is None else buf._shape


cdef void publish(Buffer buf) noexcept:
    """Before an address gets out, track the writes that its other users must follow."""
    cdef Buffer root = root_of(buf)
    cdef SyncSet none
    if root._ready_wrote and not forked:
        root._ready_wrote = False
        root._tracked = True
        note_use(range_of(root, True), SyncPoint(root._home, root._born), &none)


cdef void guard_owner(Buffer root, SyncPoint point) noexcept:
    """Keep an owner from the collector while `point` runs.

    One that holds its own buffer is a cycle, and would be finalised before the buffer is.
    """
    cdef SyncSet points
    if PyObject_IS_GC(root._owner):
        add_point(&points, point)
        defer(&points, root._owner, None, False)


cdef int refuse_subclass(type cls) except -1:
    raise TypeError(f"{cls.__name__}.__new__ must return a new {cls.__name__}")


cdef bint is_lost(Buffer buf) noexcept:
    cdef Buffer root = root_of(buf)
    return ((root._pool is not None and root._pool._arena.lost_to_reset)
            or (root._home != NULL and root._home.context.dead)
            or (root._pinned_in != NULL and root._pinned_in.dead)
            or (buf._stream is not None and buf._stream._device.context.dead))


cdef int reopen_or_refuse(Buffer buf) except -1:
    """The rest of `require_open`: the buffer is closed, or a device has been reset."""
    cdef int seen = reset_count
    if buf._open:
        notice_resets()
    if not buf._open:
        raise ValueError(f"this {type(buf).__name__} is closed")
    if is_lost(buf):
        fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "using a buffer")
    buf._open = seen
    return 0


cdef Buffer new_view(Buffer buf, uint64_t offset, tuple shape, uint64_t nbytes, ItemType item):
    cdef Buffer view = blank(type(buf))
    require_open(buf)  # checking the arguments may have run any code
    view._base = root_of(buf)
    view._base._holds += 1
    view._open = view._holding = True
    view._ptr = buf._ptr + offset if nbytes else 0
    view._nbytes = nbytes
    view._shape = None if shape is not None and len(shape) == 1 else shape
    view._item = item
    view._stream = buf._stream
    if view._stream is not None:
        stream_acquire(view._stream)
    view._readonly = buf._readonly
    view._on_host = buf._on_host
    return view


cdef Buffer view_on(Buffer buf, Stream stream):
    """A view of all of a device buffer, with `stream` as its own."""
    cdef Buffer view = new_view(buf, 0, buf._shape, buf._nbytes, buf._item)
    if stream is not view._stream:
        stream_acquire(stream)
        _leave_stream(view)
        view._stream = stream
        record_stream(view._base, stream)
    return view


@cython.final
@cython.no_gc_clear
cdef class RecordedStream:
    """A stream that may use a buffer until it is freed."""

    def __dealloc__(self):
        if self.timeline != NULL and not forked:
            release(self.timeline)
            if self.stream is not None:
                stream_release(self.stream)


cdef int record_stream(Buffer root, Stream stream) except -1:
    cdef RecordedStream recorded = RecordedStream.__new__(RecordedStream), other
    recorded.timeline = stream_timeline(stream)
    recorded.stream = stream
    stream_acquire(stream)
    cdef tuple streams = root._recorded_streams or ()
    for other in streams:
        if other.timeline == recorded.timeline:
            return 0
    root._recorded_streams = streams + (recorded,)
    if len(streams) >= MAX_WATCHERS:
        _stop_watching_oldest(root)
    return 0


cdef int _stop_watching_oldest(Buffer root) except -1:
    """A watcher of its whole context, which is never dropped, takes the stream's place."""
    cdef RecordedStream other, oldest = None, stand_in = RecordedStream.__new__(RecordedStream)
    cdef SyncSet none
    cdef list kept = []
    for other in root._recorded_streams:
        if oldest is None and other.stream is not None:
            oldest = other
        else:
            kept.append(other)
    stand_in.timeline = retain(oldest.timeline.context.unknown_streams)
    if is_captured(oldest.timeline):
        root._tracked = True
        note_use(range_of(root, False), point_now(oldest.timeline), &none)
    elif not any([other.timeline == stand_in.timeline for other in kept]):
        kept.append(stand_in)
    root._recorded_streams = tuple(kept)
    return 0


cdef void _add_all_work(Context* context, SyncSet* points) noexcept:
    add_point(points, point_now(context.unknown_streams))
    add_running_captures(context, NULL, 0, points)


cdef int note_export(Buffer root) except -1:
    """Another library is getting the memory, and may use it on any stream of any device."""
    if not root._escaped:
        notice_libraries()
        if (root._source == DEVICE_POOL and root._pool._settled_peers is not None
                and root._block.backing == PAGES):
            open_to_peers(root._pool)
        root._escaped = True
    return 0


cdef void find_library_work(Buffer root, SyncSet* points) noexcept:
    """Add sync points for all that other libraries may have queued on the memory, for the host."""
    cdef RecordedStream recorded
    if not (root._escaped or root._imported):
        return
    add_point(points, point_now(root._home.context.unknown_streams))
    add_work_of_all_devices(points)
    for recorded in root._recorded_streams or ():
        if recorded.timeline.context != root._home.context:
            add_point(points, point_now(recorded.timeline.context.unknown_streams))


cdef void find_recorded_work(Buffer root, SyncSet* points) noexcept:
    """Add sync points for the streams that the memory was recorded on or exported to."""
    cdef RecordedStream recorded
    for recorded in root._recorded_streams or ():
        if recorded.stream is None:
            _add_all_work(recorded.timeline.context, points)
        else:
            add_point(points, point_now(recorded.timeline))
            add_last_use(recorded.stream, recorded.timeline, points)


cdef void find_other_work(Buffer root, SyncSet* points) noexcept:
    """Add sync points for the streams on which the user may have launched kernels on the memory."""
    if root._source == DEVICE_POOL or root._source == UNPOOLED or root._source == MANAGED:
        add_point(points, point_now(root._home))
        add_last_use(root._stream, root._home, points)
    find_recorded_work(root, points)


cdef void find_users(Buffer root, SyncSet* points, bint freeing) noexcept:
    """Add all work that may use the root's memory. If `freeing`, forget that work."""
    # Its address lives on: under other names, in the graph in whose capture it was made, or after
    # a reset, in whatever the driver has allocated since.
    if not freeing or root._source == BORROWED or root._source == REGISTERED or is_lost(root) or (
            root._source == DEVICE_POOL and is_captured(root._home)):
        find_conflicts(range_of(root, True), NULL, points)
    elif root._tracked:
        forget_range(root._ptr, root._ptr + root._nbytes, points)
    find_other_work(root, points)
    if root._escaped:
        _add_all_work(root._home.context, points)
        add_work_of_all_devices(points)


cdef void _release_in_use(Buffer root) noexcept:
    cdef SyncSet points
    find_users(root, &points, True)
    if root._source == DEVICE_POOL:
        (<MemPool>root._pool).put(root._block, &points)
    elif root._source == PINNED_POOL:
        free_after_all(root._pool._arena, root._block, &points)
    elif root._source == UNPOOLED:
        free_later(&points, root._stream._device, root._ptr)
    elif root._source == MANAGED:
        free_managed_later(&points, root._stream._device, root._ptr, root._nbytes)
    elif root._source == BORROWED:
        defer(&points, root._owner, None, False)
    else:
        unpin_later(&points, root._pinned_in, root._ptr, root._nbytes, root._owner)


cdef inline bint _release_unused(Buffer root) noexcept:
    """The fast path: pool memory that has met no stream but its own."""
    cdef Timeline* timeline
    if root._tracked or root._escaped or root._recorded_streams is not None:
        return False
    if root._source == PINNED_POOL:
        free_after(root._pool._arena, root._block, SyncPoint(NULL, 0))
        return True
    if root._source != DEVICE_POOL or not (<MemPool>root._pool)._plain:
        return False
    if root._stream._ownership != LEGACY:
        timeline = reachable_timeline(root._stream) if root._stream._ownership == OWNED else NULL
        release(timeline)  # only compared
        if timeline != root._home:
            return False
    free_after(root._pool._arena, root._block, point_now(root._home))
    return True


cdef inline void _leave_stream(Buffer buf) noexcept:
    cdef Stream stream = buf._stream
    cdef DeviceState device
    if stream is not None:
        # Never None, since a call that `close` overtook on another thread may still look at it.
        if stream._ownership != LEGACY:
            device = stream._device
            if device.context.primary != device.context:
                device = find_device(device.context.ordinal)
            buf._stream = default_stream(device)
        stream_release(stream)


cdef void _drop_owner(Buffer root) noexcept:
    # In a loop, since an owner may hold a buffer that has an owner, and so on past the stack's end.
    global _dropping_owners
    _owners_to_drop.append(root._owner)
    root._owner = None
    if not _dropping_owners:
        _dropping_owners = True
        while _owners_to_drop:
            _owners_to_drop.pop()
        _dropping_owners = False


cdef void release_memory(Buffer root) noexcept:
    if forked:
        return
    if root._source != NOWHERE and not _release_unused(root):
        _release_in_use(root)
    root._source = NOWHERE
    release(root._home)
    root._home = NULL
    _leave_stream(root)
    root._recorded_streams = root._pool = None
    if root._owner is not None:
        _drop_owner(root)


cdef inline void _drop_own_hold(Buffer buf) noexcept:
    if buf._holding:
        buf._holding = False
        if buf._base is None:
            drop_hold(buf)
        else:
            if not forked:
                _leave_stream(buf)
            drop_hold(buf._base)


cdef void close_buffer(Buffer buf) noexcept:
    buf._open = False
    if buf._interface is None:
        _drop_own_hold(buf)


@cython.no_gc_clear
@cython.freelist(16)
cdef class Buffer:
    """Contiguous, C-ordered memory with a shape and a dtype."""

    def __dealloc__(self):
        _drop_own_hold(self)

    @property
    def ptr(self):
        """The address of the first byte; 0 if the buffer is empty."""
        require_open(self)
        root = root_of(self)
        if not root._ptr_was_read:  # copies by address have only the hazard tracker to go by
            root._ptr_was_read = root._tracked = True
            root._ready_wrote = root._born and root._source == DEVICE_POOL
        publish(self)
        return self._ptr

    @property
    def shape(self):
        """The length of each dimension."""
        require_open(self)
        return shape_of(self)

    @property
    def dtype(self):
        """The NumPy dtype, always in the machine's byte order."""
        require_open(self)
        return self._item.dtype

    @property
    def ndim(self):
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self):
        """The number of items."""
        require_open(self)
        return self._nbytes // self._item.size

    @property
    def nbytes(self):
        """The number of bytes."""
        require_open(self)
        return self._nbytes

    @property
    def readonly(self):
        """Whether cudamem refuses to write through this buffer."""
        require_open(self)
        return self._readonly

    @property
    def closed(self):
        """Whether `close` has been called."""
        return not self._open

    def __len__(self):
        shape = self.shape
        if not shape:
            raise TypeError("a 0-d buffer has no length")
        return shape[0]

    def __bool__(self):
        return self.shape[:1] != (0,)

    def __getitem__(self, index):
        require_open(self)
        cdef uint64_t first = 0, count = 0, size = self._item.size
        shape = indexed(shape_of(self), index, &first, &count)
        return new_view(self, first * size, shape, count * size, self._item)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    def reshape(self, *shape):
        """Return a view with another shape. One dimension may be -1."""
        require_open(self)
        parsed = reshaped(shape, self._nbytes, self._item)
        return new_view(self, 0, parsed, self._nbytes, self._item)

    def can_view(self, dtype):
        """Return whether the length and the address suit `view(dtype)`."""
        require_open(self)
        reason = why_not_viewable(self._ptr, self._nbytes, item_type(dtype))
        return reason is None and is_native(np.dtype(dtype))

    def view(self, dtype):
        """Return the same bytes as another dtype.

        The last dimension takes up the change in size; where it cannot, the view is 1-D.
        """
        cdef ItemType item = item_type(dtype)
        require_open(self)
        reason = why_not_viewable(self._ptr, self._nbytes, item)
        if not is_native(np.dtype(dtype)):
            reason = "a buffer is always in the machine's byte order"
        if reason is not None:
            raise ValueError(f"cannot view this buffer as {np.dtype(dtype)}: {reason}")
        return new_view(self, 0, retyped(shape_of(self), self._item, item), self._nbytes, item)

    def as_readonly(self):
        """Return a view that cudamem will not write through, and exports as read-only."""
        view = new_view(self, 0, self._shape, self._nbytes, self._item)
        view._readonly = True
        return view

    def __enter__(self):
        require_open(self)
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __repr__(self):
        name = type(self).__name__
        if not self._open:
            return f"<{name} closed>"
        place = "" if self._on_host else f" on device {self._stream._device.context.ordinal}"
        readonly = ", read-only" if self._readonly else ""
        return f"<{name} {shape_of(self)} {self._item.dtype} at {self._ptr:#x}{place}{readonly}>"
