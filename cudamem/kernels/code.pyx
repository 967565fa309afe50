"""How long a module or an executable graph lives: until nobody holds it and its runs are over."""

cimport cython
from libc.stdint cimport uintptr_t

from cudamem.driver.cuda cimport CUgraphExec, CUmodule
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport cu, forked, warn
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.handles cimport parse_handle
from cudamem.runtime.stream cimport resolve_stream
from cudamem.runtime.sync.capture cimport finish_capture
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.registry cimport enter_context
from cudamem.runtime.sync.release_queue cimport DEVICE_IDLE, NO_CAPTURE, Release, defer, keep_until
from cudamem.runtime.sync.timeline cimport wait_all


@cython.final
@cython.internal
cdef class CodeRelease(Release):
    cdef DeviceState device
    cdef void* handle
    cdef CodeKind kind
    cdef uint64_t capture_id

    cdef bint run(self) except -1:
        if self.capture_id:  # its memory need not wait for other captures to end
            with nogil:
                finish_capture(self.capture_id)
        if self.kind == GRAPH and any_capture_running():
            self.condition, self.capture_id = NO_CAPTURE, 0
            return False
        cdef ContextGuard entered = enter_context(self.device.context)
        with nogil:
            status = (entered.status
                      or (cu.cuModuleUnload(<CUmodule>self.handle) if self.kind == MODULE
                          else cu.cuGraphExecDestroy(<CUgraphExec>self.handle)))
        warn(status, "unloading a module" if self.kind == MODULE else "destroying a graph")
        return True


@cython.final
@cython.no_gc_clear
cdef class Code:
    """A driver's handle to something that runs. Unlike its public wrappers, it cannot be closed.

    A call keeps a reference of its own, so `close` on another thread takes nothing from it.
    """

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self.handle == NULL or forked:
            return
        if self.kind == BORROWED_CODE:
            keep_until(self.owner, &self.runs)
            return
        cdef CodeRelease item = CodeRelease.__new__(CodeRelease)
        item.device, item.handle, item.kind = self.device, self.handle, self.kind
        item.keep, item.capture_id = self.owner, self.capture_id
        if self.device.context.primary != self.device.context and self.device.owners is None:
            # With no owner to keep, the context may be destroyed the moment that this returns.
            with nogil:
                wait_all(&self.runs)
        elif self.kind == MODULE:
            item.condition = DEVICE_IDLE
        defer(item, &self.runs)

    cdef Stream own(self, object stream, str what):
        """The Stream for a `stream=` argument, which must be in the same context."""
        cdef Stream chosen = resolve_stream(stream, self.device)
        cdef int here = self.device.context.ordinal, there = chosen._device.context.ordinal
        if here != there:
            raise ValueError(f"the {what} is on device {here}, but the stream is on device {there}")
        if chosen._device is not self.device:
            raise ValueError(f"the {what} and the stream are in different contexts")
        return chosen


cdef Code new_code(void* handle, CodeKind kind, DeviceState device, object owner):
    cdef Code code = Code.__new__(Code)
    code.handle = handle
    code.kind = kind
    code.device = device
    code.owner = owner
    return code


cdef void* parse_borrowed(object handle, str kind) except NULL:
    cdef uintptr_t address = parse_handle(handle, "handle", kind)
    if address < 4096:
        raise ValueError(f"{address} is not a {kind}")
    return <void*>address
