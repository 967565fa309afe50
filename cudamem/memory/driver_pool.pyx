"""DriverMemPool."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset

from cudamem.driver.cuda cimport (
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    CU_MEM_ALLOCATION_TYPE_PINNED,
    CU_MEM_LOCATION_TYPE_DEVICE,
    CUDA_ERROR_INVALID_HANDLE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUmemAccess_flags,
    CUmemAccessDesc,
    CUmemAllocationHandleType,
    CUmemLocationType,
    CUmemoryPool,
    CUmemPool_attribute,
    CUmemPoolProps,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard
from cudamem.driver.loader cimport check, cu, forked, require_driver, version, warn
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport PAGES, Allocation, Backing
from cudamem.memory.allocator.arena cimport Request
from cudamem.memory.allocator.blocks cimport MAX_OWNERS, UNLIMITED, Arena, Block
from cudamem.memory.allocator.driver_pools cimport (
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
    CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
    CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH,
    CU_MEMPOOL_ATTR_USED_MEM_HIGH,
    STEP,
    DriverPool,
    PoolRequest,
    QueueingStream,
    driver_pool_allocate,
    driver_pool_free,
    driver_pool_new,
    driver_pool_release,
    driver_pool_retire,
    driver_pool_trim,
)
from cudamem.memory.allocator.trimming cimport arena_new, lock_arena
from cudamem.memory.peers cimport is_peer_grant, wait_before_narrowing
from cudamem.memory.pool cimport MemPool
from cudamem.memory.pool_base cimport limit_or_none, lock_holding_gil, parse_limit, set_limit
from cudamem.memory.reclaim cimport allocate_or_reclaim
from cudamem.runtime.device cimport DeviceState, device_by_ordinal, find_device
from cudamem.runtime.handles cimport cuda_python_type, parse_handle
from cudamem.runtime.stream cimport Stream, private_stream
from cudamem.runtime.sync.registry cimport SyncPoint, SyncSet, enter_relaxed
from cudamem.runtime.sync.release_queue cimport (
    IF_IDLE,
    NEXT_HOUSEKEEPING,
    Release,
    defer,
    release_due,
)
from cudamem.runtime.units cimport round_up
from cudamem.runtime.upcalls cimport housekeeping

from cudamem.driver.errors import NotSupportedError, OutOfMemoryError
from cudamem.memory.access import Access, Location, location_type, ordinal_of, parse_location
from cudamem.memory.enums import HandleType, PoolAttribute
from cudamem.memory.stats import out_of_memory
from cudamem.runtime.host import usable_memory
from cudamem.runtime.options import format_size, parse_enum, parse_integer, parse_size


cdef int _require_version(int needed, str feature) except -1:
    if version < needed:
        raise NotSupportedError(
            f"{feature} needs a driver for CUDA {needed // 1000}.{needed % 1000 // 10} or later")
    return 0


cdef DeviceState _prepare_device(object device):
    cdef DeviceState state = device_by_ordinal(find_device(device).context.ordinal)
    if not state.wrap().attribute("memory_pools_supported"):
        raise NotSupportedError("this device has no stream-ordered pools; use a MemPool")
    private_stream(state)
    return state


cdef tuple _place_pool(object device, object location):
    """The device whose buffers these will be, and where their memory is."""
    if location is None:
        location = Location.device(device)
    location = parse_location(location)
    if location.kind == "numa_current":
        raise ValueError("a pool is not any one thread's; name its node with Location.numa")
    if location.kind == "device":
        if device is not None and find_device(device).context.ordinal != location.id:
            raise ValueError(f"the location is device {location.id}, but the device is "
                             f"{find_device(device).context.ordinal}")
        device = location.id
    cdef DeviceState state = _prepare_device(device)
    if location.kind != "device":
        _require_version(13000 if location.kind == "host" else 12020, f"a pool at {location}")
    return state, location


cdef CUmemoryPool _get(DeviceState device, CUmemPoolProps* properties) except NULL:
    """Make a pool with these properties, or if they are NULL, find the device's default one."""
    cdef CUmemoryPool handle = NULL
    cdef ContextGuard entered = enter_relaxed(device.context)
    with nogil:
        status = entered.status or (
            cu.cuDeviceGetDefaultMemPool(&handle, device.context.device) if properties == NULL
            else cu.cuMemPoolCreate(&handle, properties))
    check(status, "getting a pool from the driver")
    return handle


cdef uint64_t _driver_limit(DeviceState device, object location, uint64_t limit) except? 0:
    """The limit to give the driver, which takes as much address space; 0 for none."""
    room = device.context.total_memory if location.kind == "device" else usable_memory()
    return round_up(limit, STEP) if version >= 12020 and limit < room else 0


