"""Copies between a device buffer and anything else."""

from libcpp.utility cimport move

from cudamem.buffers.base cimport (
    allocate_beside,
    find_library_work,
    range_of,
    require_open,
    root_of,
    shape_of,
)
from cudamem.buffers.host cimport host_array, host_side
from cudamem.buffers.interop.array_interface cimport import_gpu_array
from cudamem.buffers.interop.foreign cimport ForeignArray
from cudamem.buffers.items cimport BYTE, ItemType
from cudamem.buffers.operation cimport (
    Operand,
    Operation,
    after_queueing,
    before_queueing,
    begin,
    choose_stream,
    end,
    host_access,
    refuse_capture,
    refuse_write,
    use,
    use_range,
)
from cudamem.driver.copying cimport copy_across
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu
from cudamem.runtime.stream cimport Stream, reopened, resolve_stream
from cudamem.runtime.sync.hazards cimport READ, WRITE, Range, find_conflicts
from cudamem.runtime.sync.registry cimport Context, SyncSet
from cudamem.runtime.sync.release_queue cimport IF_IDLE, keep_until
from cudamem.runtime.sync.timeline cimport add_point, is_captured, poll_all, stream_synchronize
from cudamem.runtime.upcalls cimport housekeeping
from cudamem.transfer.pipelined cimport Copy, queue_dma
from cudamem.transfer.pitched cimport PitchedPlan, plan_pitched, queue_pitched
from cudamem.transfer.route cimport (
    DIRECT,
    STAGED_BLOCKING,
    Pinning,
    Route,
    choose_route,
    copy_async,
    copy_blocking,
)
from cudamem.transfer.strided cimport is_plain

import numpy as np

from cudamem.driver.errors import NotSupportedError

cdef object _ndarray = np.ndarray


cdef int _check_match(Buffer buf, ItemType item, object shape, size_t nbytes) except -1:
    """Raise unless an array like this can be copied to or from `buf`. A shape of None is 1-D."""
    cdef bint flat = shape is None or len(shape) == 1
    if not ((buf._shape is None and buf._item.dtype is BYTE.dtype)
            or (flat and item.dtype is BYTE.dtype)):
        if item is not buf._item and item.dtype != buf._item.dtype:
            raise TypeError(f"cannot copy between dtypes {buf._item.dtype} and {item.dtype}; "
                            "nothing is cast, so convert or view one side first")
        if not (flat or buf._shape is None or shape == buf._shape):
            raise ValueError(f"cannot copy between shapes {buf._shape} and {shape}")
    if nbytes != buf._nbytes:
        raise ValueError(f"cannot copy between sizes that differ: shape {shape_of(buf)} has "
                         f"{buf._nbytes} bytes, and the other side {nbytes}")
    return 0


cdef inline CUresult _finish(Operation* op, CUresult status, bint wait) noexcept nogil:
    cdef ContextGuard _entered = move(op.entered)
    after_queueing(op)
    if wait and status == CUDA_SUCCESS:
        return stream_synchronize(op.timeline, op.handle)
    return status


cdef int _prepare_blocking(Operation* op, Buffer buf, object stream) except -1:
    if is_captured(op.timeline):
        refuse_capture("a blocking copy")
    if stream is None:
        find_library_work(root_of(buf), &op.awaited)
    return 0


cdef inline CUresult _run_pinned(Operation* op, Copy* copy, char* host, bint wait) noexcept:
    cdef CUresult status
    with nogil:
        status = before_queueing(op) or queue_dma(copy, 0, host, op.nbytes)
        status = _finish(op, status, wait)
    return status


cdef int _copy_pinned(Buffer buf, Buffer pin, bint upload, object stream, bint blocking) except -1:
    cdef Operation op
    cdef CUresult status = CUDA_SUCCESS
    cdef Stream chosen = choose_stream(buf, stream)
    begin(&op, chosen, buf._nbytes)
    cdef Copy copy = Copy(NULL, buf._ptr, op.handle, op.timeline, upload)
    try:
        use(&op, buf, upload, first_contents=False)
        use(&op, pin, not upload, first_contents=False)
        if blocking:
            _prepare_blocking(&op, buf, stream)
            _prepare_blocking(&op, pin, stream)
        if buf._nbytes:
            status = _run_pinned(&op, &copy, <char*>pin._ptr, blocking)
    finally:
        end(&op)
    if blocking:
        housekeeping(IF_IDLE)
    return check(status, "copying between host and device")


