"""The calls that go up the layers, and the order in which the layers do their housekeeping."""

from cudamem.runtime.spare_streams cimport drop_spare_streams
from cudamem.runtime.sync.capture cimport forget_destroyed_graphs
from cudamem.runtime.sync.hazards cimport forget_finished_uses
from cudamem.runtime.sync.registry cimport check_for_reset
from cudamem.runtime.sync.release_queue cimport SYNCHRONIZED, release_due, retry_releases
from cudamem.runtime.sync.timeline cimport context_forget
from cudamem.runtime.threads cimport in_host_function

import sys
from importlib import import_module

from cudamem.runtime.sync.library_captures import watch_captures

cdef dict _modules = sys.modules
cdef Py_ssize_t _module_count = 0
cdef object _watch_captures = watch_captures  # at exit, the module's Python names may be gone


cdef object export_buffer(object buf):
    return import_module("cudamem.ipc.handle").export(buf)


cdef int empty_library_caches() except -1:
    import_module("cudamem.adapters.registry").empty_caches()
    return 0


cdef int notice_libraries() except -1:
    """Adapt to the GPU libraries that the program has imported by now."""
    global check_for_reset, _module_count
    # Numba's users call cuda.close(), and an allocation from the cache would not notice.
    if "numba.cuda" in _modules or "numba_cuda_mlir.cuda" in _modules:
        check_for_reset = True  # no-cython-lint
    if len(_modules) != _module_count:
        _module_count = len(_modules)
        _watch_captures()
    return 0


cdef void housekeeping(WaitPolicy policy) noexcept:
    """What every synchronisation ends with."""
    if in_host_function():  # which may not call the driver
        return
    release_due(policy)
    forget_destroyed_graphs()
    upcalls.trim_pools(policy)
    retry_releases()  # after trimming, which finishes closed pools
    if policy >= SYNCHRONIZED:
        forget_finished_uses()
    notice_libraries()


cdef int after_reset(Context* dead) except -1:
    """Have every layer let go of what it kept in a context that has died."""
    with nogil:
        context_forget(dead)
        drop_spare_streams(dead)
        upcalls.join_copy_helpers()
    return upcalls.stop_pools(dead)


cdef int pools_changed() except -1:
    """Say that a pool has closed, or become a default one."""
    return 0 if upcalls.rebind_clients == NULL else upcalls.rebind_clients()
