"""Buffers that own one cuMemAlloc allocation, which can change hands with other code."""

from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport (
    NOWHERE,
    UNPOOLED,
    close_buffer,
    drop_hold,
    find_users,
    open_on_stream,
    require_open,
)
from cudamem.buffers.interop.dlpack cimport finish_import
from cudamem.driver.cuda cimport (
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUpointer_attribute,
    CUresult,
)
from cudamem.driver.loader cimport check, cu
from cudamem.memory.allocator.slabs cimport allocate_slab
from cudamem.memory.pool_base cimport make_device_room
from cudamem.runtime.housekeeping cimport private_stream
from cudamem.runtime.sync.registry cimport Context, SyncSet
from cudamem.runtime.sync.timeline cimport tickets_clear, wait_all


cdef int allocate_unpooled(Buffer buf, Stream stream) except -1:
    cdef Context* context = stream._device.context
    cdef CUresult status
    cdef int attempt = 1
    private_stream(stream._device)
    open_on_stream(buf, stream)
    if buf._nbytes == 0:
        return 0
    with nogil:
        status = allocate_slab(context, buf._nbytes, &buf._ptr)
    while (status == CUDA_ERROR_OUT_OF_MEMORY and buf._nbytes <= context.total_memory
           and make_device_room(context, NULL, attempt)):
        attempt += 1
        with nogil:
            status = allocate_slab(context, buf._nbytes, &buf._ptr)
    if status != CUDA_SUCCESS:
        action = f"allocating {buf._nbytes} unpooled bytes on device {context.ordinal}".encode()
        check(status, action)
    buf._source = UNPOOLED
    return 0


cdef int adopt_allocation(Buffer buf, Stream stream) except -1:
    cdef uint64_t address = buf._ptr, start = 0, size = 0
    cdef unsigned plain = 0
    cdef CUpointer_attribute[3] asked = [CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                         CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                         CU_POINTER_ATTRIBUTE_RANGE_SIZE]
    cdef void* answers[3]
    answers[0], answers[1], answers[2] = &plain, &start, &size
    if address == 0:
        return open_on_stream(buf, stream)
    check(cu.cuPointerGetAttributes(3, asked, answers, address), "looking up an address")
    if not plain or start != address:
        raise ValueError(f"{address:#x} is not a pointer that cuMemAlloc returned; "
                         "to borrow other memory, use from_ptr")
    if not 0 < buf._nbytes <= size:
        raise ValueError(f"the shape needs {buf._nbytes} bytes, but the allocation has {size}")
    private_stream(stream._device)
    finish_import(buf, stream, None)
    buf._source = UNPOOLED
    buf._tracked = True  # work may have been queued on it by address
    return 0


cdef object detach_allocation(Buffer buf):
    cdef SyncSet points
    cdef CUresult status
    require_open(buf)
    if buf._base is not None or not (
            buf._source == UNPOOLED or (buf._source == NOWHERE and buf._pool is None)):
        raise ValueError("only a buffer from unpooled or adopt can be detached, not a view, "
                         "pool memory or borrowed memory")
    if buf._holds > 1 or buf._interface is not None:
        raise ValueError("this buffer cannot be detached while a view or export may be using it")
    buf._open = False
    buf._holds += 1  # against a close on another thread
    find_users(buf, &points, False)
    with nogil:
        status = wait_all(&points)
        tickets_clear(&points)
    if status == CUDA_SUCCESS:
        buf._source = NOWHERE
        close_buffer(buf)
    else:
        buf._open = buf._holding
    drop_hold(buf)
    check(status, "waiting for a buffer's queued work")
    return buf._ptr