cdef inline int _run_blocking(
    Operation* op, Copy* copy, HostSide host, Pinning pinning, CUresult* status
) except -1:
    """The calling thread moves the array's bytes, so it is the host that waits for their users."""
    host_access(host.range(not copy.upload))
    with nogil:
        status[0] = before_queueing(op)
        if status[0] == CUDA_SUCCESS:
            status[0] = copy_blocking(copy, pinning)
        if status[0] == CUDA_SUCCESS and not copy.upload:
            op.done.timeline = NULL  # it is over, so nothing need wait for it
        after_queueing(op)
    return 0


cdef bint _host_is_ready(Range wanted) noexcept:
    cdef SyncSet points
    find_conflicts(wanted, NULL, &points)
    cdef bint ready = points.empty()
    if not ready:
        with nogil:  # asking may queue a fence
            ready = poll_all(&points)
    return ready


cdef bint _run_async(
    Operation* op, Copy* copy, HostSide host, Pinning pinning, CUresult* status
) except -1:
    """The stream decides when the array's bytes move. Returns whether it has yet to use them."""
    cdef Range used = host.range(not copy.upload)
    cdef bint in_use = True
    if is_captured(op.timeline):
        refuse_capture("a copy with memory that is not pinned and contiguous")
    cdef bint ready = _host_is_ready(used)
    use_range(op, used)
    with nogil:
        status[0] = before_queueing(op)
        if status[0] == CUDA_SUCCESS:
            status[0] = copy_async(copy, pinning, &host.ordered, ready, &in_use)
        op.count -= not in_use
        after_queueing(op)
    return in_use or status[0] != CUDA_SUCCESS


cdef int copy_host(Buffer buf, HostSide host, object stream, CopyRequest request) except -1:
    """Copy between `buf` and an array that matches it."""
    cdef Stream chosen = choose_stream(buf, stream)
    cdef Pinning pinning
    cdef Route route = choose_route(&host.layout, request, &pinning)
    cdef Operation op
    cdef SyncSet done
    cdef CUresult status
    cdef bint keep_host = False
    begin(&op, chosen, buf._nbytes)
    cdef Copy copy = Copy(&host.layout, buf._ptr, op.handle, op.timeline, request.upload)
    try:
        use(&op, buf, request.upload, request.first_contents)
        if buf._nbytes == 0:
            return 0
        if request.blocking:
            _prepare_blocking(&op, buf, stream)
        if route == DIRECT:
            use_range(&op, host.range(not request.upload))
            status = _run_pinned(&op, &copy, host.layout.base, request.blocking)
            keep_host = not request.blocking or status != CUDA_SUCCESS
        elif route == STAGED_BLOCKING:
            _run_blocking(&op, &copy, host, pinning, &status)
        else:
            keep_host = _run_async(&op, &copy, host, pinning, &status)
        if keep_host and op.done.timeline != NULL:
            add_point(&done, op.done)
    finally:
        end(&op)
    if not done.empty():
        keep_until(host, &done)
    elif request.blocking and not request.upload:
        housekeeping(IF_IDLE)
    return check(status, "copying between host and device")


cdef inline bint _overlaps(Buffer buf, Range other) noexcept:
    return other.low < buf._ptr + buf._nbytes and buf._ptr < other.high


cdef Buffer _spare_for(Buffer buf, Stream stream):
    """A temporary buffer, since the driver leaves overlapping copies undefined."""
    cdef Buffer spare = Buffer.__new__(Buffer)
    spare._item, spare._shape, spare._nbytes = buf._item, buf._shape, buf._nbytes
    allocate_beside(spare, buf, stream)
    return spare


cdef int _copy_over_itself(Buffer buf, host, bint upload, stream, bint blocking) except -1:
    """Copy between managed or mapped memory and a host array that shares some of it."""
    cdef Stream chosen = choose_stream(buf, stream)
    cdef Buffer spare = _spare_for(buf, chosen)
    cdef bint follow = blocking and stream is None
    if upload:
        copy_any(spare, host, into_buf=True, stream=None, blocking=blocking)
        return _copy_on(chosen, buf, spare, blocking, buf if follow else None)
    _copy_on(chosen, spare, buf, wait=False, exported=buf if follow else None)
    return copy_any(spare, host, into_buf=False, stream=None, blocking=blocking)