cdef CUmemoryPool _create_handle(
    DeviceState device, location, handle_type, usage, uint64_t limit
) except NULL:
    cdef CUmemPoolProps properties
    usage = parse_integer(usage, "usage")
    if not 0 <= usage < 1 << 16:
        raise ValueError(f"usage must be a mask of 16 bits, not {usage}")
    if usage:
        _require_version(12080, "a pool's usage")
    if handle_type and location.kind == "host":
        raise ValueError("a shareable pool of host memory needs a node; use Location.numa")
    memset(&properties, 0, sizeof(properties))
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED
    properties.handleTypes = <CUmemAllocationHandleType><int>handle_type
    properties.location.type = <CUmemLocationType><int>location_type(location.kind)
    properties.location.id = location.id
    properties.usage = usage
    properties.maxSize = limit
    return _get(device, &properties)


cdef CUmemoryPool _default_handle(DeviceState device) except NULL:
    return _get(device, NULL)


cdef enum PoolCall:
    GET_ATTRIBUTE
    SET_ATTRIBUTE
    GET_ACCESS
    SET_ACCESS

cdef dict _defaults = {}


@cython.final
@cython.internal
cdef class OwnerRelease(Release):
    """Keeps the owner of a borrowed pool from destroying it before our last free is over."""

    cdef DriverPool* pool

    cdef bint run(self) except -1:
        if not self.pool.finished.load():
            return False
        with nogil:
            driver_pool_release(self.pool)
        return True


cdef int _keep_until_finished(DriverPool* pool, object owner) except -1:
    cdef OwnerRelease item
    if owner is not None and not pool.finished.load():
        item = OwnerRelease.__new__(OwnerRelease)
        pool.references.fetch_add(1)
        item.pool, item.keep, item.condition = pool, owner, NEXT_HOUSEKEEPING
        defer(item, NULL)
    return 0


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class PoolReference:
    """Retires the driver's pool when its DriverMemPool is dropped.

    A `__dealloc__` of that subclass would run before its weak references are cleared.
    """

    cdef DriverPool* pool
    cdef object owner

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUresult status
        if self.pool != NULL and not forked:
            with nogil:
                status = driver_pool_retire(self.pool)
            _keep_until_finished(self.pool, self.owner)
            with nogil:
                driver_pool_release(self.pool)
            warn(status, "destroying a pool")


cdef CUresult _call(
    DriverPool* pool, PoolCall call, CUmemPool_attribute attribute, void* value
) noexcept nogil:
    """Make one driver call on the handle, which the lock keeps alive."""
    cdef CUmemAccessDesc* grant = <CUmemAccessDesc*>value
    cdef ContextGuard entered = enter_relaxed(pool.arena.context)
    cdef ScopeGuard _lock = lock_arena(pool.arena)
    if entered.status != CUDA_SUCCESS or pool.retired:
        return entered.status
    if call == GET_ATTRIBUTE:
        return cu.cuMemPoolGetAttribute(pool.handle, attribute, value)
    if call == SET_ATTRIBUTE:
        return cu.cuMemPoolSetAttribute(pool.handle, attribute, value)
    if call == GET_ACCESS:
        return cu.cuMemPoolGetAccess(&grant.flags, pool.handle, &grant.location)
    return cu.cuMemPoolSetAccess(pool.handle, grant, 1)


cdef bint _is_unused(DriverPool* pool) noexcept:
    cdef ScopeGuard _lock = lock_holding_gil(pool.arena)
    return pool.retired and not pool.arena.allocations


cdef void _set_reserved(Arena* arena, uint64_t reserved, uint64_t high) noexcept:
    cdef ScopeGuard _lock = lock_holding_gil(arena)
    # After a reset, the driver's peak can stay 0 until the next allocation.
    arena.reserved, arena.reserved_high = reserved, max(high, reserved)


cdef bint _counts_add_up(Arena* arena) noexcept:
    cdef ScopeGuard _lock = lock_holding_gil(arena)
    cdef uint64_t owned = 0
    cdef int owner
    for owner in range(MAX_OWNERS):
        owned += arena.used_by_owner[owner]
    return owned == arena.used == arena.handed_out


cdef int _refuse_feature(str feature) except -1:
    raise NotSupportedError(f"a DriverMemPool cannot {feature}; use a MemPool")


