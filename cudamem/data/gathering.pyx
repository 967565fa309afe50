"""Gathering batches into pinned memory, on the helper threads.

They call neither Python nor the driver, so they disturb no capture and need no GIL.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport memset
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from cudamem.buffers.base cimport Buffer, new_view, require_open
from cudamem.buffers.items cimport BYTE, ItemType, item_type
from cudamem.data.collating cimport Collator, Share
from cudamem.data.storage cimport Part, Spans, Storage
from cudamem.driver.loader cimport forked, require_driver
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.threads cimport Task, pause, thread_limit, workers
from cudamem.runtime.units cimport KIB, seconds
from cudamem.transfer.files cimport guard_freed_memory, guard_maps, reading_error

import os
from math import prod

cdef enum:
    AT_ONCE = 32 * KIB  # takes less time to gather than to wake a helper
    ALIGNMENT = 256  # of each array in the staging buffer


cdef struct Work:  # one collator's, on one batch
    PyObject* collator
    Share share
    uint64_t end  # the piece after its last
    size_t arrays


cdef cppclass Job:
    Task task
    vector[Work] works
    uint64_t pieces
    atomic[uint64_t] claimed
    atomic[uint64_t] finished
    atomic[int] outcome
    Part* culprit


cdef bint _work_once(Job* job, Spans* spans) noexcept nogil:
    cdef Work* work = job.works.data()
    cdef Part* part = NULL
    cdef int none = 0, outcome
    if job.claimed.load() >= job.pieces:
        return False
    cdef uint64_t number = job.claimed.fetch_add(1), before = 0
    if number >= job.pieces:
        return False
    while work.end <= number:
        before = work.end
        work += 1
    cdef uint64_t start = (number - before) * work.share.piece
    cdef uint64_t end = min(start + work.share.piece, work.share.units)
    if job.outcome.load() == 0:
        spans.clear()
        outcome = (<Collator>work.collator).fill(&work.share, start, end, spans, &part)
        if outcome and job.outcome.compare_exchange_strong(none, outcome):
            job.culprit = part
    job.finished.fetch_add(1)
    return True


cdef void _work(void* job) noexcept nogil:
    cdef Spans spans
    while _work_once(<Job*>job, &spans):
        pass


cdef void _help_awhile(Job* job) noexcept nogil:
    cdef double deadline = seconds() + 0.05
    cdef int idle_turns = 0
    cdef Spans spans
    while job.finished.load() < job.pieces and seconds() < deadline:
        if not _work_once(job, &spans):
            pause(&idle_turns)


@cython.final
@cython.no_gc
cdef class Gathering:
    """What some collators make of `batches`, each a first row and a count. Dropping it cancels it.

    The arrays lie one after another in `nbytes` of staging memory.
    """

    cdef Job* job
    cdef Storage storage
    cdef tuple collators
    cdef Buffer staging
    cdef readonly object nbytes
    cdef list finished_values
    cdef readonly list layouts  # for each batch, each array's (offset, nbytes, shape, dtype)

    def __cinit__(self, Storage storage not None, tuple collators not None, batches):
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Collator collator
        cdef ItemType item
        cdef Work work
        cdef Job* job
        cdef list layout
        self.job = job = new Job()
        self.storage, self.collators, self.layouts, self.nbytes = storage, collators, [], 0
        for first, count in batches:
            layout = []
            self.layouts.append(layout)
            for collator in collators:
                memset(&work, 0, sizeof(work))
                work.collator = <PyObject*>collator
                work.share.first, work.share.count = first, count
                for shape, item in collator.lay_out(&work.share):
                    offset, nbytes = self.nbytes + -self.nbytes % ALIGNMENT, prod(shape) * item.size
                    layout.append((offset, nbytes, shape, item.dtype))
                    self.nbytes = offset + nbytes
                    work.arrays += 1
                if work.share.units:
                    job.pieces += (work.share.units - 1) // work.share.piece + 1
                work.end = job.pieces
                job.works.push_back(work)

    def start(self, Buffer staging, *, bint past_cache=False, int most_helpers=12):
        """Begin to fill pinned memory, which may be None if there are no arrays.

        More helpers than the default slow the link down.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Job* job = self.job
        cdef Share* share
        cdef size_t number, index
        require_driver()
        if job.task.run != NULL:
            raise ValueError("this Gathering has started already")
        if any(self.layouts):
            if staging is None or not staging._on_host or staging._nbytes < self.nbytes:
                raise ValueError("the rows do not fit in this memory")
            require_open(staging)
            self.staging = new_view(staging, 0, None, self.nbytes, BYTE)
        offsets = iter([array[0] for layout in self.layouts for array in layout])
        for number in range(job.works.size()):
            share = &job.works[number].share
            share.past_cache = past_cache
            for index in range(job.works[number].arrays):
                share.targets[index] = <char*>staging._ptr + <uint64_t>next(offsets)
        if self.storage.in_memory:
            guard_maps()
        if self.storage.can_be_freed:
            guard_freed_memory()
        job.task.run, job.task.argument = _work, job
        cdef bint at_once = self.nbytes <= AT_ONCE and not self.storage.on_disk
        # The caller is off computing most of the time, so there is always one helper.
        cdef uint64_t helpers = max(min(thread_limit - 1, most_helpers), 1)
        with nogil:
            if at_once:
                _work(job)
            else:
                workers.post(&job.task, <int>min(helpers, (job.pieces + 1) // 2))

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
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
        cdef RuntimeLock _runtime = lock_runtime()
        return self.job.finished.load() == self.job.pieces and self.job.outcome.load() == 0

    def wait(self):
        """Help until every row is there, or raise what kept one from being read."""
        cdef RuntimeLock _runtime = lock_runtime()
        require_driver()
        if self.job.task.run == NULL:
            raise ValueError("this Gathering has not started")
        while self.job.finished.load() < self.job.pieces:
            with nogil:
                _help_awhile(self.job)
            PyErr_CheckSignals()
        if self.job.outcome.load():
            file = self.job.culprit.file
            raise reading_error(self.job.outcome.load(),
                                None if file == NULL else os.fsdecode(<bytes>file.path))

    def finish(self):
        """Complete the batches, once they are `ready`, and return their memory."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Work* work
        cdef size_t number
        if self.finished_values is None:
            self.finished_values = []
            for number in range(self.job.works.size()):
                work = &self.job.works[number]
                self.finished_values.append((<Collator>work.collator).finish(&work.share))
        return self.staging

    def values(self, Py_ssize_t batch):
        """Return each collator's host value for a finished batch."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.finished_values[batch * len(self.collators):(batch + 1) * len(self.collators)]

    def arrays(self):
        """Return all the arrays, as views of the staging memory."""
        cdef RuntimeLock _runtime = lock_runtime()
        if self.staging is None:
            raise ValueError("this Gathering has no memory")
        return [new_view(self.staging, offset, shape, nbytes, item_type(dtype))
                for layout in self.layouts for offset, nbytes, shape, dtype in layout]

    def cancel(self):
        """Stop, and wait until no thread writes to the staging memory any more."""
        cdef RuntimeLock _runtime = lock_runtime()
        if not forked:
            self.stop()
