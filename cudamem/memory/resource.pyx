"""The interface between a buffer and wherever its memory comes from."""

from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime


cdef class Resource:
    """A source of memory: a pool, or one of the kinds in unpooled.pyx.

    `stream` is the allocation stream, and None for host memory. All calls hold the GIL.
    """

    def __cinit__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.owns_memory = True

    cdef int do_allocate(self, Allocation* allocation, Stream stream) except -1:
        """Set the `address` of an allocation of `nbytes`, at least 1, or raise."""
        return 0

    cdef Release do_free(self, Allocation* allocation, Stream stream, SyncSet* users):
        """Take back memory that is in use until `users` finish, without waiting.

        Either take over `users` and return None, as a pool does, or return what is left to do, for
        the caller to defer.
        """
        return None

    cdef bint free_at_once(self, Allocation* allocation, SyncPoint last_use) noexcept:
        """The fast form of `do_free`, for memory used on one stream at most, if there is one."""
        return False

    cdef int begin_call(self, uint64_t address) except -1:
        """Say that work on the memory is being queued. `end_call` follows, even if this raises."""
        return 0

    cdef void end_call(self, uint64_t address) noexcept:
        pass

    cdef int prepare_export(self, Allocation* allocation) except -1:
        """Another library is getting the memory, and may use it from any device."""
        return 0

    cdef bint is_lost(self) noexcept:
        """Whether a device reset has destroyed all of its memory."""
        return False
