"""Getting the bytes of arrays out: into a file, or into memory that outlasts them."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EDQUOT, EFBIG, ENOSPC
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from cudamem.buffers.base cimport Buffer, find_library_work, root_of
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.host cimport HostSide, host_side
from cudamem.buffers.operation cimport (
    Operand,
    Operation,
    begin,
    choose_stream,
    end,
    refuse_capture,
    use,
    wait_for_conflicts,
)
from cudamem.buffers.pinned cimport new_pinned_bytes
from cudamem.driver.cuda cimport CUresult
from cudamem.driver.loader cimport check
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport UNFORKED_SLABS
from cudamem.runtime.stream cimport Stream, reopened, stream_timeline
from cudamem.runtime.sync.hazards cimport READ, WRITE
from cudamem.runtime.sync.registry cimport OURS, SyncSet, Timeline, release_timeline
from cudamem.runtime.sync.timeline cimport add_point, fence, point_now
from cudamem.runtime.units cimport SMALL_PAGE
from cudamem.transfer.file_writes cimport (
    FileWrite,
    Lane,
    Source,
    finish_write,
    reserve,
    start_write,
    write_for,
)
from cudamem.transfer.files cimport reading_error
from cudamem.transfer.strided cimport MAX_DIMS, describe, gather_shared

import os
from contextlib import ExitStack, suppress

import numpy as np

from cudamem.io.arrays import await_downloads, call_relaxed
from cudamem.runtime.host import copy_threads

PIECE_BYTES = 4 << 20
WRITERS = 16  # which wait for the disk, so the number of CPUs does not matter


def scratch_bytes():
    """Return the GPU memory that `write_arrays` needs on a device where an array is strided."""
    cdef RuntimeLock _runtime = lock_runtime()
    return 2 * PIECE_BYTES


cdef int _find_queued_work(Stream stream, SyncSet* points) except -1:
    """Add all that is on a stream, since the user's own launches are not tracked."""
    cdef Timeline* timeline = stream_timeline(stream)
    add_point(points, point_now(timeline))
    if timeline.kind.load() != OURS:  # which is known to be alive only now
        fence(timeline)
    release_timeline(timeline)
    return 0


@cython.final
@cython.no_gc
cdef class ReadAccess:
    """A block in which `stream` may read `buffers`, which are of its device.

    The stream first follows all earlier work on them and on their own streams, other libraries'
    too. The block ends when the stream has finished.
    """

    cdef Operation op
    cdef vector[Operand] operands
    cdef Lane lane
    cdef list buffers
    cdef Stream stream
    cdef DeviceBuffer scratch

    def __cinit__(self, buffers, Stream stream not None, DeviceBuffer scratch=None):
        cdef RuntimeLock _runtime = lock_runtime()
        self.buffers, self.stream = [<DeviceBuffer?>buf for buf in buffers], stream
        self.scratch = scratch

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Buffer buf
        cdef CUresult status
        cdef set own_streams = {choose_stream(each, None) for each in self.buffers}
        if any([reopened(stream).is_capturing for stream in own_streams]):
            refuse_capture("saving")
        self.operands.resize(len(self.buffers) + 1)  # the last is for the staging memory
        begin(&self.op, self.stream, 0)
        self.op.operands = self.operands.data()
        try:
            for buf in self.buffers:
                use(&self.op, buf, READ, first_contents=False)
                find_library_work(root_of(buf), &self.op.awaited)
            for stream in own_streams:
                _find_queued_work(stream, &self.op.awaited)
            with nogil:
                status = wait_for_conflicts(&self.op)
            check(status, "ordering a save after the arrays' queued work")
        except BaseException:
            end(&self.op)
            raise
        self.lane.timeline, self.lane.stream = self.op.timeline, self.op.handle
        return self

    def __exit__(self, *exc_info):
        cdef RuntimeLock _runtime = lock_runtime()
        try:
            call_relaxed(self.stream.synchronize)
        except BaseException:  # then the memory is reused only after the stream
            self.op.done = point_now(self.op.timeline)
            raise
        finally:
            end(&self.op)
            self.buffers = self.scratch = None

    cdef int add_staging(self, Buffer staging) except -1:
        self.buffers.append(staging)
        return use(&self.op, staging, WRITE, first_contents=False)

    cdef int add_source(self, Source* source, object view) except -1:
        cdef Py_ssize_t[MAX_DIMS] shape, strides
        cdef int axis, ndim = len(view.shape)
        for axis in range(ndim):
            shape[axis], strides[axis] = view.shape[axis], view.strides[axis]
        describe(&source.layout, <char*>(<DeviceBuffer?>view.memory)._ptr + <uint64_t>view.offset,
                 view.dtype.itemsize, ndim, shape, strides)
        source.lane = &self.lane
        if not source.layout.axes.empty():
            if self.scratch is None:
                self.scratch = DeviceBuffer.unpooled(scratch_bytes(), stream=self.stream)
            self.lane.scratch = self.scratch._ptr
        return 0


