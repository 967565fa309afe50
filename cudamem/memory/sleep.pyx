"""Giving a pool's pages to the driver and taking them back, at the same addresses.

The contents move in chunks. With pinned memory, the copies are queued ahead, so the driver's work
on one chunk's pages overlaps the copy of another.
"""

cimport cython
from libc.stdint cimport UINT64_MAX, uint64_t
from libcpp.utility cimport move
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS, CUresult, CUstream
from cudamem.driver.guards cimport ContextGuard, ScopeGuard
from cudamem.driver.loader cimport check, forked
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport UNFORKED_SLABS, Allocation
from cudamem.memory.allocator.arena cimport Shortage
from cudamem.memory.allocator.blocks cimport Arena
from cudamem.memory.allocator.pages cimport close_pages, mapped_runs, open_pages
from cudamem.memory.allocator.remapping cimport remap_stitches, unmap_stitches
from cudamem.memory.allocator.trimming cimport lock_and_trim, lock_arena
from cudamem.memory.pinned cimport PinnedPool, the_pinned_pool
from cudamem.memory.pool cimport MemPool, has_running_calls, sleeping_pools
from cudamem.memory.pool_base cimport lock_holding_gil
from cudamem.memory.reclaim cimport allocate_or_reclaim
from cudamem.runtime.stream cimport Stream, default_stream
from cudamem.runtime.sync.registry cimport SyncSet, Timeline, enter_context
from cudamem.runtime.sync.release_queue cimport SYNCHRONIZED
from cudamem.runtime.sync.timeline cimport (
    add_point,
    fence,
    point_now,
    stream_synchronize,
    synchronize_all,
    wait_all,
)
from cudamem.runtime.units cimport MIB
from cudamem.runtime.upcalls cimport housekeeping
from cudamem.transfer.pipelined cimport DOWNLOAD, UPLOAD, Copy, queue_dma
from cudamem.transfer.route cimport PAGEABLE, copy_blocking
from cudamem.transfer.strided cimport Layout, describe

import time
import weakref

import numpy as np

from cudamem.driver.errors import NotSupportedError

cdef double _GRACE = 0.25  # seconds, for word that an importer has let go
# Both are multiples of every page size. Pageable chunks are larger, since each copy of them ends
# with the link idle.
cdef uint64_t _PINNED_CHUNK = 64 * MIB, _PAGEABLE_CHUNK = 1024 * MIB
cdef set _changing = set()  # the ids of the pools that are inside `sleep` or `wake`


cdef struct Chunk:  # a run of pages
    uint64_t start
    uint64_t end
    char* host  # where its contents are kept
    SyncSet* copies  # those queued on `host`; NULL if it is pageable


cdef cppclass Contents:  # what the copies of one sleep need without the GIL
    Arena* arena
    CUstream stream
    Timeline* timeline
    uint64_t chunk_size
    vector[Chunk] chunks  # in the order of their addresses


@cython.final
@cython.internal
cdef class PinnedChunk:
    cdef PinnedPool pool
    cdef Allocation allocation
    cdef SyncSet copies

    def __cinit__(self, uint64_t nbytes):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef PinnedPool pool = the_pinned_pool()
        self.allocation.nbytes, self.allocation.backing = nbytes, UNFORKED_SLABS
        pool.do_allocate(&self.allocation, None)
        self.pool = pool

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self.pool is not None and not forked:
            self.pool.do_free(&self.allocation, None, &self.copies)


@cython.final
@cython.internal
cdef class Saved:
    """A sleeping pool's contents. It has no chunks if they were not kept."""

    cdef Contents contents
    cdef Stream stream
    cdef list owners  # of the host memory

    def __cinit__(self, MemPool pool not None, bint pinned):
        cdef RuntimeLock _runtime = lock_runtime()
        self.stream, self.owners = default_stream(pool._device), []
        self.contents.arena = pool.arena()
        self.contents.stream, self.contents.timeline = self.stream._handle, self.stream._timeline
        self.contents.chunk_size = _PINNED_CHUNK if pinned else _PAGEABLE_CHUNK

    cdef int download(self, bint pinned) except -1:
        """Copy every page to the host. Copies to pinned memory are only queued."""
        cdef vector[Chunk] chunks
        cdef PinnedChunk memory
        with nogil:
            _list_chunks(&self.contents, &chunks)
        for chunk in chunks:
            if pinned:
                owner = memory = PinnedChunk(chunk.end - chunk.start)
                chunk.host, chunk.copies = <char*>memory.allocation.address, &memory.copies
            else:
                owner = np.empty(chunk.end - chunk.start, np.uint8)
                chunk.host = <char*><uint64_t>owner.ctypes.data
            self.owners.append(owner)
            self.contents.chunks.push_back(chunk)
            with nogil:
                status = _copy(&self.contents, chunk, DOWNLOAD)
            check(status, "copying a pool's contents")
        return 0


