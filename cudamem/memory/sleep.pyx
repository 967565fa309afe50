"""Giving a pool's pages to the driver and taking them back, at the same addresses."""

from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from cudamem.driver.cuda cimport CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS, CUresult
from cudamem.driver.loader cimport check
from cudamem.memory.allocator.pages cimport mapped_runs, sleep_pages, wake_pages
from cudamem.memory.pool cimport MemPool, has_running_calls, sleeping_pools
from cudamem.memory.pool_base cimport make_device_room
from cudamem.runtime.stream cimport Stream, default_stream
from cudamem.runtime.sync.release_queue cimport SYNCHRONIZED, housekeeping
from cudamem.runtime.sync.timeline cimport enter, leave, synchronize_all
from cudamem.transfer.pipelined cimport DOWNLOAD, UPLOAD, Copy, Direction
from cudamem.transfer.route cimport PAGEABLE, copy_now
from cudamem.transfer.strided cimport Layout, describe

import time
import weakref
from contextlib import contextmanager

import numpy as np

from cudamem.driver.errors import NotSupportedError, OutOfMemoryError

cdef double _GRACE = 0.25  # seconds, for word that an importer has let go


cdef list _runs(MemPool pool):
    cdef vector[uint64_t] runs
    pool.lock()
    mapped_runs(pool._arena, &runs)
    pool._arena.lock.unlock()
    return [(runs[i], runs[i + 1] - runs[i]) for i in range(0, runs.size(), 2)]


cdef int _copy(Stream stream, uint64_t address, object array, Direction direction) except -1:
    """Copy between a sleeping pool's pages and a byte array, on a default stream."""
    cdef Py_ssize_t nbytes = len(array), stride = 1
    cdef Layout host
    cdef Copy copy = Copy(&host, address, stream._handle, stream._timeline, direction)
    cdef bint pushed
    cdef CUresult status
    describe(&host, <char*><uint64_t>array.ctypes.data, 1, 1, &nbytes, &stride)
    with nogil:
        status = enter(copy.timeline.context, &pushed)
        if status == CUDA_SUCCESS:
            status = copy_now(&copy, PAGEABLE)
        leave(pushed)
    return check(status, "copying a pool's contents")


cdef int _set_asleep(MemPool pool, bint asleep) except -1:
    pool.lock()
    pool._arena.asleep = asleep
    pool._arena.lock.unlock()
    if asleep:
        sleeping_pools[id(pool)] = weakref.ref(pool)
    else:
        del sleeping_pools[id(pool)]
    return 0


cdef int _switch_pages(MemPool pool, bint on) except -1:
    cdef bint pushed
    cdef CUresult status
    pool.lock()
    with nogil:
        status = enter(pool._arena.context, &pushed)
        if status == CUDA_SUCCESS:
            status = wake_pages(pool._arena) if on else sleep_pages(pool._arena)
            if on and status != CUDA_SUCCESS:
                sleep_pages(pool._arena)
        leave(pushed)
        pool._arena.lock.unlock()
    if status == CUDA_ERROR_OUT_OF_MEMORY:
        raise pool.shortage(pool._arena.page_bytes)
    return check(status, "waking a pool" if on else "putting a pool to sleep")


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
    pool.shrink(0, True)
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
            _switch_pages(pool, False)  # in case an earlier call failed halfway
            return
        _set_asleep(pool, True)
        try:
            _quieten(pool)
            stream = default_stream(pool._device)
            with _pages_kept(pool):
                saved = [(address, np.empty(size, np.uint8))
                         for address, size in (_runs(pool) if keep else ())]
                for address, array in saved:
                    _copy(stream, address, array, DOWNLOAD)
        except BaseException:
            _set_asleep(pool, False)
            raise
        pool._saved = saved if keep else None
        pool._wipes += not keep
        _switch_pages(pool, False)


cdef int _take_pages_back(MemPool pool) except -1:
    cdef int attempt = 0
    while True:
        pool.shrink(0, True)  # what was dropped meanwhile need not come back
        try:
            return _switch_pages(pool, True)
        except OutOfMemoryError:
            attempt += 1
            if not make_device_room(pool._arena.context, pool._arena, attempt):
                raise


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
        _set_asleep(pool, False)