@cython.no_gc_clear
cdef class DriverMemPool(MemPool):
    """A MemPool over one of the driver's own stream-ordered pools.

    `location` is a device, by default `device`; or the host or a NUMA node, whose pinned memory
    `device` is given access to. `handle_type` makes the pool shareable, and `usage` takes the
    driver's usage flags. Unless `release_threshold` is set, the pool keeps its cache.
    """

    cdef DriverPool* _pool
    cdef uint64_t _ceiling  # the driver's limit, which cannot change; 0 for none
    cdef object _location
    cdef object _handle_type
    cdef PoolReference _reference

    def __cinit__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self._reference = PoolReference.__new__(PoolReference)

    def __init__(self, device=None, *, max_size=None, initial_size=0, release_threshold=None,
                 location=None, handle_type=None, usage=0, backing="auto", debug=False):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state
        cdef uint64_t limit = parse_limit(max_size, "max_size")
        cdef uint64_t threshold = parse_limit(release_threshold, "release_threshold")
        cdef uint64_t initial = parse_size(initial_size, "initial_size")
        if initial > limit:
            raise ValueError(f"initial_size ({initial}) is larger than max_size ({limit})")
        self.parse_backing(backing)
        if debug:
            _refuse_feature("debug its memory")
        kind = parse_enum(HandleType, 0 if handle_type is None else handle_type)
        state, location = _place_pool(device, location)
        cdef uint64_t ceiling = _driver_limit(state, location, limit)
        housekeeping(IF_IDLE)  # or a program that never synchronises would pile up closed pools
        cdef CUmemoryPool handle = _create_handle(state, location, kind, usage, ceiling)
        self.start(state, handle, owned=True, location=location, handle_type=kind)
        self._ceiling = ceiling
        self._arena.max_size = limit
        try:
            self.furnish(threshold, initial)
        except BaseException:
            self.close()
            raise

    cdef int start(self, DeviceState device, CUmemoryPool handle, bint owned, location,
                   handle_type) except -1:
        idle = private_stream(device)._handle
        cdef bint on_host = location is not None and location.kind != "device"
        if self._arena != NULL:
            if owned:
                with nogil:
                    cu.cuMemPoolDestroy(handle)
            raise TypeError("this DriverMemPool is already initialised")
        self._device, self._location, self._handle_type = device, location, handle_type
        self._arena = arena_new(device.context)
        self._pool = driver_pool_new(self._arena, handle, idle, owned, on_host)
        self._reference.pool = self._pool
        self._open = True
        return 0

    cdef int furnish(self, uint64_t threshold, uint64_t initial) except -1:
        self.write(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold)
        if self._pool.on_host:
            self.share(SET_ACCESS, self._device.context.ordinal, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        if initial:
            stream = private_stream(self._device)
            self.allocate(initial, stream).close()
            stream.synchronize()
            self.reset_used_high()
            self._arena.total_allocations = 0
        return 0

    @classmethod
    def default(cls, device=None):
        """Return the pool that cudaMallocAsync uses by default. It is never destroyed.

        Its settings are shared with every library in the process, and are left as they are.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = _prepare_device(device)
        cdef DriverMemPool pool = _defaults.get((cls, state.context.ordinal))
        if pool is None or not pool.in_service():
            pool = DriverMemPool.__new__(cls)
            pool.start(state, _default_handle(state), owned=False,
                       location=Location.device(state.wrap()), handle_type=HandleType.NONE)
            _defaults[cls, state.context.ordinal] = pool
        return pool

    @classmethod
    def borrow(cls, handle, owner=None, *, device=None):
        """Wrap someone else's pool, which cudamem never destroys, and keep `owner` alive.

        Its buffers are on `device`, which must have access to it.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uintptr_t address = parse_handle(
            int(handle) if cuda_python_type(handle) == "cudaMemPool_t" else handle,
            "handle", "CUmemoryPool")
        if address < 4096:
            raise ValueError(f"{address} is not a pool's handle")
        cdef DriverMemPool pool = DriverMemPool.__new__(cls)
        pool.start(_prepare_device(device), <CUmemoryPool>address, owned=False, location=None,
                   handle_type=None)
        housekeeping(IF_IDLE)  # as for a new pool
        pool._reference.owner = owner
        if pool.access(pool.device) != Access.READ_WRITE:
            raise ValueError(f"device {pool.device.ordinal} has no access to this pool; "
                             "name the pool's own with device=")
        return pool

    cdef DriverPool* driver_pool(self) except NULL:
        require_driver()
        if not self.in_service() or self._pool == NULL:
            self.refuse()
        return self._pool

    cdef int call(self, PoolCall call, CUmemPool_attribute attribute, void* value) except -1:
        cdef DriverPool* pool = self.driver_pool()
        with nogil:
            status = _call(pool, call, attribute, value)
        self.driver_pool()
        return check(status, "changing a pool" if call == SET_ATTRIBUTE or call == SET_ACCESS
                     else "asking about a pool")

    cdef uint64_t read(self, CUmemPool_attribute attribute) except? 0:
        cdef uint64_t value = 0  # a flag is an int, and lands in the low half
        self.call(GET_ATTRIBUTE, attribute, &value)
        return value

    cdef int write(self, CUmemPool_attribute attribute, uint64_t value) except -1:
        return self.call(SET_ATTRIBUTE, attribute, &value)

    cdef int share(self, PoolCall call, int ordinal, int flags) except -1:
        cdef CUmemAccessDesc grant
        grant.location.type, grant.location.id = CU_MEM_LOCATION_TYPE_DEVICE, ordinal
        grant.flags = <CUmemAccess_flags>flags
        self.call(call, <CUmemPool_attribute>0, &grant)
        return grant.flags

    cdef Backing parse_backing(self, object name) except *:
        if not (isinstance(name, str) and name == "auto"):
            _refuse_feature("choose its backing")
        return self._backing

    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1:
        cdef PoolRequest wanted
        wanted.pool = self.driver_pool()
        cdef Stream spare = private_stream(self._device)
        wanted.request = Request(allocation.nbytes, allocation.timeline, self._arena.context,
                                 allocation.backing, allocation.owner_id)
        wanted.queue = QueueingStream(timeline=allocation.timeline, handle=stream._handle,
                                      may_wait=True)
        wanted.spare = QueueingStream(timeline=spare._timeline, handle=spare._handle,
                                      may_wait=False)
        self._calls += 1
        try:
            status = <CUresult>allocate_or_reclaim(driver_pool_allocate, &wanted)
        finally:
            self._calls -= 1
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            raise self.shortage(allocation.nbytes)
        if status == CUDA_ERROR_INVALID_HANDLE:
            self.driver_pool()
        check(status, "allocating memory")
        allocation.block, allocation.address = wanted.block, wanted.block.address
        allocation.ready_epoch = wanted.block.epoch
        allocation.backing = PAGES  # like those, it is open to other devices only by a grant
        return 0

    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users):
        with nogil:
            status = driver_pool_free(self._pool, <Block*>allocation.block, users)
        warn(status, "destroying a pool")  # which the last free of a closed one does
        self.drop_owner()
        return None

    cdef bint free_at_once(self, Allocation* allocation, SyncPoint last_use) noexcept:
        return False

    cdef int prepare_export(self, Allocation* allocation) except -1:
        return 0  # the driver's pool may be shared, so its grants are the user's to make

    cdef void drop_owner(self) noexcept:
        if (self._reference.owner is not None and not self._open and _is_unused(self._pool)
                and not self._calls):
            _keep_until_finished(self._pool, self._reference.owner)
            self._reference.owner = None

    cdef object shortage(self, uint64_t nbytes):
        if not self._pool.on_host:
            return MemPool.shortage(self, nbytes)
        return OutOfMemoryError(
            out_of_memory(nbytes, "host memory", self.stats(), self.max_size, None))

    cdef int shrink(self, uint64_t target, bint overshoot) except -1:
        cdef CUresult status = CUDA_SUCCESS
        require_driver()
        release_due(IF_IDLE)
        if self._pool != NULL and target != UNLIMITED:
            with nogil:
                status = driver_pool_trim(self._pool, target)
        return check(status, "returning memory to the driver")

    cdef str title(self):
        place = ", host memory" if self.driver_pool().on_host else ""
        return f"DriverMemPool on device {self.device.ordinal} (driver{place})"

    @property
    def handle(self):
        """The CUmemoryPool, as an integer."""
        cdef RuntimeLock _runtime = lock_runtime()
        return <uintptr_t>self.driver_pool().handle

    @property
    def location(self):
        """The Location of the memory; None for a borrowed pool."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.driver_pool()
        return self._location

    @property
    def handle_type(self):
        """The HandleType that the pool was made with; None for a borrowed pool."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.driver_pool()
        return self._handle_type

    @property
    def backing(self):
        """What the memory is made of: always "driver"."""
        cdef RuntimeLock _runtime = lock_runtime()
        return "driver"

    @property
    def max_size(self):
        """The most bytes that may be in use, or None. The pool's first limit stays its highest."""
        cdef RuntimeLock _runtime = lock_runtime()
        return limit_or_none(self.driver_pool().arena.max_size)

    @max_size.setter
    def max_size(self, size):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t limit = parse_limit(size, "max_size")
        self.driver_pool()
        if 0 < self._ceiling < limit:
            raise NotSupportedError("the driver cannot raise this pool's max_size above the "
                                    f"{format_size(self._ceiling)} that it was made with")
        set_limit(self.open_arena(), &self._arena.max_size, limit)
        self.shrink(limit, overshoot=True)

    @property
    def release_threshold(self):
        """The reserved bytes above which a synchronisation returns idle memory; None keeps all."""
        cdef RuntimeLock _runtime = lock_runtime()
        return limit_or_none(self.read(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD))

    @release_threshold.setter
    def release_threshold(self, size):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t limit = parse_limit(size, "release_threshold")
        self.write(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, limit)
        self.shrink(limit, overshoot=True)

    def attribute(self, attribute):
        """Return one of the driver's PoolAttributes: a bool for a reuse policy, else bytes."""
        cdef RuntimeLock _runtime = lock_runtime()
        attribute = parse_enum(PoolAttribute, attribute)
        value = self.read(<CUmemPool_attribute><int>attribute)
        return bool(value) if attribute < PoolAttribute.RELEASE_THRESHOLD else value

    def set_attribute(self, attribute, value):
        """Set a reuse policy or the release threshold, or reset a high mark by setting it to 0."""
        cdef RuntimeLock _runtime = lock_runtime()
        attribute = parse_enum(PoolAttribute, attribute)
        name = attribute.name.lower()
        if name.endswith("_current"):
            raise ValueError(f"{name} is read-only")
        if attribute == PoolAttribute.RELEASE_THRESHOLD:
            self.release_threshold = None if type(value) is int and value == UNLIMITED else value
            return
        value = parse_integer(value, name)
        if name.endswith("_high") and value != 0:
            raise ValueError(f"{name} can only be reset, by setting it to 0")
        if value not in (0, 1):
            raise ValueError(f"{name} must be True or False, not {value}")
        if attribute == PoolAttribute.USED_MEM_HIGH:
            self.reset_used_high()
        else:
            self.write(<CUmemPool_attribute><int>attribute, value)

    def stats(self):
        """Return the statistics. Reserved bytes are the driver's; used ones are this object's."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t reserved = self.read(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
        cdef uint64_t high = self.read(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
        _set_reserved(self.open_arena(), reserved, high)
        return MemPool.stats(self)

    def reset_used_high(self):
        """Start the peak of used bytes, the driver's too, again from the present figure."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.write(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)
        MemPool.reset_used_high(self)

    def reset_reserved_high(self):
        """Start the peak of reserved bytes again from the present figure."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.write(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)

    def access(self, location):
        """Return what a device may do with this pool's memory."""
        cdef RuntimeLock _runtime = lock_runtime()
        return Access(self.share(GET_ACCESS, ordinal_of(location), 0))

    def set_access(self, location, access):
        """Let another device's kernels reach this pool's memory, or take that back."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef int ordinal = ordinal_of(location), flags = parse_enum(Access, access)
        if (self.driver_pool().on_host and ordinal != self._device.context.ordinal
                or is_peer_grant(self, ordinal, flags)):
            wait_before_narrowing(self, ordinal, flags)
            self.share(SET_ACCESS, ordinal, flags)

    def sleep(self, keep=True, pinned=False):
        """Raise NotSupportedError: the driver cannot keep addresses without their memory."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.driver_pool()
        _refuse_feature("sleep")

    def wake(self):
        """Do nothing, since the pool is never asleep."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.driver_pool()

    def live_buffers(self):
        """Raise NotSupportedError: it needs a MemPool with `debug=True`."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.driver_pool()
        _refuse_feature("debug its memory")

    def check(self):
        """Raise NotSupportedError: it needs a MemPool with `debug=True`."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.live_buffers()

    def close(self):
        """Let go of the pool. One that cudamem made is destroyed after its last buffer is freed."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUresult status
        if not self.shut() or self._pool == NULL:
            return
        with nogil:
            status = driver_pool_retire(self._pool)
        self.drop_owner()
        check(status, "destroying a pool")
        if self._pool.handle != NULL and not self._arena.lost_to_reset:
            self.shrink(0, overshoot=True)

    def _audit(self, bint always=False):
        """Check the counts. The blocks themselves are the driver's business."""
        cdef RuntimeLock _runtime = lock_runtime()
        if not _counts_add_up(self.arena()):
            raise AssertionError("the pool's owners do not add up to the used bytes")