cdef void _list_chunks(Contents* contents, vector[Chunk]* chunks) noexcept nogil:
    """Cut at fixed addresses, so that a chunk listed later lies within one listed earlier."""
    cdef vector[uint64_t] runs
    cdef uint64_t start, end, size = contents.chunk_size
    cdef size_t run
    cdef ScopeGuard _lock = lock_arena(contents.arena)
    mapped_runs(contents.arena, 0, UINT64_MAX, &runs)
    for run in range(0, runs.size(), 2):
        start = runs[run]
        while start < runs[run + 1]:
            end = start + size - (start - contents.arena.page_segment.head.address) % size
            chunks.push_back(Chunk(start, min(end, runs[run + 1]), NULL, NULL))
            start = end


cdef CUresult _copy(Contents* contents, Chunk chunk, bint upload) noexcept nogil:
    cdef Py_ssize_t nbytes = chunk.end - chunk.start, stride = 1
    cdef Layout host
    cdef Copy copy = Copy(&host, chunk.start, contents.stream, contents.timeline, upload)
    describe(&host, chunk.host, 1, 1, &nbytes, &stride)
    cdef ContextGuard entered = enter_context(contents.timeline.context)
    if chunk.copies == NULL:
        return entered.status or copy_blocking(&copy, PAGEABLE)
    cdef CUresult status = entered.status or queue_dma(&copy, 0, chunk.host, nbytes)
    add_point(chunk.copies, point_now(contents.timeline))
    return status or fence(contents.timeline)


cdef CUresult _finish_copies(Contents* contents) noexcept nogil:
    cdef ContextGuard entered = enter_context(contents.timeline.context)
    return entered.status or stream_synchronize(contents.timeline, contents.stream)


ctypedef CUresult (*PageChange)(Arena*, uint64_t start, uint64_t end) noexcept nogil
ctypedef CUresult (*StitchChange)(Arena*) noexcept nogil


cdef CUresult _change_pages(
    Arena* arena, PageChange change, uint64_t start, uint64_t end
) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    cdef ContextGuard entered = enter_context(arena.context)
    return entered.status or change(arena, start, end)


cdef CUresult _change_stitches(Arena* arena, StitchChange change) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    cdef ContextGuard entered = enter_context(arena.context)
    return entered.status or change(arena)


cdef void _end_hold(void* arena) noexcept nogil:
    (<Arena*>arena).page_holds.fetch_sub(1)


cdef ScopeGuard _hold_pages(Arena* arena) noexcept nogil:
    """Another thread may free and trim while the pages are copied."""
    arena.page_holds.fetch_add(1)
    cdef ScopeGuard hold = ScopeGuard(_end_hold, arena)
    return move(hold)


cdef CUresult _release_pages(Contents* contents) noexcept nogil:
    """Release each chunk's pages as its copy ends. It carries on from a call that failed."""
    cdef Arena* arena = contents.arena
    cdef CUresult status = _change_stitches(arena, unmap_stitches)
    for chunk in contents.chunks:
        if chunk.copies != NULL:
            status = status or wait_all(chunk.copies)
            status = status or _change_pages(arena, close_pages, chunk.start, chunk.end)
    return status or _change_pages(arena, close_pages, 0, UINT64_MAX)


cdef CUresult _restore_pages(Contents* contents) noexcept nogil:
    cdef vector[Chunk] chunks
    cdef CUresult status = CUDA_SUCCESS
    cdef size_t index = 0
    cdef Chunk* kept
    _list_chunks(contents, &chunks)
    for chunk in chunks:
        status = status or _change_pages(contents.arena, open_pages, chunk.start, chunk.end)
        if status == CUDA_SUCCESS and not contents.chunks.empty():
            while contents.chunks[index].end < chunk.end:
                index += 1
            kept = &contents.chunks[index]
            chunk.host, chunk.copies = kept.host + (chunk.start - kept.start), kept.copies
            status = _copy(contents, chunk, UPLOAD)
    return status or _change_stitches(contents.arena, remap_stitches)


cdef CUresult _try_waking(void* state, Shortage* shortage) noexcept nogil:
    cdef Contents* contents = <Contents*>state
    shortage.device, shortage.arena = contents.arena.context, contents.arena
    # What was dropped meanwhile need not come back.
    cdef CUresult status = lock_and_trim(contents.arena, 0, overshoot=True)
    cdef ScopeGuard _hold = _hold_pages(contents.arena)
    status = status or _restore_pages(contents)
    finished = _finish_copies(contents)
    if status != CUDA_SUCCESS and finished == CUDA_SUCCESS:
        _release_pages(contents)
    return status or finished


