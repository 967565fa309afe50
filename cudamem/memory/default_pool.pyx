"""The pool that a device's buffers come from unless they name one."""

from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.pool cimport displaced_pools
from cudamem.memory.pool_scope cimport open_scopes, scoped_pool
from cudamem.runtime.device cimport device_by_ordinal, find_device
from cudamem.runtime.upcalls cimport pools_changed

import os
import threading

from cudamem.runtime.options import env_flag, parse_size

default_pool_watchers = []  # each is called with a new default pool, before its first allocation
cdef object _making_default = threading.RLock()


cdef MemPool _configured_pool(int ordinal):
    max_size = os.environ.get("CUDAMEM_MAX_SIZE", "").strip()
    backing = os.environ.get("CUDAMEM_BACKING", "").strip().lower() or "auto"
    if backing not in ("auto", "pages", "slabs"):
        raise ValueError(f"CUDAMEM_BACKING must be auto, pages or slabs, not {backing!r}")
    return MemPool(ordinal, backing=backing, debug=env_flag("CUDAMEM_DEBUG"),
                   max_size=parse_size(max_size, "CUDAMEM_MAX_SIZE") if max_size else None)


cdef MemPool default_pool(DeviceState device):
    if device.default_pool is None:
        if device.context.primary != device.context:
            return default_pool(device_by_ordinal(device.context.ordinal))
        with _making_default:
            if device.default_pool is None:  # unless another thread got here first
                pool = _configured_pool(device.context.ordinal)
                for watcher in default_pool_watchers:
                    watcher(pool)
                if device.default_pool is None:  # or called `set_pool` meanwhile
                    device.default_pool = pool
    return <MemPool>device.default_pool


cdef MemPool current_pool(DeviceState device):
    """The pool that this thread has chosen with `use_pool`, else the default one."""
    chosen = scoped_pool(device.context.ordinal) if open_scopes.load() else None
    return default_pool(device) if chosen is None else <MemPool>chosen


cdef MemPool pool_for_clients(DeviceState device):
    """The pool for other libraries: the default one, or the last that was no DriverMemPool."""
    cdef MemPool pool = default_pool(device)
    if pool.backing != "driver":
        return pool
    pool = displaced_pools.get(device.context.ordinal)
    if pool is None or not pool._open:
        pool = displaced_pools[device.context.ordinal] = _configured_pool(device.context.ordinal)
    return pool


def get_pool(device=None):
    """Return the pool that this thread's buffers on a device come from unless they name one."""
    cdef RuntimeLock _runtime = lock_runtime()
    return current_pool(find_device(device))


def set_pool(MemPool pool not None):
    """Make `pool` the default for its device. Buffers from the former one stay valid."""
    cdef RuntimeLock _runtime = lock_runtime()
    if not pool.in_service():
        pool.refuse()
    former = pool._device.default_pool
    if pool.backing != "driver":
        displaced_pools.pop(pool._device.context.ordinal, None)
    elif former is not None and former.backing != "driver":
        displaced_pools[pool._device.context.ordinal] = former
    pool._device.default_pool = pool
    pools_changed()
