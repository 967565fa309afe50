"""What the device pools and the pinned pool have in common, as Python sees it."""

cimport cython
from libc.string cimport memcpy
from libcpp.utility cimport move

from cudamem.driver.cuda cimport (
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_ILLEGAL_STATE,
    CUDA_ERROR_OUT_OF_MEMORY,
)
from cudamem.driver.guards cimport locked, try_locked
from cudamem.driver.loader cimport check, forked, require_driver
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.arena cimport Shortage, allocate
from cudamem.memory.allocator.blocks cimport MAX_OWNERS, UNLIMITED, resident_bytes
from cudamem.memory.allocator.observers cimport begin_trace, find_fault, flush_trace, owner_names
from cudamem.memory.allocator.trimming cimport (
    accept_contended_frees,
    arena_abandon,
    kept_bytes,
    lock_and_trim,
)
from cudamem.memory.reclaim cimport allocate_or_reclaim
from cudamem.runtime.sync.release_queue cimport IF_IDLE, NO_WAIT, release_due
from cudamem.runtime.threads cimport sched_yield
from cudamem.runtime.units cimport seconds

from importlib import import_module
from operator import itemgetter

from cudamem.driver.errors import CudaError, OutOfMemoryError
from cudamem.memory.stats import PoolStats, out_of_memory, report
from cudamem.runtime.options import format_size, parse_size


cdef struct BlockRequest:
    Arena* arena
    Request* request
    Block* block


cdef CUresult _attempt(void* state, Shortage* shortage) noexcept nogil:
    cdef BlockRequest* wanted = <BlockRequest*>state
    return allocate(wanted.arena, wanted.request, &wanted.block, shortage)


cdef void _wait_for_turn(Arena* arena) noexcept nogil:
    cdef ScopeGuard _lock = locked(arena.lock)


cdef ScopeGuard lock_holding_gil(Arena* arena) noexcept:
    """Take an arena's lock, but never wait for the GIL with it: a native waiter may hold that.

    So the caller may not release the GIL or run Python code until the guard ends.
    """
    cdef double spin_time = 0, deadline = 0
    cdef ScopeGuard lock = try_locked(arena.lock)
    while not lock.active():
        if seconds() < deadline:
            sched_yield()
        else:
            with nogil:
                _wait_for_turn(arena)
            # Keeping the GIL for a while stops a Python thread from winning the lock every time.
            spin_time = min(2 * spin_time + 1e-3, 0.1)
            deadline = seconds() + spin_time
        lock = try_locked(arena.lock)
    accept_contended_frees(arena)
    return move(lock)


cdef void _read_counts(Arena* arena, uint64_t* figures, uint64_t* owners) noexcept:
    cdef ScopeGuard _lock = lock_holding_gil(arena)
    figures[:7] = [arena.used, arena.used_high, resident_bytes(arena), arena.reserved_high,
                   arena.allocations, arena.total_allocations, arena.address_space]
    memcpy(owners, arena.used_by_owner, sizeof(arena.used_by_owner))


cdef void set_limit(Arena* arena, uint64_t* field, uint64_t limit) noexcept:
    cdef ScopeGuard _lock = lock_holding_gil(arena)
    field[0] = limit


cdef bint _begin_recording(
    Arena* arena, int descriptor, int trace_version, const char* heading, bint gzipped
) noexcept:
    cdef ScopeGuard _lock = lock_holding_gil(arena)
    if arena.trace_fd >= 0:
        return False
    arena.trace_fd = descriptor
    arena.trace_version = trace_version
    arena.trace_errno = 0
    arena.trace_after = arena.total_allocations
    arena.trace_start = seconds()
    begin_trace(arena, heading, gzipped)
    arena.observed = True
    return True


cdef const char* _first_fault(Arena* arena, bint always) noexcept:
    cdef ScopeGuard _lock = lock_holding_gil(arena)
    if always:
        arena.auditing = arena.observed = True
    return arena.first_fault if arena.first_fault else find_fault(arena)


cdef uint64_t parse_limit(object size, str name) except? 0:
    return UNLIMITED if size is None else parse_size(size, name)


cdef object limit_or_none(uint64_t size):
    return None if size == UNLIMITED else size


