from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport Buffer
from cudamem.buffers.shortcut cimport begin_repeat, end_short, note_repeat
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.driver.loader cimport check, cu
from cudamem.runtime.sync.registry cimport Timeline
from cudamem.runtime.sync.timeline cimport enter, leave

# A `fresh` buffer is one that was made for this fill.
cdef int queue_fill(Buffer buf, const char* item, uint64_t size, stream, bint fresh) except -1
cdef int fill_items(Buffer buf, bytes item, stream, bint fresh) except -1


cdef inline int fill_bytes(Buffer buf, unsigned char byte, stream, bint fresh) except -1:
    cdef Buffer root = buf if buf._base is None else buf._base
    cdef Timeline* timeline = root._home
    cdef bint pushed, entered
    cdef CUresult status
    if stream is not None or not begin_repeat(buf, root, True):
        return queue_fill(buf, <char*>&byte, 1, stream, fresh)
    with nogil:
        status = enter(timeline.context, &pushed)
        entered = status == CUDA_SUCCESS
        if entered:
            status = cu.cuMemsetD8Async(buf._ptr, byte, buf._nbytes, NULL)
        leave(pushed)
    if entered:
        note_repeat(buf, timeline, True)
    end_short(root)
    return check(status, "filling a buffer")
