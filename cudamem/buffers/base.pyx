"""What all buffers share: shape, views, and how long the memory lives.

The buffer that was made first is the root, and it holds the memory for its views. Each open
buffer, export and running call is a hold on the root. The last to go frees the memory, which
is reused only after the queued work that still uses it.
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
from cudamem.driver.cuda cimport CUDA_ERROR_CONTEXT_IS_DESTROYED
from cudamem.driver.loader cimport fail, forked
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport (
    add_recorded_stream,
    add_recorded_work,
    add_stream_work,
    forget_users,
    has_other_users,
)
from cudamem.memory.default_pool cimport current_pool
from cudamem.memory.pool cimport MemPool
from cudamem.memory.pool_scope cimport open_scopes, scoped_pool
from cudamem.runtime.device cimport DeviceState, add_work_of_all_devices, find_device, notice_resets
from cudamem.runtime.stream cimport (
    LEGACY,
    OWNED,
    default_stream,
    reachable_timeline,
    stream_acquire,
    stream_release,
    stream_timeline,
)
from cudamem.runtime.sync.hazards cimport WRITE, find_conflicts, forget_range, note_use
from cudamem.runtime.sync.registry cimport Timeline, release_timeline
from cudamem.runtime.sync.release_queue cimport (
    Release,
    defer,
    keep_until,
    limit_unfenceable_releases,
)
from cudamem.runtime.sync.timeline cimport add_point, fence, is_captured, point_now
from cudamem.runtime.upcalls cimport notice_libraries

import numpy as np

from cudamem.buffers.items import is_native


cdef extern from "Python.h":
    bint PyObject_IS_GC(object)

cdef enum:
    MOST_HELD_STREAMS = 16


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
    limit_unfenceable_releases()
    buf._allocation.timeline = stream_timeline(stream)
    buf._stream = stream
    stream_acquire(stream)
    open_root(buf)
    return 0


cdef int allocate_from(Buffer buf, Resource resource) except -1:
    """Give a new root its memory, as its `_allocation` asks. On failure the root is closed."""
    if buf._nbytes == 0:
        return 0
    buf._allocation.nbytes = buf._nbytes
    cdef bint failed = True
    try:  # `except` would save the thread's exception state at every call
        failed = resource.do_allocate(&buf._allocation, buf._stream) < 0
    finally:
        if failed:
            close_buffer(buf)
    buf._allocation.on_allocation_stream = buf._stream is not None
    buf._ptr = buf._allocation.address
    buf._resource = resource
    return 0


cdef int allocate_pooled(
    Buffer buf, Resource pool, Stream stream, Backing backing, int owner_id
) except -1:
    if not (<MemPool>pool)._open or (<MemPool>pool)._arena.asleep:
        (<MemPool>pool).refuse()
    open_on_stream(buf, stream)
    buf._pool = pool
    buf._allocation.backing, buf._allocation.owner_id = backing, owner_id
    allocate_from(buf, pool)
    if buf._allocation.ready_epoch and is_captured(buf._allocation.timeline):
        fence(buf._allocation.timeline)
    return 0


cdef int allocate_beside(Buffer buf, Buffer other, Stream stream) except -1:
    """Allocate from the pool of `use_pool`, else that of `other`, else the default."""
    cdef MemPool pool = <MemPool>root_of(other)._pool
    if pool is None or not pool._open:
        pool = current_pool(stream._device)
    elif open_scopes.load() and (chosen := scoped_pool(pool._device.context.ordinal)) is not None:
        pool = <MemPool>chosen
    return allocate_pooled(buf, pool, stream, pool._backing, 0)


cdef tuple shape_of(Buffer buf):
    return (buf._nbytes // buf._item.size,) if buf._shape is None else buf._shape


cdef void publish(Buffer buf) noexcept:
    """Before an address gets out, track the writes that its other users must follow."""
    cdef Buffer root = root_of(buf)
    cdef SyncSet none
    if root._ready_wrote and not forked:
        root._ready_wrote = False
        root._tracked = True
        note_use(range_of(root, WRITE), ready_point(root), &none)


cdef void guard_owner(Buffer root, SyncPoint point) noexcept:
    """Keep an owner from the collector until `point`.

    One that holds its own buffer is a cycle, and would be finalised before the buffer is.
    """
    cdef SyncSet work
    if PyObject_IS_GC(root._owner):
        add_point(&work, point)
        keep_until(root._owner, &work)


cdef int refuse_subclass(type cls) except -1:
    raise TypeError(f"{cls.__name__}.__new__ must return a new {cls.__name__}")


cdef bint is_lost(Buffer buf) noexcept:
    cdef Buffer root = root_of(buf)
    cdef Allocation* allocation = &root._allocation
    return ((root._resource is not None and root._resource.is_lost())
            or (allocation.timeline != NULL and allocation.timeline.context.dead)
            or (allocation.context != NULL and allocation.context.dead)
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
    """Keeps the handle of a stream that may use a buffer, so that it can be fenced at the free."""

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self.stream is not None and not forked:
            stream_release(self.stream)


cdef int record_stream(Buffer root, Stream stream) except -1:
    cdef Timeline* timeline = stream_timeline(stream)
    cdef uint64_t serial = timeline.serial
    add_recorded_stream(&root._allocation, timeline)
    release_timeline(timeline)
    if _recorded_stream(root, serial) is not None:
        return 0
    cdef RecordedStream recorded = RecordedStream.__new__(RecordedStream)
    recorded.stream, recorded.serial = stream, serial
    stream_acquire(stream)
    root._recorded_streams = (root._recorded_streams or ())[1 - MOST_HELD_STREAMS:] + (recorded,)
    return 0


cdef Stream _recorded_stream(Buffer root, uint64_t serial):
    cdef RecordedStream recorded
    for recorded in root._recorded_streams or ():
        if recorded.serial == serial:
            return recorded.stream
    return None


cdef Timeline* _follow_stream(void* holder, Timeline* known) noexcept with gil:
    """The buffers' `FollowStream`."""
    cdef Buffer root = <Buffer>holder
    cdef Timeline* current = NULL
    if known == root._allocation.timeline and root._stream is not None:
        current = reachable_timeline(root._stream)
    cdef Stream stream = _recorded_stream(root, known.serial)
    return current if current != NULL or stream is None else reachable_timeline(stream)