@cython.no_gc_clear
cdef class Pool(Resource):
    """A cache of memory, with a limit and statistics."""

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._arena != NULL and not forked:
            with nogil:
                arena_abandon(self._arena)

    cdef int refuse(self) except -1:
        if not (self._open and self._arena.asleep):
            raise ValueError("this pool is closed")
        if self._arena.lost_to_reset:
            check(CUDA_ERROR_CONTEXT_IS_DESTROYED, "using a pool")
        raise RuntimeError("this memory's pool is asleep; call its wake() first")

    cdef bint in_service(self) noexcept:
        return self._open and not self._arena.lost_to_reset

    cdef bint is_lost(self) noexcept:
        return self._arena.lost_to_reset

    cdef Arena* arena(self) except NULL:
        if self._arena == NULL:
            self.refuse()
        require_driver()
        return self._arena

    cdef Arena* open_arena(self) except NULL:
        if not self.in_service():
            self.refuse()
        return self.arena()

    cdef int fail(self, CUresult status) except -1:
        if status == CUDA_ERROR_ILLEGAL_STATE and self._arena.asleep:
            self.refuse()
        return check(status, "allocating memory")

    cdef Block* take_block(self, Request* request) except NULL:
        """The slow path, for when the cache has nothing that fits."""
        cdef BlockRequest wanted = BlockRequest(self._arena, request, NULL)
        cdef CUresult status = <CUresult>allocate_or_reclaim(_attempt, &wanted)
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            raise self.shortage(request.nbytes)
        self.fail(status)
        return wanted.block

    cdef object shortage(self, uint64_t nbytes):
        place, memory = "pinned host memory", None
        if self._device is not None:
            place = f"device memory on device {self._device.context.ordinal}"
            try:
                memory = self._device.wrap().memory_info()
            except CudaError as error:
                if 700 <= error.code < 720:  # a device error, which is why no memory came back
                    return error
                memory = (0, self._device.context.total_memory)
        limit = limit_or_none(self._arena.max_size)
        return OutOfMemoryError(out_of_memory(nbytes, place, self.stats(), limit, memory))

    cdef int shrink(self, uint64_t target, bint overshoot) except -1:
        release_due(IF_IDLE)
        cdef Arena* arena = self.arena()
        with nogil:
            status = lock_and_trim(arena, target, overshoot)
        return check(status, "returning memory to the driver")

    cdef str title(self):
        return "Pinned pool"

    def stats(self):
        """Return the bytes used and reserved, now and at their peaks, and who uses them."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t[7] figures
        cdef uint64_t[MAX_OWNERS] owners
        release_due(NO_WAIT)
        _read_counts(self.open_arena(), figures, owners)
        named = [(name, size) for name, size in zip(owner_names, <list>owners) if size]
        return PoolStats(*figures, dict(sorted(named, key=itemgetter(1), reverse=True)))

    def report(self):
        """Return the statistics as a table for people."""
        cdef RuntimeLock _runtime = lock_runtime()
        return report(self.title(), self.stats(), self.max_size, self.release_threshold)

    def reset_used_high(self):
        """Start the peak of used bytes again from the present figure."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef ScopeGuard _lock = lock_holding_gil(self.open_arena())
        self._arena.used_high = self._arena.used

    def reset_reserved_high(self):
        """Start the peak of reserved bytes again from the present figure."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef ScopeGuard _lock = lock_holding_gil(self.open_arena())
        self._arena.reserved_high = self._arena.reserved

    def trim_to(self, min_bytes_to_keep=0):
        """Return cached memory to the driver, keeping at least this much reserved.

        Freed memory that queued work still uses gets a quarter of a second to come free.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t target = parse_size(min_bytes_to_keep, "min_bytes_to_keep")
        if not self.in_service():
            self.refuse()
        self.shrink(target, overshoot=False)

    @property
    def max_size(self):
        """The most that the pool may reserve, or None. Lowering it returns cached memory."""
        cdef RuntimeLock _runtime = lock_runtime()
        return limit_or_none(self._arena.max_size) if self._open else self.refuse()

    @max_size.setter
    def max_size(self, size):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t limit = parse_limit(size, "max_size")
        set_limit(self.open_arena(), &self._arena.max_size, limit)
        self.shrink(kept_bytes(self._arena), overshoot=True)

    @property
    def release_threshold(self):
        """The reserved bytes above which idle memory goes back to the driver; None keeps all."""
        cdef RuntimeLock _runtime = lock_runtime()
        return limit_or_none(self._arena.release_threshold) if self._open else self.refuse()

    @release_threshold.setter
    def release_threshold(self, size):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uint64_t limit = parse_limit(size, "release_threshold")
        set_limit(self.open_arena(), &self._arena.release_threshold, limit)
        self.shrink(kept_bytes(self._arena), overshoot=True)

    def record(self, path):
        """Return a context manager that saves each allocation and free in it as a CSV trace."""
        cdef RuntimeLock _runtime = lock_runtime()
        if not self._open:
            self.refuse()
        return import_module("cudamem.memory.recording").recording(self, path)

    @property
    def _recording(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return self._arena != NULL and self._arena.trace_fd >= 0

    def _start_trace(self, int descriptor, int trace_version, const char* heading, bint gzipped):
        cdef RuntimeLock _runtime = lock_runtime()
        if not _begin_recording(self.open_arena(), descriptor, trace_version, heading, gzipped):
            raise RuntimeError("this pool is already recording")

    def _stop_trace(self, bint even_if_empty):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Arena* arena = self.arena()
        cdef ScopeGuard _lock = lock_holding_gil(arena)
        if even_if_empty or arena.total_allocations > arena.trace_after:
            flush_trace(arena)
        arena.trace_fd = -1
        arena.observed = arena.auditing
        return arena.trace_errno

    def _audit(self, bint always=False):
        """Check the bookkeeping now, and with `always` at every allocation and free from now on."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef const char* fault = _first_fault(self.arena(), always)
        if fault != NULL:
            raise AssertionError(f"the pool's bookkeeping is broken: {fault.decode()}")

    def __reduce__(self):
        raise TypeError("a pool cannot be pickled: it belongs to this process")

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if not self.in_service() or forked:
            return f"<{type(self).__name__} closed>"
        stats = self.stats()
        return (f"<{self.title()}: {format_size(stats.used_current)} used, "
                f"{format_size(stats.reserved_current)} reserved>")
