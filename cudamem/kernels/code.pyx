"""How long a module or an executable graph lives: until nobody holds it and its runs are over."""

cimport cython
from libc.stdint cimport uintptr_t

from cudamem.driver.cuda cimport CUDA_SUCCESS, CUgraphExec, CUmodule
from cudamem.driver.loader cimport cu, forked, warn
from cudamem.runtime.handles cimport parse_handle
from cudamem.runtime.stream cimport resolve_stream
from cudamem.runtime.sync.capture cimport finish_capture
from cudamem.runtime.sync.capture_probe cimport any_capture_running
from cudamem.runtime.sync.release_queue cimport NO_WAIT, add_chore, defer
from cudamem.runtime.sync.timeline cimport Visit, enter_relaxed, leave_relaxed, wait_all
from cudamem.runtime.threads cimport in_host_function

from functools import partial

cdef list _postponed = []  # graphs that died during a capture, which destroying them could ruin


@cython.final
@cython.no_gc_clear
cdef class Code:
    """A driver's handle to something that runs. Unlike its public wrappers, it cannot be closed.

    A call keeps a reference of its own, so `close` on another thread takes nothing from it.
    """

    def __dealloc__(self):
        cdef bint stalls = self.kind == MODULE
        if self.handle == NULL or forked:
            return
        if self.kind == BORROWED_CODE:
            defer(&self.runs, self.owner, None, False)
            return
        if self.device.context.primary != self.device.context and self.device.owners is None:
            # With no owner to keep, the context may be destroyed the moment that this returns.
            with nogil:
                wait_all(&self.runs)
            stalls = False
        defer(&self.runs, self.owner, _bind(_destroyer, self.device, <uintptr_t>self.handle,
                                            self.kind == MODULE, self.capture_id), stalls)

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


def _destroy(DeviceState device not None, uintptr_t handle, bint is_module, uint64_t capture_id):
    cdef Visit visit
    cdef CUresult status
    cdef SyncSet none
    if capture_id:
        with nogil:
            finish_capture(capture_id)
    if not is_module and any_capture_running():
        _postponed.append(_bind(_destroyer, device, handle, False, 0))
        defer(&none, None, _catching_up, True)  # for a pool that runs short
        return
    with nogil:
        status = enter_relaxed(device.context, &visit)
        if status == CUDA_SUCCESS and is_module:
            status = cu.cuModuleUnload(<CUmodule>handle)
        elif status == CUDA_SUCCESS:
            status = cu.cuGraphExecDestroy(<CUgraphExec>handle)
        leave_relaxed(visit)
    warn(status, "unloading a module" if is_module else "destroying a graph")


cdef void destroy_postponed(WaitPolicy policy) noexcept:
    while _postponed and not (forked or in_host_function() or any_capture_running()):
        _postponed.pop()()


def _catch_up():
    destroy_postponed(NO_WAIT)


# Code also dies at exit, when the module's Python names may be gone.
cdef object _bind = partial, _destroyer = _destroy, _catching_up = _catch_up

add_chore(destroy_postponed)