cdef int _set_asleep(MemPool pool, bint asleep) except -1:
    cdef ScopeGuard lock = lock_holding_gil(pool.arena())
    pool._arena.asleep = asleep or pool._arena.lost_to_reset
    lock.reset()
    if asleep:
        sleeping_pools[id(pool)] = weakref.ref(pool)
    else:
        del sleeping_pools[id(pool)]
    return 0


cdef int _require_no_leases(MemPool pool) except -1:
    """Importers would keep the old pages, and stop seeing ours."""
    cdef long fewest = 0, count
    while (count := pool._arena.page_holds.load()):
        if fewest == 0 or count < fewest:
            fewest, deadline = count, time.monotonic() + _GRACE
        elif time.monotonic() > deadline:
            raise RuntimeError("this pool cannot sleep while another process has its memory open")
        time.sleep(1e-3)
    return 0


cdef int _quieten(MemPool pool) except -1:
    """Wait until nothing uses a pool that is marked asleep, and leave it only its live pages."""
    cdef CUresult status
    _require_no_leases(pool)
    while has_running_calls(pool):
        time.sleep(1e-4)
    with nogil:
        status = synchronize_all()  # other devices may be copying to or from it
    check(status, "waiting for the GPUs")
    housekeeping(SYNCHRONIZED)
    pool.shrink(0, overshoot=True)
    if pool._arena.reserved != pool._arena.page_bytes:
        raise NotSupportedError(
            "this pool has live slabs, which cannot keep their addresses while asleep; "
            "use backing='pages', a max_size that is a multiple of 2 MiB, and no low ulimit -v")
    return 0


cdef int _give_pages_up(Saved saved) except -1:
    with nogil:
        status = _release_pages(&saved.contents)
        if status != CUDA_SUCCESS:  # once the hold ends, a trim may unmap what they read
            _finish_copies(&saved.contents)
    return check(status, "putting a pool to sleep")


cdef int _fall_asleep(MemPool pool, bint keep, bint pinned) except -1:
    cdef Saved saved = Saved(pool, pinned)
    cdef ScopeGuard _hold
    _set_asleep(pool, asleep=True)
    try:
        _quieten(pool)
        _hold = _hold_pages(pool._arena)
        if keep:
            saved.download(pinned)
        pool.open_arena()  # if it has closed meanwhile, nobody could wake it
    except BaseException:
        if not saved.contents.chunks.empty():
            with nogil:
                _finish_copies(&saved.contents)
        _set_asleep(pool, asleep=False)
        raise
    pool._saved = saved
    pool._wipe_count += not keep
    return _give_pages_up(saved)


cdef int _wake_up(MemPool pool) except -1:
    cdef Saved saved = pool._saved
    cdef ScopeGuard _hold
    pool._device.wrap().synchronize()
    status = <CUresult>allocate_or_reclaim(_try_waking, &saved.contents)
    if status == CUDA_ERROR_OUT_OF_MEMORY:
        raise pool.shortage(pool._arena.page_bytes)
    check(status, "waking a pool")
    if saved.contents.chunks.empty() and pool._debugger is not None:
        _hold = _hold_pages(pool._arena)
        pool._debugger.rearm()
    pool._saved = None
    return _set_asleep(pool, asleep=False)


cdef int _change(MemPool pool, bint asleep, bint keep, bint pinned) except -1:
    pool.open_arena()  # before the lock, which a forked child may find held
    with pool._sleep_lock:
        if id(pool) in _changing:  # a signal handler or a finaliser has interrupted this thread
            raise RuntimeError("this pool is in the middle of a sleep() or wake()")
        _changing.add(id(pool))
        try:
            pool.open_arena()  # it may have closed meanwhile
            if not pool._arena.asleep:
                return _fall_asleep(pool, keep, pinned) if asleep else 0
            # An earlier `sleep` may have failed halfway.
            return _give_pages_up(pool._saved) if asleep else _wake_up(pool)
        finally:
            _changing.remove(id(pool))


def sleep(MemPool pool not None, bint keep, bint pinned):
    """What `MemPool.sleep` does."""
    cdef RuntimeLock _runtime = lock_runtime()
    _change(pool, asleep=True, keep=keep, pinned=pinned)


def wake(MemPool pool not None):
    """What `MemPool.wake` does."""
    cdef RuntimeLock _runtime = lock_runtime()
    _change(pool, asleep=False, keep=False, pinned=False)