def unforked_pinned(nbytes):
    """Return pinned bytes that a fork, such as a DataLoader's, lacks and so need not copy."""
    cdef RuntimeLock _runtime = lock_runtime()
    return new_pinned_bytes(nbytes, UNFORKED_SLABS)


def packed_copy(array):
    """Return a copy of a NumPy array, in C order and the machine's byte order."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef HostSide source = host_side(array)
    cdef HostSide target = host_side(np.empty(array.shape, source.item.dtype))
    await_downloads(array)
    with nogil:
        gather_shared(&source.layout, 0, source.layout.nbytes, target.layout.base)
    return target.array


cdef int _count_threads(int descriptor, uint64_t nbytes, uint64_t piece) except -1:
    cdef int error
    if nbytes < 4 * piece or copy_threads() == 1:
        return 1
    with nogil:
        error = reserve(descriptor, nbytes)
    if error in (ENOSPC, EDQUOT, EFBIG):
        raise OSError(error, os.strerror(error))
    # A file system that cannot reserve, such as an object store's, may take writes only in order.
    return 1 if error else min(WRITERS, nbytes // piece)


cdef object _staging(FileWrite* write, dict accesses):
    """Return the owner of the staging memory."""
    cdef uint64_t nbytes = min(write.threads * write.piece, write.sources.back().end)
    cdef Buffer pinned
    if accesses:
        with suppress(MemoryError):  # no reason to lose a checkpoint
            pinned = new_pinned_bytes(nbytes, UNFORKED_SLABS)
            write.staging = <char*>pinned._ptr
            for access in accesses.values():
                (<ReadAccess>access).add_staging(pinned)
            return pinned
    cdef HostSide plain
    try:
        plain = host_side(np.empty(nbytes + SMALL_PAGE, np.uint8))
    except MemoryError:
        write.threads = 1
        plain = host_side(np.empty(write.piece + SMALL_PAGE, np.uint8))
    write.staging = plain.layout.base + -plain.layout.low % SMALL_PAGE
    return plain


cdef int _run(FileWrite* write, object poll) except -1:
    cdef bint more = True
    start_write(write)
    try:
        while more:
            with nogil:
                more = write_for(write, 0.1)
            PyErr_CheckSignals()
            if poll is not None:
                poll()
    except BaseException:
        write.stopped.store(True)
        raise
    finally:
        with nogil:
            finish_write(write)
    check(<CUresult>write.status.load(), "copying an array to a file")
    if write.outcome.load():
        raise reading_error(write.outcome.load(), None)
    return 0


cdef object _field_mask(dtype):
    """Return -1 for each byte of an item that a field covers, and 0 for its padding."""
    if dtype.subdtype is not None:
        return np.resize(_field_mask(dtype.base), dtype.itemsize)
    mask = np.full(dtype.itemsize, -1 if dtype.names is None else 0, np.int8)
    for name in dtype.names or ():
        field, start = dtype.fields[name][:2]
        mask[start : start + field.itemsize] |= _field_mask(field)
    return mask


cdef int _write(FileWrite* write, list arrays, dict accesses, bint in_order, poll) except -1:
    cdef Source* source
    cdef uint64_t total = 0
    write.sources.resize(len(arrays))
    source = write.sources.data()
    for array in arrays:
        if isinstance(array, np.ndarray):
            await_downloads(array)
            source.layout = host_side(array).layout
            source.lane = NULL
        else:
            (<ReadAccess>accesses[array.device]).add_source(source, array)
        # Padding holds whatever was in memory, such as the fields that `table[["a", "c"]]` hides.
        if array.dtype.names is not None and not (mask := _field_mask(array.dtype)).all():
            source.mask = mask.tolist()
        total += source.layout.nbytes
        source.end = total
        source += 1
    write.threads = 1 if in_order else _count_threads(write.descriptor, total, write.piece)
    _owner = _staging(write, accesses)
    return _run(write, poll)


def write_arrays(arrays, int descriptor, bint in_order, poll=None, scratch=None):
    """Write NumPy arrays and GpuViews to an empty file, in C order and the machine's byte order.

    With `in_order`, the file never has a gap. `poll` is called now and then, and may raise.
    `scratch` may have an idle buffer of `scratch_bytes()` for a device, by its ordinal.
    """
    cdef RuntimeLock _runtime = lock_runtime()
    cdef FileWrite* write
    cdef list filled = [array for array in arrays if array.nbytes]
    cdef dict buffers = {}
    if not filled:
        return
    for array in filled:
        if not isinstance(array, np.ndarray):
            buffers.setdefault(array.device, []).append(array.memory)
    scratch = scratch or {}
    with ExitStack() as stack:
        accesses = {
            device: stack.enter_context(ReadAccess(group, Stream(device), scratch.get(device)))
            for device, group in buffers.items()}
        write = new FileWrite()
        try:
            write.descriptor, write.piece = descriptor, PIECE_BYTES
            _write(write, filled, accesses, in_order, poll)
        finally:
            del write
