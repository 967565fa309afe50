"""Buffers over memory that cudamem has mapped from elsewhere, and must unmap after them."""

cimport cython
from libc.stdint cimport uint64_t

from cudamem.buffers.base cimport set_layout, watch
from cudamem.buffers.device cimport DeviceBuffer
from cudamem.buffers.dlpack cimport finish_import, stream_on
from cudamem.buffers.items cimport item_type
from cudamem.driver.loader cimport forked
from cudamem.runtime.deferred cimport POLL, Patience, add_chore, defer, reap
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.timeline cimport Tickets

cdef bint _postponed = False


@cython.final
@cython.no_gc  # the collector would finalise it before a buffer in a cycle had let go of it
cdef class Keeper:
    """A buffer's owner. It keeps `held`, and calls `release` when it dies.

    A release that `stalls` waits for the whole device, and so for a call that finds it idle.
    """

    cdef readonly object held
    cdef object release
    cdef bint stalls
    cdef object __weakref__

    def __cinit__(self, held, release=None, bint stalls=False):
        self.held, self.release, self.stalls = held, release, stalls

    def __dealloc__(self):
        global _postponed
        cdef Tickets none
        if self.release is not None and not forked:
            _postponed = _postponed or self.stalls
            defer(&none, None, self.release, self.stalls)


cdef void _release_postponed(Patience patience) noexcept:
    # Keepers die while deferred work is reaped, too late for that round. This is one more.
    global _postponed
    if _postponed:
        _postponed = False
        reap(patience)


def release_finished():
    """Release what is no longer in use, without waiting."""
    reap(POLL)
    _release_postponed(POLL)


def stream_for(int ordinal, stream):
    """Return the Stream that a `stream=` argument means for memory on a device."""
    return stream_on(ordinal, stream, True)


def borrow(Keeper keeper not None, uint64_t address, shape, dtype, Stream stream not None):
    """Return a buffer that holds `keeper` until all the work on it has finished."""
    cdef DeviceBuffer buf = DeviceBuffer.__new__(DeviceBuffer)
    set_layout(buf, shape, item_type(dtype))
    buf._ptr = address
    finish_import(buf, stream, keeper)
    watch(buf, stream)  # the user may launch kernels on it
    return buf


add_chore(_release_postponed)