cdef int note_export(Buffer root) except -1:
    """Another library is getting the memory, and may use it on any stream of any device."""
    if not root._allocation.on_unknown_streams:
        notice_libraries()
        if root._resource is not None:
            root._resource.prepare_export(&root._allocation)
        root._allocation.on_unknown_streams = True
    return 0


cdef void find_library_work(Buffer root, SyncSet* points) noexcept:
    """Add all that other libraries may have queued on the memory, for the host to wait for."""
    if not (root._allocation.on_unknown_streams or root._imported):
        return
    add_point(points, point_now(root._allocation.timeline.context.unknown_streams))
    add_work_of_all_devices(points)
    for point in root._allocation.recorded:
        add_point(points, point_now(point.timeline.context.unknown_streams))


cdef void find_recorded_work(Buffer root, SyncSet* points) noexcept:
    """Add the work on the streams that the memory was recorded on or exported to."""
    add_recorded_work(&root._allocation, _follow_stream, <void*>root, points)


cdef void find_stream_work(Buffer root, SyncSet* points) noexcept:
    """Add the work on every stream where the user may have launched kernels on the memory."""
    add_stream_work(&root._allocation, _follow_stream, <void*>root, points)
    if root._allocation.on_unknown_streams:
        add_work_of_all_devices(points)


cdef void find_all_work(Buffer root, SyncSet* points, bint freeing) noexcept:
    """Add all work that may use the root's memory. If `freeing`, forget that work."""
    # Its address lives on: under other names, in the graph in whose capture it was made, or after
    # a reset, in whatever the driver has allocated since.
    if not freeing or not root._resource.owns_memory or is_lost(root) or (
            root._pool is not None and is_captured(root._allocation.timeline)):
        find_conflicts(range_of(root, WRITE), NULL, points)
    elif root._tracked:
        forget_range(root._ptr, root._ptr + root._nbytes, points)
    find_stream_work(root, points)


