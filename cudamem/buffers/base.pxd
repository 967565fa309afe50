cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uint64_t

from cudamem.buffers.items cimport ItemType
from cudamem.memory.allocator.allocation cimport Allocation, Backing
from cudamem.memory.resource cimport Resource
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.hazards cimport Range, RangeUse
from cudamem.runtime.sync.registry cimport SyncPoint, SyncSet, reset_count


@cython.final
cdef class RecordedStream:
    cdef Stream stream
    cdef uint64_t serial  # of the timeline that it had when it was recorded


cdef class Buffer:
    cdef uint64_t _ptr
    cdef uint64_t _nbytes
    cdef tuple _shape  # None for one dimension
    cdef ItemType _item
    cdef Stream _stream  # None for host memory
    cdef Buffer _base  # the root, unless this is it
    cdef dict _interface  # once set, a consumer may be relying on this object to keep the memory
    cdef int _open  # 0, or the last reset count at which its memory was known to be alive
    cdef bint _holding
    cdef bint _readonly
    cdef bint _on_host
    cdef RangeUse* _sole_use  # of its bytes, as of this generation of the hazard tracker
    cdef uint64_t _generation
    cdef object __weakref__

    # The rest is kept by the root alone.
    cdef Py_ssize_t _holds
    cdef Allocation _allocation
    cdef Resource _resource  # None if there is nothing to free
    cdef Resource _pool  # the MemPool, if it is from one
    cdef object _owner
    cdef tuple _recorded_streams  # the latest few; the garbage collector could clear a list early
    cdef bint _ready_wrote  # only `ready_epoch` records its first write, until `publish` tracks it
    cdef bint _tracked  # it may be in the hazard tracker
    cdef bint _ptr_was_read
    cdef bint _imported  # from another library, which may go on using it on any stream
    cdef int _host_flags
    cdef uint64_t _device_ptr


cdef int set_layout(Buffer buf, object shape, ItemType item) except -1
cdef int open_on_stream(Buffer buf, Stream stream) except -1
cdef int allocate_from(Buffer buf, Resource resource) except -1
cdef int allocate_pooled(Buffer buf, Resource pool, Stream stream, Backing, int owner_id) except -1
cdef int allocate_beside(Buffer buf, Buffer other, Stream stream) except -1
cdef Buffer new_view(Buffer buf, uint64_t offset, tuple shape, uint64_t nbytes, ItemType item)
cdef tuple shape_of(Buffer buf)
cdef int refuse_subclass(type cls) except -1
cdef bint is_lost(Buffer buf) noexcept
cdef int reopen_or_refuse(Buffer buf) except -1
cdef Buffer view_on(Buffer buf, Stream stream)
cdef void publish(Buffer buf) noexcept
cdef void guard_owner(Buffer root, SyncPoint) noexcept
cdef int record_stream(Buffer root, Stream stream) except -1
cdef int note_export(Buffer root) except -1
cdef void find_library_work(Buffer root, SyncSet* points) noexcept
cdef void find_recorded_work(Buffer root, SyncSet* points) noexcept
cdef void find_stream_work(Buffer root, SyncSet* points) noexcept
cdef void find_all_work(Buffer root, SyncSet* points, bint freeing) noexcept
cdef void free_root(Buffer root) noexcept
cdef void close_buffer(Buffer buf) noexcept


cdef inline Buffer blank(type cls):
    """An instance of a Buffer class that is not yet initialised, and so counts as closed."""
    cdef tuple empty = ()
    cdef object made = (<PyTypeObject*>cls).tp_new(cls, <PyObject*>empty, NULL)
    if type(made) is not cls or (<Buffer>made)._item is not None:
        refuse_subclass(cls)
    return <Buffer>made


cdef inline Buffer root_of(Buffer buf):
    return buf if buf._base is None else buf._base


cdef inline bint is_pooled(Buffer root) noexcept:
    """Whether it has a block of a MemPool."""
    return root._pool is not None and root._resource is not None


cdef inline SyncPoint ready_point(Buffer root) noexcept:
    """The work that every first use must follow. Its epoch is 0 if there is none."""
    return SyncPoint(root._allocation.timeline, root._allocation.ready_epoch)


cdef inline Range range_of(Buffer buf, bint write) noexcept:
    return Range(buf._ptr, buf._ptr + buf._nbytes, write)


cdef inline int require_open(Buffer buf) except -1:
    return 0 if buf._open == reset_count else reopen_or_refuse(buf)


cdef inline void open_root(Buffer buf) noexcept:
    buf._holds = 1
    buf._open = buf._holding = True


cdef inline void drop_hold(Buffer root) noexcept:
    root._holds -= 1
    if root._holds == 0:
        free_root(root)
