"""Filling device buffers and host arrays from a file."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport Buffer, find_library_work, require_open, root_of
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.host cimport HostSide, host_side
from cudamem.buffers.items cimport ItemType, item_type
from cudamem.buffers.operation cimport (
    Operation,
    after_queueing,
    begin,
    choose_stream,
    end,
    host_access,
    refuse_capture,
    refuse_write,
    use,
    wait_for_conflicts,
)
from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.hazards cimport WRITE
from cudamem.runtime.sync.registry cimport enter_context
from cudamem.runtime.sync.timeline cimport is_captured
from cudamem.transfer.casts cimport find_float_type
from cudamem.transfer.file_reads cimport (
    Extent,
    FileRead,
    finish_reading,
    read_next_part_to_host,
    start_reading,
    upload_next_part,
)
from cudamem.transfer.files cimport guard_maps, reading_error
from cudamem.transfer.pipelined cimport UPLOAD, Copy

import numpy as np


@cython.final
@cython.internal
@cython.no_gc
cdef class FileWrite:
    """A write to one buffer. Unless it fails, it is over when it ends, and need not be tracked."""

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

    cdef void note_failure(self) noexcept:
        """The wait for its transfers may be what failed, so they may still be queued."""
        self.op.done.timeline = self.op.timeline
        with nogil:
            self.op.entered = enter_context(self.op.timeline.context)
            after_queueing(&self.op)

    cdef void end_write(self) noexcept:
        if self.buf is not None:
            end(&self.op)


cdef CUresult _next_part(FileRead* read) noexcept nogil:
    cdef ContextGuard entered
    if read.copy.timeline == NULL:
        read_next_part_to_host(read)
        return CUDA_SUCCESS
    entered = enter_context(read.copy.timeline.context)
    return entered.status or upload_next_part(read)


cdef int _run(FileRead* read, object path, object progress) except -1:
    cdef uint64_t before
    cdef CUresult status
    with nogil:
        start_reading(read)
    try:
        while read.done < read.extents.back().end:
            before = read.done
            with nogil:
                status = _next_part(read)
            if read.outcome.load():
                raise reading_error(read.outcome.load(), path)
            check(status, "copying a file to the device")
            if progress is not None:
                progress(read.done - before)
            PyErr_CheckSignals()
    finally:
        with nogil:
            finish_reading(read)
    return 0


cdef int _read(
    path, int descriptor, bint direct, HostSide source, ItemType cast, Stream stream, extents,
    progress,
) except -1:
    """The targets are buffers to fill on `stream`, or without one, the HostSides of arrays."""
    cdef FileRead read
    cdef FileWrite write
    cdef uint64_t address, nbytes, total = 0
    cdef list writes = []
    read.descriptor, read.direct = descriptor, direct
    read.copy = Copy(&source.layout, 0, NULL, NULL, UPLOAD)
    read.casts = cast is not None
    read.stored.size = read.wanted.size = 1
    if read.casts:
        find_float_type(&read.stored, source.item.dtype.name)
        find_float_type(&read.wanted, cast.dtype.name)
    try:
        for offset, target in extents:
            if stream is None:
                host_access((<HostSide>target).range(WRITE))
                address, nbytes = (<HostSide>target).layout.low, (<HostSide>target).layout.nbytes
            else:
                write = FileWrite.__new__(FileWrite)
                writes.append(write)
                write.begin_write(target, stream)
                read.copy.stream, read.copy.timeline = write.op.handle, write.op.timeline
                address, nbytes = write.buf._ptr, write.buf._nbytes
            if nbytes:
                total += nbytes
                read.extents.push_back(Extent(total, nbytes, offset, address))
        try:
            return _run(&read, path, progress) if total else 0
        except BaseException:
            for write in writes:
                write.note_failure()
            raise
    finally:
        for write in writes:
            write.end_write()


cdef ItemType _cast_type(HostSide source, object cast):
    cdef ItemType item = None if cast is None else item_type(cast)
    return None if item is None or item.dtype == source.item.dtype else item


cdef tuple _place(object target):
    """Return the stream and the target as `_read` takes them, and the target's size."""
    cdef HostSide host
    if isinstance(target, DeviceBuffer):
        require_open(target)
        return choose_stream(target, None), target, (<Buffer>target)._nbytes
    host = host_side(target)
    if host.readonly:
        refuse_write()
    if not (host.layout.axes.empty() and host.layout.swaps.empty()):
        raise ValueError("a file is read only into contiguous arrays of the machine's byte order")
    return None, host, host.layout.nbytes


def read_file(
    path, int descriptor, extents, *, stored=None, cast=None, bint direct=False, progress=None
):
    """Fill each target of the (offset, target) pairs from an open file, and wait for that.

    A target is a DeviceBuffer or a contiguous NumPy array. `stored` is the file's dtype, where its
    byte order differs or it is to be `cast` to another. `progress` is told each advance.
    `direct` allows reading past the page cache, and then nothing else may use the descriptor.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    cdef HostSide source = host_side(np.empty(0, np.uint8 if stored is None else stored))
    cdef ItemType wanted = _cast_type(source, cast)
    cdef ItemType item = source.item if wanted is None else wanted
    cdef dict by_stream = {}
    if descriptor < 0:
        raise ValueError(f"{descriptor} is not a file descriptor")
    for offset, target in extents:
        stream, target, nbytes = _place(target)
        if nbytes % item.size:
            raise ValueError(f"{nbytes} bytes are not a whole number of {item.dtype} items")
        by_stream.setdefault(stream, []).append((offset, target))
    for stream, group in by_stream.items():
        _read(path, descriptor, direct, source, wanted, stream, group, progress)


def read_mapped(path, array, target, *, cast=None, progress=None):
    """Like `read_file`, from any view of the memory map of a file, which may be cut meanwhile."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef HostSide source = host_side(array)
    cdef ItemType wanted = _cast_type(source, cast)
    cdef uint64_t given = source.layout.nbytes
    stream, target, nbytes = _place(target)
    if wanted is not None:
        given = given // source.item.size * wanted.size
    if given != nbytes:
        raise ValueError(f"cannot read {given} bytes into {nbytes}")
    guard_maps()
    _read(path, -1, False, source, wanted, stream, [(0, target)], progress)