cdef bint _hides_fields(object array) except -1:
    whole, shown = getattr(getattr(array.base, "dtype", None), "names", None), array.dtype.names
    return whole is not None and set(shown) < set(whole)


cdef int _copy_array(Buffer buf, object array, bint upload, object stream, bint blocking) except -1:
    cdef HostSide host = host_side(array)
    _check_match(buf, host.item, None if host.flat else host.shape(), host.layout.nbytes)
    if host.readonly and not upload:
        refuse_write()
    if not upload and host.repeats_items():
        raise ValueError("several items of the destination share one place, as in a broadcast")
    if host.item.has_fields and not upload and _hides_fields(array):
        raise ValueError("the destination is a view of some fields, and whole records would "
                         "overwrite the others; assign to_host() to it instead")
    cdef Range span = host.range(READ)
    if _overlaps(buf, span) and not (span.low == buf._ptr and is_plain(&host.layout)):
        return _copy_over_itself(buf, array, upload, stream, blocking)
    return copy_host(buf, host, stream,
                     CopyRequest(upload=upload, blocking=blocking, first_contents=False))


cdef int _copy_on(
    Stream stream, Buffer target, Buffer source, bint wait, Buffer exported=None
) except -1:
    """`exported` is one of the two, if the copy must also follow other libraries' work on it."""
    cdef Operation op
    cdef CUresult status = CUDA_SUCCESS
    cdef Context* to
    cdef Context* origin
    begin(&op, stream, target._nbytes)
    try:
        use(&op, target, WRITE, first_contents=False)
        use(&op, source, READ, first_contents=False)
        if exported is not None and not is_captured(op.timeline):
            find_library_work(root_of(exported), &op.awaited)
        to, origin = target._stream._device.context, source._stream._device.context
        if target._nbytes and target._ptr != source._ptr:
            with nogil:
                status = before_queueing(&op)
                if status == CUDA_SUCCESS and to.ordinal == origin.ordinal:
                    status = copy_across(target._ptr, source._ptr, op.nbytes, op.handle)
                elif status == CUDA_SUCCESS:
                    status = cu.cuMemcpyPeerAsync(target._ptr, to.handle.load(), source._ptr,
                                                  origin.handle.load(), op.nbytes, op.handle)
                status = _finish(&op, status, wait and not is_captured(op.timeline))
    finally:
        end(&op)
    return check(status, "copying between device buffers")


cdef inline Stream _stream_between(Buffer buf, Buffer other, object stream):
    cdef Stream chosen = None if stream is None else resolve_stream(stream, buf._stream._device)
    require_open(other)
    # Between devices, a stream of either will do.
    return choose_stream(
        other if chosen is not None and chosen._device is other._stream._device else buf, chosen)


cdef int _copy_device(Buffer buf, Buffer other, bint into_buf, object stream, bint wait) except -1:
    cdef Buffer target = buf if into_buf else other, source = other if into_buf else buf, spare
    cdef Stream chosen = _stream_between(buf, other, stream)
    cdef Buffer exported = buf if wait and stream is None else None
    if target._ptr == source._ptr or not _overlaps(buf, range_of(other, READ)):
        return _copy_on(chosen, target, source, wait, exported)
    spare = _spare_for(buf, chosen)
    _copy_on(chosen, spare, source, wait=False, exported=exported)
    return _copy_on(chosen, target, spare, wait)


cdef inline int _ordinal(Stream stream) noexcept:
    return stream._device.context.ordinal


cdef Buffer _spare_beside(Buffer buf, ForeignArray array, Stream stream):
    """Room for the packed items of `array`, on its device, which is that of `stream`."""
    cdef Buffer spare = Buffer.__new__(Buffer)
    spare._item, spare._nbytes = BYTE, buf._nbytes
    allocate_beside(spare, buf if _ordinal(buf._stream) == _ordinal(stream) else array, stream)
    return spare


