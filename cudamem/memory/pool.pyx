"""MemPool, the caching allocator of device memory."""

cimport cython
from libcpp.algorithm cimport find
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
from cudamem.driver.guards cimport ScopeGuard
from cudamem.driver.loader cimport check, cu, forked
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport PAGES, SLABS
from cudamem.memory.allocator.arena cimport Request, allocate_cached, free_after, free_after_all
from cudamem.memory.allocator.blocks cimport Block, Segment
from cudamem.memory.allocator.observers cimport owner_number
from cudamem.memory.allocator.trimming cimport arena_new, stop_arenas_after_reset
from cudamem.memory.debugger cimport GUARD
from cudamem.memory.peers cimport grant_access, granted_access, open_to_peers
from cudamem.memory.pool_base cimport lock_holding_gil, set_limit
from cudamem.memory.pool_scope cimport end_scopes
from cudamem.runtime.device cimport find_device
from cudamem.runtime.sync.registry cimport Context, SyncPoint, SyncSet
from cudamem.runtime.sync.release_queue cimport Release
from cudamem.runtime.sync.timeline cimport is_captured, point_now
from cudamem.runtime.upcalls cimport pools_changed, upcalls

import threading
import warnings
from importlib import import_module

from cudamem.driver.errors import CudaError, NotSupportedError
from cudamem.memory.access import Access, ordinal_of
from cudamem.memory.transports import make_pages_safe
from cudamem.runtime.options import format_size, parse_enum, parse_size

sleeping_pools = {}
displaced_pools = {}  # ordinal: the ordinary pool whose place a DriverMemPool has taken as default
cdef vector[uint64_t] _alias_calls  # their addresses


