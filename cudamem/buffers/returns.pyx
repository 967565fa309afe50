"""Returning to the driver the memory that came from no pool, once its work is over."""

from cudamem.driver.cuda cimport CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, CUDA_SUCCESS, CUresult
from cudamem.driver.loader cimport cu, warn
from cudamem.memory.pinned cimport the_pinned_pool
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.hazards cimport Range, find_conflicts
from cudamem.runtime.sync.registry cimport context_is_alive
from cudamem.runtime.sync.release_queue cimport WAIT, defer, release_due
from cudamem.runtime.sync.timeline cimport Visit, enter_relaxed, leave_relaxed, poll_all

from functools import partial

cdef enum:
    MAX_BACKLOG = 256 << 20
    MIN_WEIGHT = 256 << 10  # of one allocation, so that small ones are bounded in number too

cdef uint64_t _backlog = 0  # managed bytes that were dropped, and are not yet freed
cdef uint64_t _stuck = 0  # those of them that waiting did not free, since graphs hold them
cdef list _still_pinned = []  # (context, array) for each that the driver would not unregister


cdef int free_later(SyncSet* points, DeviceState device, uint64_t address) except -1:
    return defer(points, None, _bind(_unpooled_freer, device, address), False)


cdef int free_managed_later(
    SyncSet* points, DeviceState device, uint64_t address, uint64_t nbytes
) except -1:
    global _backlog
    cdef uint64_t weight = max(nbytes, <uint64_t>MIN_WEIGHT)
    _backlog += weight
    return defer(points, None, _bind(_managed_freer, device, address, weight), True)


cdef void limit_managed_backlog() noexcept:
    """Before a managed allocation. Running out would not stop a loop that never synchronises."""
    global _stuck
    if _backlog - _stuck >= MAX_BACKLOG and not any_capture_running():
        release_due(WAIT)
        _stuck = _backlog


cdef int unpin_later(
    SyncSet* points, Context* context, uint64_t address, uint64_t nbytes, array
) except -1:
    """`array` is what was registered, or None for memory that the driver allocated."""
    return defer(points, None, _bind(_unpinner, <uint64_t>context, address, nbytes, array), True)


def _free_unpooled(DeviceState device not None, uint64_t address):
    # cuMemFree would wait for the whole device. This waits for an idle stream of our own.
    cdef Stream stream = device.private_stream
    cdef Visit visit
    cdef CUresult status
    with nogil:
        status = enter_relaxed(device.context, &visit)
        if status == CUDA_SUCCESS and cu.cuMemFreeAsync(address, stream._handle) == CUDA_SUCCESS:
            status = cu.cuStreamSynchronize(stream._handle)
        elif status == CUDA_SUCCESS:
            status = cu.cuMemFree(address)
        leave_relaxed(visit)
    warn(status, "freeing device memory")


def _free_managed(DeviceState device not None, uint64_t address, uint64_t weight):
    global _backlog, _stuck
    cdef Visit visit
    cdef CUresult status
    _backlog -= weight
    _stuck = min(_stuck, _backlog)
    with nogil:
        status = enter_relaxed(device.context, &visit)
        if status == CUDA_SUCCESS:
            status = cu.cuMemFree(address)
        leave_relaxed(visit)
    warn(status, "freeing managed memory")


def _unpin(uint64_t pinned_in, uint64_t address, uint64_t nbytes, array):
    cdef Context* context = <Context*>pinned_in
    cdef Visit visit
    cdef bint registered = array is not None
    cdef CUresult status
    cdef SyncSet points
    # Until now a registered array has counted as pinned, and may have been copied as such.
    find_conflicts(Range(address, address + nbytes, True), NULL, &points)
    if not poll_all(&points):
        unpin_later(&points, context, address, nbytes, array)
        return
    with nogil:
        status = enter_relaxed(context, &visit)
        if status == CUDA_SUCCESS and registered:
            status = cu.cuMemHostUnregister(<void*>address)
        elif status == CUDA_SUCCESS:
            status = cu.cuMemFreeHost(<void*>address)
        leave_relaxed(visit)
    if not registered:
        the_pinned_pool().count_outside(-<long long>nbytes)
    elif status != CUDA_SUCCESS and status != CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED:
        # If it were freed, copies of the next array at its address would use the old pages.
        _still_pinned.append((pinned_in, array))
    _drop_those_reset()
    warn(status, "unpinning host memory")


cdef int _drop_those_reset() except -1:
    global _still_pinned
    _still_pinned = [kept for kept in _still_pinned
                     if context_is_alive(<Context*><uint64_t>kept[0])]
    return 0


# Buffers also die at exit, when the module's Python names may be gone.
cdef object _bind = partial, _unpinner = _unpin
cdef object _unpooled_freer = _free_unpooled, _managed_freer = _free_managed