cdef void _free_after_users(Buffer root) noexcept:
    """Where a buffer's free is deferred: by its pool, or else in the release queue."""
    cdef SyncSet users
    cdef Release item = None
    if root._resource is not None:
        find_all_work(root, &users, freeing=True)
        item = root._resource.do_free(&root._allocation, root._stream, &users)
    if root._owner is not None:
        if item is None:
            item = Release.__new__(Release)
        item.keep, root._owner = root._owner, None
    if item is not None:
        defer(item, &users)


cdef inline bint _free_at_once(Buffer root) noexcept:
    """The fast path, for pool memory that was used on no stream but its own."""
    cdef Allocation* allocation = &root._allocation
    cdef Timeline* timeline
    if root._resource is None or root._tracked or has_other_users(allocation):
        return False
    if not allocation.on_allocation_stream:
        return root._resource.free_at_once(allocation, SyncPoint(NULL, 0))
    if root._stream._ownership != LEGACY:
        timeline = reachable_timeline(root._stream) if root._stream._ownership == OWNED else NULL
        release_timeline(timeline)  # only compared
        if timeline != allocation.timeline:
            return False
    return root._resource.free_at_once(allocation, point_now(allocation.timeline))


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


cdef void free_root(Buffer root) noexcept:
    if forked:
        return
    if not _free_at_once(root):
        _free_after_users(root)
    root._resource = None
    forget_users(&root._allocation)
    _leave_stream(root)
    if root._recorded_streams is not None:
        root._recorded_streams = None
    root._pool = None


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
        cdef RuntimeLock _runtime = lock_runtime()
        _drop_own_hold(self)

    @property
    def ptr(self):
        """The address of the first byte; 0 if the buffer is empty."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        root = root_of(self)
        if not root._ptr_was_read:  # copies by address have only the hazard tracker to go by
            root._ptr_was_read = root._tracked = True
            root._ready_wrote = root._allocation.ready_epoch and is_pooled(root)
        publish(self)
        return self._ptr

    @property
    def shape(self):
        """The length of each dimension."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return shape_of(self)

    @property
    def dtype(self):
        """The NumPy dtype, always in the machine's byte order."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return self._item.dtype

    @property
    def ndim(self):
        """The number of dimensions."""
        cdef RuntimeLock _runtime = lock_runtime()
        return len(self.shape)

    @property
    def size(self):
        """The number of items."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return self._nbytes // self._item.size

    @property
    def nbytes(self):
        """The number of bytes."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return self._nbytes

    @property
    def readonly(self):
        """Whether cudamem refuses to write through this buffer."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return self._readonly

    @property
    def closed(self):
        """Whether `close` has been called."""
        cdef RuntimeLock _runtime = lock_runtime()
        return not self._open

    def __len__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        shape = self.shape
        if not shape:
            raise TypeError("a 0-d buffer has no length")
        return shape[0]

    def __bool__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return self.shape[:1] != (0,)

    def __getitem__(self, index):
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        cdef uint64_t first = 0, count = 0, size = self._item.size
        shape = indexed(shape_of(self), index, &first, &count)
        return new_view(self, first * size, shape, count * size, self._item)

    def __iter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return map(self.__getitem__, range(len(self)))

    def reshape(self, *shape):
        """Return a view with another shape. One dimension may be -1."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        parsed = reshaped(shape, self._nbytes, self._item)
        return new_view(self, 0, parsed, self._nbytes, self._item)

    def can_view(self, dtype):
        """Return whether the length and the address suit `view(dtype)`."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        reason = why_not_viewable(self._ptr, self._nbytes, item_type(dtype))
        return reason is None and is_native(np.dtype(dtype))

    def view(self, dtype):
        """Return the same bytes as another dtype.

        The last dimension takes up the change in size; where it cannot, the view is 1-D.
        """
        cdef RuntimeLock _runtime = lock_runtime()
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
        cdef RuntimeLock _runtime = lock_runtime()
        view = new_view(self, 0, self._shape, self._nbytes, self._item)
        view._readonly = True
        return view

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        require_open(self)
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        name = type(self).__name__
        if not self._open:
            return f"<{name} closed>"
        place = "" if self._on_host else f" on device {self._stream._device.context.ordinal}"
        readonly = ", read-only" if self._readonly else ""
        return f"<{name} {shape_of(self)} {self._item.dtype} at {self._ptr:#x}{place}{readonly}>"
