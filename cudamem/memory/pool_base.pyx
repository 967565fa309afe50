"""What the device pools and the pinned pool have in common, as Python sees it."""

cimport cython

from cudamem.driver.cuda cimport (
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_ILLEGAL_STATE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUstreamCaptureMode,
)
from cudamem.driver.loader cimport check, forked, require_driver, warn
from cudamem.memory.allocator.arena cimport allocate
from cudamem.memory.allocator.blocks cimport MAX_OWNERS, UNLIMITED
from cudamem.memory.allocator.observers cimport begin_trace, find_fault, flush_trace, owner_names
from cudamem.memory.allocator.trimming cimport (
    accept_returned,
    any_arena_needs_trimming,
    arena_abandon,
    kept_bytes,
    release_other_caches,
    trim_arenas,
    trim_on_request,
)
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.release_queue cimport (
    IF_IDLE,
    NO_WAIT,
    WAIT,
    WaitPolicy,
    add_chore,
    release_due,
)
from cudamem.runtime.sync.timeline cimport relax, unrelax
from cudamem.runtime.threads cimport in_host_function, sched_yield
from cudamem.runtime.units cimport seconds

import gc
import sys
from importlib import import_module
from operator import itemgetter

from cudamem.driver.errors import CudaError, OutOfMemoryError
from cudamem.memory.stats import PoolStats, out_of_memory, report
from cudamem.runtime.options import format_size, parse_size

cdef enum:
    ATTEMPTS = 4  # at an allocation, the first included


cdef void _empty_library_caches() except *:
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    try:
        if cupy is not None:
            cupy.get_default_memory_pool().free_all_blocks()
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
    except Exception:
        pass  # our own shortage is the error to report


cdef int _release_more(int attempt, bint ask_libraries) except -1:
    cdef CUstreamCaptureMode mode
    # Other libraries' frees would wait for a host function, and could ruin a capture.
    if attempt >= 2 and not in_host_function():
        mode = relax()
        try:
            if attempt == 3:
                gc.collect()
            elif ask_libraries and not any_capture_running():
                _empty_library_caches()
        finally:
            unrelax(mode)
    release_due(WAIT if attempt else NO_WAIT)
    return 0


cdef bint make_device_room(Context* context, Arena* needy, int attempt) except -1:
    """Like `Pool.make_room`, after the driver has refused memory that no pool's block can give."""
    if attempt == ATTEMPTS:
        return False
    _release_more(attempt, True)
    with nogil:
        release_other_caches(context.primary, needy)
    return True


cdef void _wait_for_lock(Arena* arena) noexcept:
    """Take the lock, but never wait for the GIL with it: a native waiter may hold that."""
    cdef double spin_time = 0, deadline = 0
    while not arena.lock.try_lock():
        if seconds() < deadline:
            sched_yield()
            continue
        with nogil:
            arena.lock.lock()
            arena.lock.unlock()
        # Keeping the GIL for a while stops a Python thread from winning the lock every time.
        spin_time = min(2 * spin_time + 1e-3, 0.1)
        deadline = seconds() + spin_time


cdef uint64_t parse_limit(object size, str name) except? 0:
    return UNLIMITED if size is None else parse_size(size, name)


cdef object limit_or_none(uint64_t size):
    return None if size == UNLIMITED else size


