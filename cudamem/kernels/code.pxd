cimport cython
from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic

from cudamem.buffers.operation cimport LONG, Operation, before_queueing
from cudamem.driver.cuda cimport CUresult
from cudamem.runtime.device cimport DeviceState
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.registry cimport SyncPoint, SyncSet
from cudamem.runtime.sync.timeline cimport add_point, is_captured, poll_all


cdef enum CodeKind:
    BORROWED_CODE
    MODULE
    GRAPH


@cython.final
cdef class Code:
    cdef void* handle
    cdef CodeKind kind
    cdef DeviceState device
    cdef object owner
    cdef SyncSet runs
    cdef atomic[unsigned] waits
    cdef uint64_t capture_id  # of a graph whose every run is in `runs`; else 0

    cdef Stream own(self, object stream, str what)


cdef Code new_code(void* handle, CodeKind, DeviceState device, object owner)
cdef void* parse_borrowed(object handle, str kind) except NULL


cdef inline CUresult before_running(Code code, Operation* op) noexcept nogil:
    """`before_queueing`, for work whose length nobody knows.

    An event after each launch would slow a program that has one stream. But what has just had to
    wait for another stream is a stage of a pipeline, and the next stage will wait for it in turn.
    """
    if op.awaited.empty():
        return before_queueing(op)
    # Work that is long over would be looked at for ever, unless somebody asks.
    if code.waits.fetch_add(1) % 64 == 63 and not is_captured(op.timeline):
        poll_all(&op.awaited)
    cdef uint64_t serial = op.timeline.awaited_serial.load()
    cdef uint64_t epoch = op.timeline.awaited_epoch.load()
    cdef CUresult status = before_queueing(op)
    if serial != op.timeline.awaited_serial.load() or epoch != op.timeline.awaited_epoch.load():
        op.nbytes = LONG  # so that `after_queueing` fences it
    return status


cdef inline void note_run(Code code, SyncPoint done) noexcept:
    cdef size_t count = code.runs.size()
    if done.timeline == NULL:
        return
    add_point(&code.runs, done)
    # Streams and graphs that are gone would otherwise pile up.
    if code.runs.size() > count >= 16 and count & (count - 1) == 0:
        poll_all(&code.runs)