@cython.no_gc_clear
cdef class MemPool(Pool):
    """A caching allocator of device memory that any thread and stream can share.

    Live blocks never move, and freed ones are reused only in stream order. `max_size` limits the
    bytes reserved; `initial_size` reserves some at once; above `release_threshold`, idle memory
    goes back to the driver. `backing` is "pages" (virtual memory, which does not fragment),
    "slabs" (cuMemAlloc) or "auto". `debug` poisons memory and catches writes out of bounds.
    """

    def __init__(self, device=None, *, max_size=None, initial_size=0, release_threshold=None,
                 backing="auto", debug=False):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Request request
        cdef uint64_t initial = parse_size(initial_size, "initial_size")
        if self._arena != NULL:
            raise TypeError("this MemPool is already initialised")
        # Memory belongs to the device, so a pool serves borrowed contexts through the primary one.
        self._device = find_device(find_device(device).context.ordinal)
        self._backing = self.parse_backing(backing)
        if self._backing == PAGES and not make_pages_safe() and backing == "auto":
            self._backing = SLABS
        self._sleep_lock = threading.RLock()
        self._settled_peers = set()
        if debug:
            self._debugger = Debugger(Stream(self._device.wrap()))
        self._arena = arena_new(self._device.context)
        self._open = True
        self.max_size = max_size
        if initial > self._arena.max_size:
            raise ValueError(f"initial_size ({initial}) is larger than max_size ({self.max_size})")
        if initial:
            self._device.open()
            request = Request(initial, NULL, self._device.context, self._backing, 0)
            free_after(self._arena, self.take_block(&request), SyncPoint(NULL, 0))
            self._arena.used_high = self._arena.total_allocations = 0
        self.release_threshold = release_threshold
        self._arena.padding = 2 * GUARD if debug else 0

    cdef Backing parse_backing(self, object name) except *:
        cdef int supported = 0
        if not isinstance(name, str) or name not in ("auto", "pages", "slabs"):
            raise ValueError(f"backing must be 'auto', 'pages' or 'slabs', not {name!r}")
        if name == "slabs":
            return SLABS
        check(cu.cuDeviceGetAttribute(
            &supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
            self._device.context.device), "asking for virtual memory")
        if name == "pages" and not supported:
            raise NotSupportedError("this device has no virtual memory; use backing='slabs'")
        return PAGES if supported else SLABS

    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1:
        cdef Request request = Request(allocation.nbytes, allocation.timeline, self._arena.context,
                                       allocation.backing, allocation.owner_id)
        cdef Block* block = allocate_cached(self._arena, &request)
        if block == NULL:
            block = self.take_block(&request)
        allocation.block, allocation.address = block, block.address
        allocation.backing, allocation.ready_epoch = block.backing, block.epoch
        return 0 if self._debugger is None else self.arm_guards(allocation, stream)

    cdef int arm_guards(self, Allocation* allocation, Stream stream) except -1:
        allocation.address += GUARD
        try:
            self.begin_call(allocation.address)
            # A graph would poison the buffer at every replay, and arm no guard until the first.
            self._debugger.add(allocation.address, allocation.nbytes, stream,
                               not is_captured(allocation.timeline))
        except BaseException:
            free_after(self._arena, <Block*>allocation.block, point_now(allocation.timeline))
            raise
        finally:
            self.end_call(allocation.address)
        allocation.ready_epoch = point_now(allocation.timeline).epoch
        return 0

    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users):
        if self._debugger is None:
            free_after_all(self._arena, <Block*>allocation.block, users)
            return None
        cdef InspectedFree item = InspectedFree.__new__(InspectedFree)
        item.pool, item.block = self, <Block*>allocation.block
        return item

    cdef bint free_at_once(self, Allocation* allocation, SyncPoint last_use) noexcept:
        if self._debugger is not None:
            return False
        free_after(self._arena, <Block*>allocation.block, last_use)
        return True

    cdef int begin_call(self, uint64_t address) except -1:
        self._calls += 1
        return self.refuse() if self._arena.asleep else 0

    cdef void end_call(self, uint64_t address) noexcept:
        self._calls -= 1

    cdef int prepare_export(self, Allocation* allocation) except -1:
        if allocation.backing == PAGES:
            open_to_peers(self)
        return 0

    cdef bint shut(self) except -1:
        """Mark the pool closed, and tell whoever relies on it. False if it was not open."""
        if not self._open or forked:
            return False
        self._open = False
        end_scopes(self._arena)
        set_limit(self.arena(), &self._arena.release_threshold, 0)
        self._saved = None
        if self._device.default_pool is self:
            self._device.default_pool = displaced_pools.pop(self._device.context.ordinal, None)
        elif displaced_pools.get(self._device.context.ordinal) is self:
            del displaced_pools[self._device.context.ordinal]
        pools_changed()
        return True

    cdef str title(self):
        asleep = ", asleep" if self.asleep else ""
        return f"MemPool on device {self.device.ordinal} ({self.backing}{asleep})"

    def allocate(self, nbytes, stream=None, *, owner=None, backing=None):
        """Return an uninitialised DeviceBuffer of `nbytes` bytes.

        `owner` names it in statistics and traces. `backing` overrides the pool's for this buffer.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        if not self._open:
            self.refuse()
        return upcalls.new_buffer(
            self, nbytes if type(nbytes) is int else parse_size(nbytes, "nbytes"), stream,
            self._backing if backing is None else self.parse_backing(backing),
            0 if owner is None else owner_number(owner))

    @property
    def device(self):
        """The Device whose memory this is."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self._device.wrap() if self._open else self.refuse()

    @property
    def backing(self):
        """What new memory is made of: "pages" or "slabs"."""
        cdef RuntimeLock _runtime = lock_runtime()
        return "pages" if self._backing == PAGES else "slabs"

    @property
    def _wipes(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return self._wipe_count

    @property
    def debug(self):
        """Whether memory is poisoned and guarded."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self._debugger is not None

    @property
    def asleep(self):
        """Whether the pool is between `sleep` and `wake`."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self._arena != NULL and self._arena.asleep

    def live_buffers(self):
        """Return (ptr, nbytes, "file:line") for each live buffer. Needs `debug=True`."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.stats()
        if self._debugger is None:
            raise ValueError("only a pool made with debug=True knows where its buffers come from")
        return [(address, item[0], item[1]) for address, item in list(self._debugger.live.items())]

    def check(self):
        """Wait for the device, and raise RuntimeError if a live buffer's guards were written."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.live_buffers()
        # Other threads may free a buffer meanwhile, or make one whose guards are not yet written.
        live, faults = self._debugger.live, []
        entries = list(live.items())
        self.device.synchronize()
        for address, entry in entries:
            fault = live.get(address) is entry and _inspect(self, address, freeing=False)
            if live.get(address) is entry:
                faults.append(fault)
        if any(faults):
            raise RuntimeError("; ".join(filter(None, faults)))

    def report(self):
        """Return the statistics as a table for people, with the live buffers if `debug` is on."""
        cdef RuntimeLock _runtime = lock_runtime()
        lines = [Pool.report(self)]
        if self._debugger is not None:
            lines += [f"  {format_size(nbytes):>12} at {address:#x}, made at {origin}"
                      for address, nbytes, origin in self.live_buffers()]
        return "\n".join(lines)

    def access(self, location):
        """Return what a device may do with this pool's memory."""
        cdef RuntimeLock _runtime = lock_runtime()
        return Access(granted_access(self, ordinal_of(location)))

    def set_access(self, location, access):
        """Let another device's kernels reach this pool's memory, present and future.

        Slabs are opened by enabling peer access for the whole context, which is always read-write
        and is not taken back. Narrowing other access waits for that device's queued work.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        grant_access(self, self._backing, ordinal_of(location), parse_enum(Access, access))

    def sleep(self, keep=True, pinned=False):
        """Give all of the pool's GPU memory back to the driver, keeping the addresses.

        It waits for all GPU work first. With `keep`, the contents move to host memory until `wake`.
        With `pinned` too, that is the pinned pool's, which is quicker once that pool has grown.
        Meanwhile cudamem refuses to use the buffers; other libraries' views of them must not be.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        import_module("cudamem.memory.sleep").sleep(self, keep, pinned)

    def wake(self):
        """Take the GPU memory back, at the same addresses. Without room, raise and stay asleep."""
        cdef RuntimeLock _runtime = lock_runtime()
        import_module("cudamem.memory.sleep").wake(self)

    def close(self):
        """Return the cache to the driver. Live buffers stay valid, and follow as they are freed."""
        cdef RuntimeLock _runtime = lock_runtime()
        if self.shut():
            self.shrink(0, overshoot=True)

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return self if self._open else self.refuse()

    def __exit__(self, *exc_info):
        self.close()


cdef str _inspect(MemPool pool, uint64_t address, bint freeing):
    if pool._arena.asleep:
        if freeing:
            pool._debugger.live.pop(address, None)
        return None
    pool._calls += 1
    try:
        return pool._debugger.inspect(address, freeing)
    finally:
        pool._calls -= 1


@cython.final
@cython.internal
cdef class InspectedFree(Release):
    """A debug pool's free, which first looks at the block's guards."""

    cdef MemPool pool
    cdef Block* block

    cdef bint run(self) except -1:
        cdef SyncPoint unfinished = SyncPoint(NULL, 0)
        try:
            fault = _inspect(self.pool, self.block.address + GUARD, freeing=True)
        except CudaError as error:
            unfinished = point_now(self.pool._debugger.stream._timeline)
            fault = str(error)
        finally:
            free_after(self.pool._arena, self.block, unfinished)
        if fault:
            warnings.warn(fault, RuntimeWarning)
        return True


cdef bint _contains(MemPool pool, uint64_t address) except -1:
    cdef ScopeGuard _lock = lock_holding_gil(pool.arena())
    cdef Segment* pages = pool._arena.page_segment
    for entry in pool._arena.stitches:
        if address - entry.second.address < entry.second.size:
            return True
    return pages != NULL and address - pages.head.address < pages.size


cdef int refuse_if_asleep(uint64_t address) except -1:
    """For borrowed memory, which may be a sleeping pool's under another name."""
    cdef MemPool pool
    for key, reference in list(sleeping_pools.items()):
        pool = reference()
        if pool is None:
            sleeping_pools.pop(key, None)
        elif _contains(pool, address) and pool._arena.asleep:  # it may have woken meanwhile
            pool.refuse()
    return 0


cdef int begin_alias_call(uint64_t address) except -1:
    """`Resource.begin_call` for borrowed memory, which `sleep` must wait for if it is a pool's."""
    _alias_calls.push_back(address)
    return refuse_if_asleep(address) if sleeping_pools else 0


cdef void end_alias_call(uint64_t address) noexcept:
    _alias_calls.erase(find(_alias_calls.begin(), _alias_calls.end(), address))


cdef bint has_running_calls(MemPool pool) except -1:
    """Whether a call is queueing work on the pool's memory, under any name."""
    cdef vector[uint64_t] addresses = _alias_calls  # a copy, since asking may release the GIL
    return pool._calls != 0 or any([_contains(pool, address) for address in addresses])


cdef int _stop_pools_after_reset(Context* dead) except -1:
    with nogil:
        stop_arenas_after_reset(dead)
    displaced_pools.pop(dead.ordinal, None)
    return pools_changed()


upcalls.stop_pools = _stop_pools_after_reset