cdef int _copy_pitched(
    Stream stream, Buffer packed, ForeignArray array, PitchedPlan* plan, bint wait,
    Buffer exported=None,
) except -1:
    """Like `_copy_on`, for a strided array and a buffer apart from it on the same device."""
    cdef Buffer scratch = _spare_beside(packed, array, stream) if plan.mirrors else packed
    cdef Operation op
    cdef Operand[3] operands
    cdef CUresult status
    begin(&op, stream, packed._nbytes)
    op.operands = operands
    try:
        use(&op, array, not plan.packing, first_contents=False)
        use(&op, packed, plan.packing or plan.mirrors, first_contents=False)
        if plan.mirrors:
            use(&op, scratch, WRITE, first_contents=False)
        if exported is not None and not is_captured(op.timeline):
            find_library_work(root_of(exported), &op.awaited)
        with nogil:
            status = before_queueing(&op)
            status = status or queue_pitched(plan, packed._ptr, scratch._ptr, op.handle)
            status = _finish(&op, status, wait and not is_captured(op.timeline))
    finally:
        end(&op)
    return check(status, "copying a strided GPU array")


cdef int _copy_strided(
    Buffer buf, ForeignArray array, bint into_buf, object stream, bint wait
) except -1:
    _check_match(buf, array.item, array.item_shape, array.layout.nbytes)
    if buf._readonly if into_buf else array._readonly:
        refuse_write()
    if not into_buf and array.may_repeat_items():
        raise ValueError("several items of the destination share one place, as in a broadcast, "
                         "or its axes are interleaved")
    cdef Stream chosen = _stream_between(buf, array, stream)
    # The driver's pitched copies are used only within the array's own device.
    cdef Stream near = chosen if _ordinal(chosen) == _ordinal(array._stream) else array._stream
    cdef Buffer exported = buf if wait and stream is None else None
    cdef PitchedPlan plan
    check(plan_pitched(&plan, &array.layout, into_buf, near._device.context.device),
          "planning the copy of a strided GPU array")
    if (_ordinal(buf._stream) == _ordinal(near) and not _overlaps(buf, range_of(array, READ))
            and (into_buf or not plan.mirrors)):
        return _copy_pitched(chosen, buf, array, &plan, wait, exported)
    if near is not chosen and chosen.is_capturing:
        raise NotSupportedError("a copy with a strided array on another device than the stream's "
                                "cannot be captured in a graph; make the array contiguous first")
    cdef Buffer spare = _spare_beside(buf, array, near)
    if into_buf:
        if near is not chosen:
            near.wait(chosen)
        _copy_pitched(near, spare, array, &plan, wait=False, exported=exported)
        return _copy_on(chosen, buf, spare, wait)
    _copy_on(chosen, spare, buf, wait=False, exported=exported)
    _copy_pitched(near, spare, array, &plan, wait)
    if near is not chosen:
        chosen.wait(near)
    return 0


cdef int copy_any(Buffer buf, object other, bint into_buf, object stream, bint blocking) except -1:
    cdef Buffer side
    cdef bint foreign = False
    require_open(buf)
    if isinstance(other, Buffer):
        side = <Buffer>other
        require_open(side)
    elif isinstance(other, _ndarray):
        return _copy_array(buf, host_array(other), into_buf, stream, blocking)
    else:
        side = ForeignArray.__new__(ForeignArray)
        chosen = (reopened(buf._stream) if stream is None
                  else resolve_stream(stream, buf._stream._device))
        foreign = import_gpu_array(side, other, chosen, strict=False)
        if not foreign:
            array = host_array(other)
            if array is None:
                raise TypeError(f"cannot copy {'from' if into_buf else 'to'} "
                                f"{type(other).__name__}: it is not an array or a buffer")
            return _copy_array(buf, array, into_buf, stream, blocking)
        if (<ForeignArray>side).is_strided():
            return _copy_strided(buf, <ForeignArray>side, into_buf, stream, blocking)
    _check_match(buf, side._item, side._shape, side._nbytes)
    if side._on_host and side._ptr != buf._ptr and _overlaps(buf, range_of(side, READ)):
        return _copy_over_itself(buf, side, into_buf, stream, blocking)
    if side._on_host:
        return _copy_pinned(buf, side, into_buf, stream, blocking)
    # Another library goes on with its array on a stream that knows nothing of this copy.
    return _copy_device(buf, side, into_buf, stream, blocking and foreign)
