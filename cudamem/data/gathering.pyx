"""Gathering one batch's rows into pinned memory, on the helper threads.

They call neither Python nor the driver, so they disturb no capture and need no GIL.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from cudamem.buffers.base cimport Buffer, new_view, require_open
from cudamem.data.order cimport Order, row_at, set_order
from cudamem.data.storage cimport Field, Part, Storage, check_map, note_read, part_at, read_rows
from cudamem.driver.loader cimport forked, require_driver
from cudamem.io.descriptors cimport FilePointer
from cudamem.runtime.threads cimport Task, pause, thread_limit, workers
from cudamem.runtime.units cimport KIB, seconds
from cudamem.transfer.files cimport guard_freed_memory, guard_maps, read_guarded, reading_error

import os


cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)

cdef enum:
    SCATTERED_ROWS = 128  # at most in a piece, since each may be a trip to the disk
    AT_ONCE = 32 * KIB  # takes less time to gather than to wake a helper


cdef struct Share:  # one column's pieces
    Field* field
    char* target
    uint64_t nbytes
    uint64_t piece  # bytes
    uint64_t end  # the piece after its last


cdef cppclass Job:
    Task task
    Order order
    uint64_t first
    vector[Share] shares
    uint64_t pieces
    atomic[uint64_t] claimed
    atomic[uint64_t] finished
    atomic[int] outcome
    Part* culprit
    atomic[FilePointer]* unchecked


cdef struct Piece:
    Job* job
    Share* share
    uint64_t start
    uint64_t end
    Part* part  # being read
    int outcome


cdef inline void _expect(Field* field, uint64_t row) noexcept nogil:
    """Start fetching a row, whose page is likely in no cache and no TLB."""
    cdef Part* part = part_at(field, row)
    if part.in_memory and part.layout.axes.empty():
        prefetch(part.layout.base + (row - (part.end - part.rows)) * part.row_bytes)


cdef void _read_piece(void* argument) noexcept nogil:
    cdef Piece* piece = <Piece*>argument
    cdef Field* field = piece.share.field
    cdef Order* order = &piece.job.order
    cdef uint64_t position = piece.job.first + piece.start // field.row_bytes
    cdef uint64_t skip = piece.start % field.row_bytes, offset = piece.start
    cdef uint64_t row, following = row_at(order, position), rows, nbytes
    while offset < piece.end and piece.outcome == 0:
        row, rows = following, 1
        piece.part = part_at(field, row)
        if order.rounds == 0 and (
                piece.part.in_memory or piece.part.stride == piece.part.row_bytes):
            rows = min(piece.part.end - row, (piece.end - offset) // field.row_bytes + 1)
        nbytes = min(rows * field.row_bytes - skip, piece.end - offset)
        position += rows
        if offset + nbytes < piece.end:
            following = row_at(order, position)
            _expect(field, following)
        piece.outcome = read_rows(piece.part, row, skip, nbytes, piece.share.target + offset)
        note_read(piece.part, piece.job.unchecked)
        offset += nbytes
        if piece.outcome == 0:
            piece.outcome = check_map(piece.part, row, skip + nbytes, offset == piece.end or not (
                piece.part.end - piece.part.rows <= following < piece.part.end))
        skip = 0


cdef bint _work_once(Job* job) noexcept nogil:
    cdef Share* share = job.shares.data()
    cdef Piece piece
    cdef int none = 0, outcome
    if job.claimed.load() >= job.pieces:
        return False
    cdef uint64_t number = job.claimed.fetch_add(1), before = 0
    if number >= job.pieces:
        return False
    while share.end <= number:
        before = share.end
        share += 1
    piece = Piece(job, share, (number - before) * share.piece, 0, NULL, 0)
    piece.end = min(piece.start + share.piece, share.nbytes)
    if job.outcome.load() == 0:
        outcome = read_guarded(_read_piece, &piece)
        outcome = outcome if outcome else piece.outcome
        if outcome and job.outcome.compare_exchange_strong(none, outcome):
            job.culprit = piece.part
    job.finished.fetch_add(1)
    return True


cdef void _work(void* job) noexcept nogil:
    while _work_once(<Job*>job):
        pass


cdef void _help_awhile(Job* job) noexcept nogil:
    cdef double deadline = seconds() + 0.05
    cdef int idle_turns = 0
    while job.finished.load() < job.pieces and seconds() < deadline:
        if not _work_once(job):
            pause(&idle_turns)


cdef uint64_t _piece_size(Field* field, uint64_t nbytes, bint scattered) noexcept:
    cdef uint64_t size = min(max(nbytes // 32, <uint64_t>128 * KIB), <uint64_t>1024 * KIB)
    if field.row_bytes > size:
        return max(size - size % field.itemsize, field.itemsize)
    cdef uint64_t rows = size // field.row_bytes
    return field.row_bytes * (min(rows, <uint64_t>SCATTERED_ROWS) if scattered else rows)


@cython.final
@cython.no_gc
cdef class Gathering:
    """Starts reading `count` rows, from position `first` of an epoch, into a target a column.

    A `seed` of None keeps the rows in order. Dropping it cancels it.
    """

    cdef Job* job
    cdef Storage storage
    cdef list targets

    def __cinit__(self, Storage storage not None, targets, seed, uint64_t epoch, uint64_t first,
                  uint64_t count):
        cdef Job* job
        cdef Field* field
        cdef Buffer target
        cdef uint64_t nbytes, piece, total = 0
        cdef size_t index
        require_driver()
        self.job = job = new Job()
        self.storage, self.targets = storage, []
        set_order(&job.order, storage.rows, seed is not None, seed or 0, epoch)
        job.first, job.unchecked = first, &storage.unchecked
        for index in range(storage.fields.size()):
            field, target = &storage.fields[index], targets[index]
            if target is None or not target._on_host or not storage.rows or (
                    field.row_bytes and count > target._nbytes // field.row_bytes):
                raise ValueError("the rows do not fit in this memory")
            require_open(target)
            self.targets.append(new_view(target, 0, None, target._nbytes, target._item))
            nbytes = count * field.row_bytes
            if nbytes:
                piece = _piece_size(field, nbytes, seed is not None)
                job.pieces += (nbytes + piece - 1) // piece
                job.shares.push_back(Share(field, <char*>target._ptr, nbytes, piece, job.pieces))
                total += nbytes
        if storage.in_memory:
            guard_maps()
        if storage.can_be_freed:
            guard_freed_memory()
        job.task.run, job.task.argument = _work, job
        # The caller is off computing most of the time, so there is always one helper.
        cdef uint64_t helpers = max(thread_limit - 1, 1)
        with nogil:
            if total <= AT_ONCE and not storage.on_disk:
                _work(job)
            else:
                workers.post(&job.task, <int>min(helpers, (job.pieces + 1) // 2))

    def __dealloc__(self):
        if self.job != NULL and not forked:
            self.stop()
            del self.job

    cdef void stop(self) noexcept:
        cdef Job* job = self.job
        cdef uint64_t claimed = job.claimed.exchange(job.pieces)
        job.finished.fetch_add(job.pieces - min(claimed, job.pieces))
        with nogil:
            workers.join(&job.task)

    @property
    def ready(self):
        """Whether every row is there."""
        return self.job.finished.load() == self.job.pieces and self.job.outcome.load() == 0

    def wait(self):
        """Help until every row is there, or raise what kept one from being read."""
        require_driver()
        while self.job.finished.load() < self.job.pieces:
            with nogil:
                _help_awhile(self.job)
            PyErr_CheckSignals()
        if self.job.outcome.load():
            file = self.job.culprit.file
            raise reading_error(self.job.outcome.load(),
                                None if file == NULL else os.fsdecode(<bytes>file.path))

    def cancel(self):
        """Stop, and wait until no thread writes to the targets any more."""
        if not forked:
            self.stop()


def rows_at(uint64_t rows, seed, uint64_t epoch, uint64_t first, uint64_t count):
    """Return the rows that a Gathering with these arguments would read."""
    cdef Order order
    if not 0 < rows < <uint64_t>1 << 62:
        raise ValueError(f"there is no order of {rows} rows")
    set_order(&order, rows, seed is not None, seed or 0, epoch)
    return [row_at(&order, first + index) for index in range(count)]