@cython.no_gc_clear
cdef class Pool:
    """A cache of memory, with a limit and statistics."""

    def __dealloc__(self):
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

    cdef int lock(self) except -1:
        if self._arena == NULL:
            self.refuse()
        require_driver()
        _wait_for_lock(self._arena)
        accept_returned(self._arena)
        return 0

    cdef int lock_open(self) except -1:
        return self.lock() if self.in_service() else self.refuse()

    cdef bint make_room(self, int attempt, uint64_t nbytes) except -1:
        """Prepare for a slow allocation, more drastically at each attempt. False ends them."""
        if attempt == ATTEMPTS or (attempt and nbytes > self._arena.max_size):
            return False
        _release_more(attempt, attempt and self._device is not None and not self._arena.at_limit)
        return True

    cdef int fail(self, CUresult status) except -1:
        if status == CUDA_ERROR_ILLEGAL_STATE and self._arena.asleep:
            self.refuse()
        return check(status, "allocating memory")

    cdef Block* take_slowly(self, Request* request) except NULL:
        cdef Block* block = NULL
        cdef CUresult status = CUDA_ERROR_OUT_OF_MEMORY
        cdef int attempt = 0
        while status == CUDA_ERROR_OUT_OF_MEMORY:
            if not self.make_room(attempt, request.nbytes):
                raise self.shortage(request.nbytes)
            attempt += 1
            with nogil:
                status = allocate(self._arena, request, &block)
        self.fail(status)
        return block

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
        cdef CUresult status = CUDA_SUCCESS
        release_due(IF_IDLE)
        self.lock()
        with nogil:
            if self._arena.reserved > target or target == 0:
                status = trim_on_request(self._arena, target, overshoot)
            self._arena.lock.unlock()
        return check(status, "returning memory to the driver")

    cdef str title(self):
        return "Pinned pool"

    def stats(self):
        """Return the bytes used and reserved, now and at their peaks, and who uses them."""
        cdef Arena* arena = self._arena
        cdef uint64_t[7] figures
        cdef uint64_t[MAX_OWNERS] owners
        release_due(NO_WAIT)
        self.lock_open()
        figures = [arena.used, arena.used_high,
                   arena.reserved - (arena.page_bytes if arena.asleep else 0), arena.reserved_high,
                   arena.allocations, arena.total_allocations, arena.address_space]
        owners = arena.used_by_owner
        arena.lock.unlock()
        named = [(name, size) for name, size in zip(owner_names, <list>owners) if size]
        return PoolStats(*figures, dict(sorted(named, key=itemgetter(1), reverse=True)))

    def report(self):
        """Return the statistics as a table for people."""
        return report(self.title(), self.stats(), self.max_size, self.release_threshold)

    def reset_used_high(self):
        """Start the peak of used bytes again from the present figure."""
        self.lock_open()
        self._arena.used_high = self._arena.used
        self._arena.lock.unlock()

    def reset_reserved_high(self):
        """Start the peak of reserved bytes again from the present figure."""
        self.lock_open()
        self._arena.reserved_high = self._arena.reserved
        self._arena.lock.unlock()

    def trim_to(self, min_bytes_to_keep=0):
        """Return cached memory to the driver, keeping at least this much reserved.

        Freed memory that queued work still uses gets a quarter of a second to come free.
        """
        cdef uint64_t target = parse_size(min_bytes_to_keep, "min_bytes_to_keep")
        if not self.in_service():
            self.refuse()
        self.shrink(target, False)

    @property
    def max_size(self):
        """The most that the pool may reserve, or None. Lowering it returns cached memory."""
        return limit_or_none(self._arena.max_size) if self._open else self.refuse()

    @max_size.setter
    def max_size(self, size):
        cdef uint64_t limit = parse_limit(size, "max_size")
        self.lock_open()
        self._arena.max_size = limit
        self._arena.lock.unlock()
        self.shrink(kept_bytes(self._arena), True)

    @property
    def release_threshold(self):
        """The reserved bytes above which idle memory goes back to the driver; None keeps all."""
        return limit_or_none(self._arena.release_threshold) if self._open else self.refuse()

    @release_threshold.setter
    def release_threshold(self, size):
        cdef uint64_t limit = parse_limit(size, "release_threshold")
        self.lock_open()
        self._arena.release_threshold = limit
        self._arena.lock.unlock()
        self.shrink(kept_bytes(self._arena), True)

    def record(self, path):
        """Return a context manager that saves each allocation and free in it as a CSV trace."""
        if not self._open:
            self.refuse()
        return import_module("cudamem.memory.recording").recording(self, path)

    @property
    def _recording(self):
        return self._arena != NULL and self._arena.trace_fd >= 0

    def _start_trace(self, int descriptor, int trace_version, const char* heading, bint gzipped):
        cdef Arena* arena = self._arena
        self.lock_open()
        cdef bint taken = arena.trace_fd >= 0
        if not taken:
            arena.trace_fd = descriptor
            arena.trace_version = trace_version
            arena.trace_errno = 0
            arena.trace_after = arena.total_allocations
            arena.trace_start = seconds()
            begin_trace(arena, heading, gzipped)
            arena.observed = True
        arena.lock.unlock()
        if taken:
            raise RuntimeError("this pool is already recording")

    def _stop_trace(self, bint even_if_empty):
        cdef Arena* arena = self._arena
        self.lock()
        if even_if_empty or arena.total_allocations > arena.trace_after:
            flush_trace(arena)
        arena.trace_fd = -1
        arena.observed = arena.auditing
        arena.lock.unlock()
        return arena.trace_errno

    def _audit(self, bint always=False):
        """Check the bookkeeping now, and with `always` at every allocation and free from now on."""
        cdef Arena* arena = self._arena
        self.lock()
        cdef const char* fault = arena.first_fault if arena.first_fault else find_fault(arena)
        if always:
            arena.auditing = arena.observed = True
        arena.lock.unlock()
        if fault != NULL:
            raise AssertionError(f"the pool's bookkeeping is broken: {fault.decode()}")

    def __reduce__(self):
        raise TypeError("a pool cannot be pickled: it belongs to this process")

    def __repr__(self):
        if not self.in_service() or forked:
            return f"<{type(self).__name__} closed>"
        stats = self.stats()
        return (f"<{self.title()}: {format_size(stats.used_current)} used, "
                f"{format_size(stats.reserved_current)} reserved>")


cdef void _tidy_pools(WaitPolicy policy) noexcept:
    cdef CUresult status
    if policy <= IF_IDLE and not any_arena_needs_trimming():
        return
    with nogil:
        status = trim_arenas(policy)
    warn(status, "returning memory to the driver")


add_chore(_tidy_pools)
