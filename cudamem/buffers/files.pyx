"""Filling device buffers from a file."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport Buffer, find_library_work, require_open, root_of
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.host cimport HostSide, host_side
from cudamem.buffers.operation cimport (
    Operation,
    begin,
    choose_stream,
    end,
    refuse_capture,
    use,
    wait_for_conflicts,
)
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.hazards cimport WRITE
from cudamem.runtime.sync.registry cimport enter_context
from cudamem.runtime.sync.timeline cimport is_captured
from cudamem.transfer.files cimport Extent, FileUpload, guard_maps, reading_error, upload_next_part
from cudamem.transfer.pipelined cimport UPLOAD, Copy

import numpy as np


@cython.final
@cython.internal
@cython.no_gc
cdef class FileWrite:
    """A write to one buffer that is over by the time it ends, and so need not be tracked."""

    cdef Operation op
    cdef Buffer buf

    cdef int begin_write(self, Buffer buf, Stream stream) except -1:
        cdef CUresult status = CUDA_SUCCESS
        begin(&self.op, stream, buf._nbytes)
        self.buf = buf
        use(&self.op, buf, WRITE, first_contents=False)
        if is_captured(self.op.timeline):
            refuse_capture("reading a file")
        find_library_work(root_of(buf), &self.op.awaited)
        if not self.op.awaited.empty():
            with nogil:
                status = wait_for_conflicts(&self.op)
        return check(status, "ordering a read after a buffer's queued work")

    cdef void end_write(self) noexcept:
        if self.buf is not None:
            end(&self.op)


cdef CUresult _upload_part(FileUpload* upload) noexcept nogil:
    cdef ContextGuard entered = enter_context(upload.copy.timeline.context)
    return entered.status or upload_next_part(upload)


cdef int _run(FileUpload* upload, object path, object progress) except -1:
    cdef uint64_t before
    cdef CUresult status
    while upload.done < upload.extents.back().end:
        before = upload.done
        with nogil:
            status = _upload_part(upload)
        if upload.outcome.load():
            raise reading_error(upload.outcome.load(), path)
        check(status, "copying a file to the device")
        if progress is not None:
            progress(upload.done - before)
        PyErr_CheckSignals()
    return 0


cdef int _upload(path, int descriptor, HostSide host, Stream stream, extents, progress) except -1:
    cdef FileUpload upload
    cdef Buffer buf
    cdef FileWrite write
    cdef uint64_t total = 0
    cdef list writes = []
    upload.descriptor = descriptor
    upload.done = 0
    upload.outcome.store(0)
    try:
        for offset, buf in extents:
            write = FileWrite.__new__(FileWrite)
            writes.append(write)
            write.begin_write(buf, stream)
            upload.copy = Copy(&host.layout, 0, write.op.handle, write.op.timeline, UPLOAD)
            if buf._nbytes:
                total += buf._nbytes
                upload.extents.push_back(Extent(total, buf._nbytes, offset, buf._ptr))
        return _run(&upload, path, progress) if total else 0
    finally:
        for write in writes:
            write.end_write()


def read_file(path, int descriptor, extents, *, stored=None, progress=None):
    """Fill each buffer of the (offset, buffer) pairs from an open file, and wait for that.

    `stored` is the file's dtype, where its byte order differs. `progress` is told each advance.
    """
    cdef DeviceBuffer buf
    cdef HostSide host = host_side(np.empty(0, np.uint8 if stored is None else stored))
    cdef dict by_stream = {}
    if descriptor < 0:
        raise ValueError(f"{descriptor} is not a file descriptor")
    for offset, buf in extents:
        if buf is None:
            raise TypeError("an extent needs a DeviceBuffer, not None")
        require_open(buf)
        if buf._nbytes % host.item.size:
            raise ValueError(f"{buf._nbytes} bytes are not a whole number of {stored} items")
        by_stream.setdefault(choose_stream(buf, None), []).append((offset, buf))
    for stream, group in by_stream.items():
        _upload(path, descriptor, host, stream, group, progress)


def read_mapped(path, array, DeviceBuffer buf not None):
    """Fill `buf` from any view of the memory map of a file, which may be cut short meanwhile."""
    cdef HostSide host = host_side(array)
    cdef Stream stream = choose_stream(buf, None)
    if host.layout.nbytes != buf._nbytes:
        raise ValueError(f"cannot read {host.layout.nbytes} bytes into {buf._nbytes}")
    guard_maps()
    _upload(path, -1, host, stream, [(0, buf)], None)
