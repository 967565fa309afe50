"""Giving a pool's pages to the driver and taking them back, at the same addresses."""

from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS, CUresult
from cudamem.driver.guards cimport ContextGuard, ScopeGuard
from cudamem.driver.loader cimport check
from cudamem.memory.allocator.arena cimport Shortage
from cudamem.memory.allocator.blocks cimport Arena
from cudamem.memory.allocator.pages cimport mapped_runs, sleep_pages, wake_pages
from cudamem.memory.allocator.trimming cimport lock_arena, trim_on_request
from cudamem.memory.pool cimport MemPool, has_running_calls, sleeping_pools
from cudamem.memory.pool_base cimport lock_holding_gil
from cudamem.memory.reclaim cimport allocate_or_reclaim
from cudamem.runtime.stream cimport Stream, default_stream
from cudamem.runtime.sync.registry cimport enter_context
from cudamem.runtime.sync.release_queue cimport SYNCHRONIZED
from cudamem.runtime.sync.timeline cimport synchronize_all
from cudamem.runtime.upcalls cimport housekeeping
from cudamem.transfer.pipelined cimport DOWNLOAD, UPLOAD, Copy
from cudamem.transfer.route cimport PAGEABLE, copy_blocking
from cudamem.transfer.strided cimport Layout, describe

import time
import weakref
from contextlib import contextmanager

import numpy as np

from cudamem.driver.errors import NotSupportedError

cdef double _GRACE = 0.25  # seconds, for word that an importer has let go


cdef void _list_runs(Arena* arena, vector[uint64_t]* runs) noexcept:
    cdef ScopeGuard _lock = lock_holding_gil(arena)
    mapped_runs(arena, runs)


cdef list _runs(MemPool pool):
    cdef vector[uint64_t] runs
    _list_runs(pool.arena(), &runs)
    return [(runs[i], runs[i + 1] - runs[i]) for i in range(0, runs.size(), 2)]


cdef int _copy(Stream stream, uint64_t address, object array, bint upload) except -1:
    """Copy between a sleeping pool's pages and a byte array, on a default stream."""
    cdef Py_ssize_t nbytes = len(array), stride = 1
    cdef Layout host
    cdef Copy copy = Copy(&host, address, stream._handle, stream._timeline, upload)
    cdef ContextGuard entered
    cdef CUresult status
    describe(&host, <char*><uint64_t>array.ctypes.data, 1, 1, &nbytes, &stride)
    with nogil:
        entered = enter_context(copy.timeline.context)
        status = entered.status or copy_blocking(&copy, PAGEABLE)
    return check(status, "copying a pool's contents")


cdef int _set_asleep(MemPool pool, bint asleep) except -1:
    cdef ScopeGuard lock = lock_holding_gil(pool.arena())
    pool._arena.asleep = asleep
    lock.reset()
    if asleep:
        sleeping_pools[id(pool)] = weakref.ref(pool)
    else:
        del sleeping_pools[id(pool)]
    return 0


cdef CUresult _sleep_pages(Arena* arena) noexcept nogil:
    cdef ScopeGuard _lock = lock_arena(arena)
    cdef ContextGuard entered = enter_context(arena.context)
    return entered.status or sleep_pages(arena)


cdef int _give_pages_up(MemPool pool) except -1:
    cdef Arena* arena = pool.arena()
    with nogil:
        status = _sleep_pages(arena)
    return check(status, "putting a pool to sleep")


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


@contextmanager
def _pages_kept(MemPool pool not None):
    """Another thread may free and trim while the pages are copied."""
    pool._arena.page_holds.fetch_add(1)
    try:
        yield
    finally:
        pool._arena.page_holds.fetch_sub(1)


def sleep(MemPool pool not None, bint keep):
    """What `MemPool.sleep` does."""
    if not pool._open:
        pool.refuse()
    with pool._sleep_lock:
        if pool._arena.asleep:
            _give_pages_up(pool)  # in case an earlier call failed halfway
            return
        _set_asleep(pool, asleep=True)
        try:
            _quieten(pool)
            stream = default_stream(pool._device)
            with _pages_kept(pool):
                saved = [(address, np.empty(size, np.uint8))
                         for address, size in (_runs(pool) if keep else ())]
                for address, array in saved:
                    _copy(stream, address, array, DOWNLOAD)
        except BaseException:
            _set_asleep(pool, asleep=False)
            raise
        pool._saved = saved if keep else None
        pool._wipes += not keep
        _give_pages_up(pool)


cdef CUresult _wake_pages(void* state, Shortage* shortage) noexcept nogil:
    cdef Arena* arena = <Arena*>state
    cdef ScopeGuard _lock = lock_arena(arena)
    cdef ContextGuard entered = enter_context(arena.context)
    # What was dropped meanwhile need not come back.
    cdef CUresult status = entered.status or trim_on_request(arena, 0, overshoot=True)
    if status != CUDA_SUCCESS:
        return status
    status = wake_pages(arena)
    if status != CUDA_SUCCESS:
        sleep_pages(arena)
    shortage.device, shortage.arena = arena.context, arena
    return status


cdef int _take_pages_back(MemPool pool) except -1:
    cdef CUresult status = <CUresult>allocate_or_reclaim(_wake_pages, pool.arena())
    if status == CUDA_ERROR_OUT_OF_MEMORY:
        raise pool.shortage(pool._arena.page_bytes)
    return check(status, "waking a pool")


def wake(MemPool pool not None):
    """What `MemPool.wake` does."""
    if not pool._open:
        pool.refuse()
    with pool._sleep_lock:
        if not pool._arena.asleep:
            return
        pool._device.wrap().synchronize()
        _take_pages_back(pool)
        stream = default_stream(pool._device)
        with _pages_kept(pool):
            for address, size in _runs(pool):
                for start, array in pool._saved or ():
                    if start <= address < start + len(array):
                        _copy(stream, address, array[address - start:][:size], UPLOAD)
            if pool._saved is None and pool._debugger is not None:
                pool._debugger.rearm()
            stream.synchronize()
        pool._saved = None
        _set_asleep(pool, asleep=False)
