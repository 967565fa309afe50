"""The pools that threads have chosen with `use_pool`. Native clients read them without the GIL."""

cimport cython
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from cudamem.driver.guards cimport LightLock, ScopeGuard, locked
from cudamem.driver.loader cimport forked
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.allocator.allocation cimport PAGES, SLABS
from cudamem.memory.peers cimport open_to_peers
from cudamem.memory.pool_base cimport Pool
from cudamem.memory.shared_pools cimport share_pool


cdef extern from * nogil:
    """
    static thread_local uint64_t thread_number = 0;
    """
    # Given at its first scope. The system's own numbers pass from dead threads to new ones.
    uint64_t thread_number


cdef struct Scope:
    uint64_t thread
    ScopedArena chosen
    void* owner  # the PoolScope, which keeps the pool


cdef cppclass Scopes:
    LightLock lock
    vector[Scope] items  # oldest first
    uint64_t threads  # that have had one

cdef Scopes* _all = new Scopes()


cdef Scope* _innermost(int ordinal) noexcept nogil:
    """The calling thread's scope on a device, or NULL. The lock is held."""
    cdef size_t index = _all.items.size()
    while index:
        index -= 1
        scope = &_all.items[index]
        if (scope.thread == thread_number and scope.chosen.arena.context.ordinal == ordinal
                and not scope.chosen.arena.lost_to_reset):
            return scope
    return NULL


cdef PoolScope _current(int ordinal):
    if forked or open_scopes.load() == 0:
        return None
    cdef ScopeGuard _lock = locked(_all.lock)
    cdef Scope* scope = _innermost(ordinal)
    return None if scope == NULL else <PoolScope>scope.owner


def current_scope(int ordinal):
    """Return the calling thread's scope on a device, or None."""
    cdef RuntimeLock _runtime = lock_runtime()
    return _current(ordinal)


cdef object scoped_pool(int ordinal):
    """The pool that the calling thread has chosen on a device, or None."""
    cdef PoolScope scope = _current(ordinal)
    return None if scope is None else scope._pool


cdef ScopedArena scoped_arena(int ordinal) noexcept nogil:
    cdef ScopeGuard _lock = locked(_all.lock)
    cdef Scope* scope = _innermost(ordinal)
    if scope == NULL:
        return ScopedArena(NULL, PAGES, False)
    scope.chosen.arena.references.fetch_add(1)
    return scope.chosen


cdef void _end(void* owner, Arena* arena) noexcept:
    cdef size_t kept = 0
    if forked:  # another thread may have held the lock
        return
    cdef ScopeGuard _lock = locked(_all.lock)
    for scope in _all.items:
        if scope.owner != owner and scope.chosen.arena != arena:
            _all.items[kept] = scope
            kept += 1
    _all.items.resize(kept)
    open_scopes.store(kept)


cdef void end_scopes(Arena* arena) noexcept:
    """For a pool that is closing."""
    _end(NULL, arena)


@cython.final
@cython.no_gc
cdef class PoolScope:
    """The calling thread's choice of `pool`, until any thread calls `close`."""

    cdef Pool _pool  # None once closed

    def __cinit__(self, Pool pool not None):
        global thread_number
        cdef RuntimeLock _runtime = lock_runtime()
        cdef ScopedArena chosen
        chosen.backing = PAGES if pool.backing == "pages" else SLABS
        chosen.open_to_peers = open_to_peers(pool)
        share_pool(pool)
        chosen.arena = pool.open_arena()  # last, since it may close whenever the GIL is released
        self._pool = pool
        cdef ScopeGuard _lock = locked(_all.lock)
        if thread_number == 0:
            _all.threads += 1
            thread_number = _all.threads
        _all.items.push_back(Scope(thread_number, chosen, <void*>self))
        open_scopes.store(_all.items.size())

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        _end(<void*>self, NULL)

    @property
    def pool(self):
        """The chosen pool, or None if the scope or the pool has ended."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self._pool if self._pool is not None and self._pool.in_service() else None

    def close(self):
        """End the scope."""
        cdef RuntimeLock _runtime = lock_runtime()
        _end(<void*>self, NULL)
        self._pool = None
