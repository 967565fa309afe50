"""Other libraries' copies of pageable memory, through the copy engine. No GIL is needed.

A copy that is declined, or that fails, is left to its library. So the library still decides what is
an error, and raises its own.
"""

from posix.mman cimport MADV_HUGEPAGE, madvise

from libcpp.atomic cimport atomic

from cudamem.adapters.native_client cimport client_context, client_device
from cudamem.adapters.native_pinned cimport PinnedBlock, allocate_pinned, free_pinned
from cudamem.capi cimport CUDAMEM_DECLINED, CUDAMEM_NEVER_WAIT, CUDAMEM_SYNCHRONOUS
from cudamem.driver.capturing cimport NOT_CAPTURING, capture_state
from cudamem.driver.cuda cimport (
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_READY,
    CUDA_SUCCESS,
    CUcontext,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, relax_capture_mode
from cudamem.driver.loader cimport cu
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.sync.capture cimport timeline_of_handle
from cudamem.runtime.sync.registry cimport Context, SyncSet, enter_context, release_timeline
from cudamem.runtime.sync.timeline cimport add_point, fence, point_now, stream_synchronize
from cudamem.runtime.threads cimport in_host_function, pause, thread_limit
from cudamem.runtime.units cimport HUGE_PAGE, round_up, seconds
from cudamem.transfer.pipelined cimport DOWNLOAD, UPLOAD, Copy, is_untouched, queue_dma
from cudamem.transfer.route cimport (
    NEEDS_STAGING,
    copy_blocking,
    is_pageable,
    upload_from_side_buffer,
)
from cudamem.transfer.strided cimport describe, gather_shared

cdef enum:
    CHUNK = 16 << 20

cdef double _OWN_TAIL = 1e-3  # seconds; about what the last upload's transfers may still take

cdef cppclass Totals:  # of downloads, and of uploads
    atomic[uint64_t] copies[2]
    atomic[uint64_t] nbytes[2]
    atomic[uint64_t] nanoseconds[2]

cdef Totals* _totals = new Totals()


cdef void count_routed(bint upload, uint64_t nbytes, double duration) noexcept nogil:
    _totals.copies[upload].fetch_add(1)
    _totals.nbytes[upload].fetch_add(nbytes)
    _totals.nanoseconds[upload].fetch_add(<uint64_t>(duration * 1e9))


def routed():
    """Return this process's routed uploads and downloads, each as copies, bytes and seconds."""
    cdef RuntimeLock _runtime = lock_runtime()
    return tuple([(_totals.copies[way].load(), _totals.nbytes[way].load(),
                   _totals.nanoseconds[way].load() / 1e9) for way in (1, 0)])


cdef bint _is_soon_idle(CUstream stream) noexcept nogil:
    cdef ScopeGuard _relaxed = relax_capture_mode()
    cdef double deadline = seconds() + _OWN_TAIL
    cdef int idle_turns = 0
    while cu.cuStreamQuery(stream) == CUDA_ERROR_NOT_READY:
        if seconds() > deadline:
            return False
        pause(&idle_turns)
    return True


cdef CUresult _upload_from_pinned_copy(Copy* copy, int owner) noexcept nogil:
    cdef PinnedBlock pinned
    cdef SyncSet users
    cdef uint64_t start = 0, end, nbytes = copy.host.nbytes
    cdef CUresult status = allocate_pinned(copy.timeline.context, nbytes, owner, &pinned)
    if status != CUDA_SUCCESS:
        return status
    cdef char* packed = <char*>pinned.block.address
    copy.host.past_cache = True
    while status == CUDA_SUCCESS and start < nbytes:
        end = min(start + CHUNK, nbytes)
        gather_shared(copy.host, start, end, packed)
        status = queue_dma(copy, start, packed + start, end - start)
        start = end
    add_point(&users, point_now(copy.timeline))
    fence(copy.timeline)
    free_pinned(pinned, &users)
    return status


cdef CUresult _run(Copy* copy, int waiting, int owner) noexcept nogil:
    cdef ContextGuard entered = enter_context(copy.timeline.context)
    cdef CUresult status = entered.status
    # Earlier work on the stream, such as anyone's host function, may be what fills the source.
    if waiting != CUDAMEM_NEVER_WAIT:
        status = status or stream_synchronize(copy.timeline, copy.stream)
    if status != CUDA_SUCCESS:
        return status
    cdef double start = seconds()
    if waiting != CUDAMEM_NEVER_WAIT:
        status = copy_blocking(copy, NEEDS_STAGING)
    elif not upload_from_side_buffer(copy, NEEDS_STAGING, &status):
        status = (copy_blocking(copy, NEEDS_STAGING) if _is_soon_idle(copy.stream)
                  else _upload_from_pinned_copy(copy, owner))
    if waiting == CUDAMEM_SYNCHRONOUS and copy.upload:
        status = status or stream_synchronize(copy.timeline, copy.stream)
    if status == CUDA_SUCCESS:
        count_routed(copy.upload, copy.host.nbytes, seconds() - start)
    return status


cdef int route_copy(NativeClient* native, Routed routed) noexcept nogil:
    """Gives a CUresult, or CUDAMEM_DECLINED."""
    cdef Context* context
    cdef CUcontext current = NULL
    cdef Copy copy = Copy(routed.host, routed.address, routed.stream, NULL, routed.upload)
    if routed.host.nbytes < SMALLEST_ROUTED or thread_limit < 2 or in_host_function():
        return CUDAMEM_DECLINED
    cdef CUresult status = client_device(native, &routed.device)
    if status == CUDA_SUCCESS and not is_pageable(routed.host):
        return CUDAMEM_DECLINED
    status = (status or client_context(native, routed.device, &context)
              or cu.cuCtxGetCurrent(&current))
    if status != CUDA_SUCCESS:
        return status
    if current != NULL and current != context.handle.load():  # it has default streams of its own
        return CUDAMEM_DECLINED
    cdef ContextGuard entered = enter_context(context)
    if entered.status != CUDA_SUCCESS:
        return entered.status
    if capture_state(routed.stream) != NOT_CAPTURING:
        return CUDAMEM_DECLINED
    status = timeline_of_handle(context, routed.stream, &copy.timeline)
    if status == CUDA_SUCCESS:
        status = _run(&copy, routed.waiting if routed.upload else CUDAMEM_SYNCHRONOUS,
                      native.owner_id)
        release_timeline(copy.timeline)
    return status


cdef void advise_new_memory(void* start, size_t nbytes) noexcept nogil:
    """Most of a download into new memory is page faults. It fills every page, so none is wasted."""
    cdef uint64_t low = round_up(<uint64_t>start, HUGE_PAGE)
    cdef uint64_t high = (<uint64_t>start + nbytes) // HUGE_PAGE * HUGE_PAGE
    if low < high and is_untouched(low, high):
        madvise(<void*>low, high - low, MADV_HUGEPAGE)


cdef int _route_bytes(
    cudamem_client* client, const void* bytes_at, Py_ssize_t nbytes, Routed routed
) noexcept nogil:
    cdef Layout host
    cdef Py_ssize_t stride = 1
    if client == NULL or nbytes < 0 or (nbytes and (bytes_at == NULL or routed.address == 0)):
        return CUDA_ERROR_INVALID_VALUE
    describe(&host, <char*>bytes_at, 1, 1, &nbytes, &stride)
    if not routed.upload:
        advise_new_memory(<void*>bytes_at, nbytes)
    routed.host = &host
    return route_copy(<NativeClient*>client, routed)


cdef int api_upload(
    cudamem_client* client, void* target, const void* source, size_t nbytes, int device,
    void* stream, int waiting,
) noexcept nogil:
    if not 0 <= waiting <= CUDAMEM_NEVER_WAIT:
        return CUDA_ERROR_INVALID_VALUE
    return _route_bytes(client, source, nbytes,
                        Routed(NULL, <uint64_t>target, device, <CUstream>stream, UPLOAD, waiting))


cdef int api_download(
    cudamem_client* client, void* target, const void* source, size_t nbytes, int device,
    void* stream,
) noexcept nogil:
    return _route_bytes(client, target, nbytes,
                        Routed(NULL, <uint64_t>source, device, <CUstream>stream, DOWNLOAD, 0))
