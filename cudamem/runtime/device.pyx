"""Devices and their contexts."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc
from libcpp.mutex cimport mutex

from cudamem.driver.cuda cimport (
    CU_STREAM_LEGACY,
    CUDA_ERROR_NOT_PERMITTED,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_SUCCESS,
    CUdevice,
    CUdevice_attribute,
    CUuuid,
)
from cudamem.driver.guards cimport ContextGuard, ScopeGuard, locked, push_context
from cudamem.driver.loader cimport check, cu, forked, require_driver
from cudamem.driver.runtime_lock cimport FREE_THREADED, RuntimeLock, lock_runtime
from cudamem.runtime.handles cimport cuda_python_type, parse_handle
from cudamem.runtime.sync.registry cimport (
    FOREIGN,
    OURS,
    check_for_reset,
    context_died,
    context_is_alive,
    enter_context,
    enter_relaxed,
    resetting,
    timeline_new,
    timelines_of,
)
from cudamem.runtime.sync.release_queue cimport (
    NO_WAIT,
    SYNCHRONIZED,
    Release,
    defer,
    release_due,
    retry_releases,
    wait_for_borrowed_contexts,
)
from cudamem.runtime.sync.timeline cimport (
    add_point,
    context_forget,
    context_synchronize,
    known_finished,
    point_now,
    wait_all,
)
from cudamem.runtime.threads cimport configure_workers, in_host_function
from cudamem.runtime.upcalls cimport after_reset, housekeeping, notice_libraries

import gc
import weakref
from importlib import import_module

from cudamem.driver.errors import CudaError
from cudamem.driver.loader import device_count
from cudamem.driver.runtime_lock import fork_safe
from cudamem.runtime.enums import DeviceAttribute, DeviceFlags, parse_device_flags
from cudamem.runtime.host import numa_node
from cudamem.runtime.options import enum_number, parse_enum, parse_integer


cdef extern from "cuda.h":
    const int CUDA_VERSION

HEADER_VERSION = CUDA_VERSION

only_device = None
cdef mutex* _opening = new mutex()
cdef list _devices = None
cdef dict _reset_ordinals = {}  # by the context's handle
cdef object _borrowed = fork_safe(weakref.WeakValueDictionary())


@cython.final
@cython.internal
cdef class ContextRelease(Release):
    """Keeps a borrowed context's owners until its work is over."""

    cdef Context* context

    cdef bint run(self) except -1:
        context_forget(self.context)
        return True


@cython.final
@cython.no_gc_clear
cdef class DeviceState:
    """A context as the rest of cudamem sees it. Unlike a Device, a user cannot close it.

    Those of primary contexts open their context on first use, and give way to a new one at a reset.
    """

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        # The Context itself stays, because finished timelines still point to it.
        cdef SyncSet work
        cdef ContextRelease item
        if self.context == NULL or self.context.primary == self.context or forked:
            return
        if self.context.legacy == NULL:  # it was never started
            return
        timelines_of(self.context, &work)
        if self.owners is not None:
            item = ContextRelease.__new__(ContextRelease)
            item.context, item.keep = self.context, self.owners
            defer(item, &work)
            return
        # With no owner to keep, the context may be destroyed the moment that this returns.
        with nogil:
            wait_all(&work)
            context_forget(self.context)

    cdef int open(self) except -1:
        cdef CUresult status
        if self.context.handle.load() == NULL:
            with nogil:
                status = open_context(self.context)
            check(status, "opening the device's context")
        return 0

    cdef Device wrap(self):
        cdef Device device = Device.__new__(Device)
        device._state = self
        device._hash = self.context.ordinal
        return device


cdef CUresult _start(Context* context, CUcontext handle) noexcept nogil:
    cdef CUresult status = cu.cuCtxGetId(handle, &context.driver_id)
    if status != CUDA_SUCCESS:
        return status
    context.legacy = timeline_new(context, CU_STREAM_LEGACY, OURS, 0)
    context.unknown_streams = timeline_new(context, NULL, FOREIGN, 0)
    context.legacy.immortal = context.unknown_streams.immortal = context.primary == context
    context.handle.store(handle)  # last: other threads take it as the sign that the rest is there
    return CUDA_SUCCESS


cdef CUresult open_context(Context* context) noexcept nogil:
    cdef ScopeGuard _lock = locked(_opening[0])
    cdef CUcontext handle = NULL
    if context.handle.load() != NULL:
        return CUDA_SUCCESS
    cdef CUresult status = cu.cuDevicePrimaryCtxRetain(&handle, context.device)
    if status != CUDA_SUCCESS:
        return status
    status = _start(context, handle)
    if status != CUDA_SUCCESS:
        cu.cuDevicePrimaryCtxRelease(context.device)
    return status


cdef DeviceState _new_state(Context* like):
    """One that is not open, on the same device as `like` unless that is NULL."""
    cdef DeviceState state = DeviceState.__new__(DeviceState)
    cdef Context* context = <Context*>calloc(1, sizeof(Context))
    if context == NULL:
        raise MemoryError()
    state.context = context.primary = context
    context.driver_id = <unsigned long long>-1
    if like != NULL:
        context.device, context.ordinal = like.device, like.ordinal
        context.numa_node, context.total_memory = like.numa_node, like.total_memory
    return state


cdef DeviceState _describe(int ordinal):
    """A new state, with all that is known before its context is opened."""
    cdef DeviceState state = _new_state(NULL)
    cdef Context* context = state.context
    cdef char[32] bus_id
    context.ordinal = ordinal
    check(cu.cuDeviceGet(&context.device, ordinal), "finding a device")
    check(cu.cuDeviceTotalMem(&context.total_memory, context.device), "reading a device's size")
    check(cu.cuDeviceGetPCIBusId(bus_id, sizeof(bus_id), context.device), "locating a device")
    context.numa_node = numa_node((<char*>bus_id).decode())
    return state


cdef inline list _all_devices():
    global _devices, only_device
    require_driver()
    if _devices is None:
        configure_workers()
        found = [_describe(ordinal) for ordinal in range(device_count())]
        if _devices is None:
            _devices = found
            only_device = found[0] if len(found) == 1 else None
    return _devices


cdef void add_work_of_all_devices(SyncSet* points) noexcept:
    """With several devices, add all work so far on each that any library has opened."""
    cdef DeviceState state
    cdef unsigned flags
    cdef int active = 0
    for state in _devices if only_device is None else ():
        if state.context.handle.load() == NULL:
            status = cu.cuDevicePrimaryCtxGetState(state.context.device, &flags, &active)
            if status != CUDA_SUCCESS or not active or open_context(state.context) != CUDA_SUCCESS:
                continue
        add_point(points, point_now(state.context.unknown_streams))


cdef int _replace(DeviceState dead) except -1:
    global only_device
    cdef DeviceState fresh = _new_state(dead.context)
    if _devices[dead.context.ordinal] is not dead:  # another thread got here first
        return 0
    _devices[dead.context.ordinal] = fresh
    _reset_ordinals[<uintptr_t>dead.context.handle.load()] = dead.context.ordinal
    dead.context.successor = fresh.context
    if only_device is dead:
        only_device = fresh
    after_reset(dead.context)
    dead.default_pool = dead.private_stream = None
    cu.cuDevicePrimaryCtxRelease(dead.context.device)
    release_due(NO_WAIT)
    retry_releases()
    return 0


cdef int notice_resets() except -1:
    """Give each device that has been reset, by anybody, a fresh start."""
    global check_for_reset
    cdef DeviceState state
    check_for_reset = False  # no-cython-lint
    notice_libraries()
    for state in _all_devices():
        if not context_is_alive(state.context):
            _replace(state)
    return 0


cdef inline DeviceState _living(int ordinal):
    if not context_is_alive((<DeviceState>_devices[ordinal]).context):
        notice_resets()
    return <DeviceState>_devices[ordinal]


cdef DeviceState _numbered(object ordinal):
    cdef list devices = _all_devices()
    if not 0 <= ordinal < len(devices):
        raise ValueError(f"there is no device {ordinal}: this process sees {len(devices)}")
    return _living(ordinal)


cdef DeviceState _current():
    cdef list devices = _all_devices()
    cdef CUcontext current = NULL
    cdef CUdevice device = 0
    cdef CUresult status
    if len(devices) > 1:
        check(cu.cuCtxGetCurrent(&current), "reading the current context")
        if current != NULL and (status := cu.cuCtxGetDevice(&device)) != CUDA_SUCCESS:
            notice_resets()  # a context stays current when it is reset, but answers no more
            if <uintptr_t>current not in _reset_ordinals:
                check(status, "reading the current device")
            device = _reset_ordinals[<uintptr_t>current]
    return _living(device)


cdef DeviceState find_device(object device):
    """The device that a `device=` argument names, whose context may not be open yet."""
    if device is None:
        return _current()
    if isinstance(device, Device):
        return (<Device>device).state()
    if type(device) is not int and cuda_python_type(device) == "CUdevice":
        device = int(device)
    return _numbered(parse_integer(device, "device (unless it is a Device)"))


cdef DeviceState resolve_device(object device):
    """The opened device that a `device=` argument names."""
    cdef DeviceState state = find_device(device)
    if state.context.handle.load() == NULL:
        state.open()
    return state


cdef DeviceState device_by_ordinal(int ordinal):
    return resolve_device(ordinal)


cdef DeviceState any_device():
    """A device for work that any will do for, without opening a context needlessly."""
    cdef DeviceState state
    notice_resets()
    for state in _devices:
        if state.context.handle.load() != NULL:
            return state
    return resolve_device(None)


cdef CUresult _device_of(CUcontext handle, CUdevice* device) noexcept:
    cdef ContextGuard entered = push_context(handle)
    return entered.status or cu.cuCtxGetDevice(device)


cdef DeviceState _primary_beside(CUcontext handle):
    cdef CUdevice device = 0
    check(_device_of(handle, &device), "finding a borrowed context's device")
    return device_by_ordinal(device)


cdef DeviceState device_of_context(CUcontext handle):
    """The device whose primary or borrowed context this is, else None."""
    cdef DeviceState state
    for state in _all_devices():
        if state.context.handle.load() == handle and context_is_alive(state.context):
            return state
    state = _primary_beside(handle)
    return state if state.context.handle.load() == handle else _borrowed.get(<uintptr_t>handle)


cdef CUresult _read_flags(Context* context, unsigned* flags) noexcept nogil:
    cdef int active
    if context.primary == context:  # which need not be open for this
        return cu.cuDevicePrimaryCtxGetState(context.device, flags, &active)
    cdef ContextGuard entered = enter_context(context)
    return entered.status or cu.cuCtxGetFlags(flags)


cdef CUresult _write_flags(Context* context, unsigned flags) noexcept nogil:
    if context.primary == context:
        return cu.cuDevicePrimaryCtxSetFlags(context.device, flags)
    cdef ContextGuard entered = enter_context(context)
    return entered.status or cu.cuCtxSetFlags(flags)


cdef class Device:
    """A GPU, used through its primary context, which CuPy, Numba and PyTorch share.

    `ordinal` defaults to the device of the thread's current context, else 0. The context is
    opened when it is first needed.
    """

    def __init__(self, ordinal=None):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._state is not None:
            raise TypeError("this Device is already initialised")
        self._state = find_device(ordinal)
        self._hash = self._state.context.ordinal

    @classmethod
    def borrow(cls, handle, owner=None):
        """Wrap someone else's context, which cudamem never destroys, and keep `owner` alive."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef uintptr_t address = parse_handle(handle, "handle", "CUcontext")
        cdef DeviceState state
        if address < 4096:
            raise ValueError(f"{address} is not a context; for an ordinal, use Device({address})")
        state = device_of_context(<CUcontext>address)
        if state is None:
            # The last object's destructor may run late, after the caller has destroyed the context.
            if FREE_THREADED and owner is None:
                raise ValueError("on free-threaded Python, a context that is not a primary one "
                                 "needs an owner that keeps it alive")
            primary = _primary_beside(<CUcontext>address).context
            state = _new_state(primary)
            state.context.primary = primary
            check(_start(state.context, <CUcontext>address), "identifying a context")
            _borrowed[address] = state
        if owner is not None and state.context.primary != state.context:
            state.owners = (state.owners or {}) | {id(owner): owner}
        device = state.wrap()
        device._owner = owner
        return device

    cdef DeviceState state(self):
        if self._state is None:
            raise ValueError("this Device is closed")
        if not context_is_alive(self._state.context):  # it names the GPU, and so outlasts a reset
            self._state = _living(self._hash)
        return self._state

    @property
    def ordinal(self):
        """The device's number in this process."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.state().context.ordinal

    @property
    def context(self):
        """The CUcontext, as an integer."""
        cdef RuntimeLock _runtime = lock_runtime()
        return <uintptr_t>resolve_device(self).context.handle.load()

    @property
    def handle(self):
        """The same as `context`; what `borrow` takes."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.context

    @property
    def name(self):
        """The product name."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef char[256] name
        check(cu.cuDeviceGetName(name, sizeof(name), self.state().context.device),
              "reading the device's name")
        return (<char*>name).decode()

    @property
    def uuid(self):
        """The UUID, as nvidia-smi prints it after "GPU-"."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef CUuuid uuid
        check(cu.cuDeviceGetUuid(&uuid, self.state().context.device), "reading the device's UUID")
        text = (<char*>uuid.bytes)[:16].hex()
        return "-".join([text[:8], text[8:12], text[12:16], text[16:20], text[20:]])

    @property
    def compute_capability(self):
        """The major and minor architecture version."""
        cdef RuntimeLock _runtime = lock_runtime()
        return (self.attribute(DeviceAttribute.COMPUTE_CAPABILITY_MAJOR),
                self.attribute(DeviceAttribute.COMPUTE_CAPABILITY_MINOR))

    @property
    def total_memory(self):
        """The size of the device's memory in bytes."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.state().context.total_memory

    @property
    def l2_cache_size(self):
        """The size of the L2 cache in bytes."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.attribute(DeviceAttribute.L2_CACHE_SIZE)

    @property
    def default_stream(self):
        """The legacy default stream."""
        cdef RuntimeLock _runtime = lock_runtime()
        return import_module("cudamem.runtime.stream").Stream.borrow(0, device=self)

    def attribute(self, attribute):
        """Return an attribute, named by DeviceAttribute, its lower-case name, or cuda-python."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = self.state()  # kept, in case the argument closes this object
        cdef int value = 0
        if isinstance(attribute, str):
            attribute = parse_enum(DeviceAttribute, attribute)
        number = enum_number(DeviceAttribute, attribute)  # which may be newer than our list
        if not 0 < number < 2 ** 31:
            raise ValueError(f"{number} is not a device attribute")
        check(cu.cuDeviceGetAttribute(&value, <CUdevice_attribute><int>number,
                                      state.context.device), "reading a device attribute")
        return value

    def properties(self):
        """Return a DeviceProperties: the limits and features that programs usually ask about."""
        cdef RuntimeLock _runtime = lock_runtime()
        return import_module("cudamem.runtime.properties").read_properties(self)

    @property
    def flags(self):
        """The context's DeviceFlags."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = self.state()
        cdef unsigned flags = 0
        with nogil:
            status = _read_flags(state.context, &flags)
        check(status, "reading a context's flags")
        return DeviceFlags(flags)

    def set_flags(self, flags):
        """Replace the context's DeviceFlags, for every library that shares it, at any time."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = self.state()
        # Mapping host memory is always on, and not a flag that the driver lets anybody set.
        cdef unsigned bits = int(parse_device_flags(flags)) & ~int(DeviceFlags.MAP_HOST)
        with nogil:
            status = _write_flags(state.context, bits)
        check(status, "setting a context's flags")

    def memory_info(self):
        """Return the driver's count of (free, total) bytes. Cached pool memory is not free."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = resolve_device(self)
        cdef size_t free = 0, total = 0
        cdef ContextGuard entered = enter_relaxed(state.context)
        with nogil:
            status = entered.status or cu.cuMemGetInfo(&free, &total)
        check(status, "reading free memory")
        return free, total

    def synchronize(self):
        """Wait for all work on the device, and release whatever was waiting for it."""
        cdef RuntimeLock _runtime = lock_runtime()
        cdef DeviceState state = resolve_device(self)
        cdef CUresult status
        require_driver()
        with nogil:
            status = context_synchronize(state.context)
            if status == CUDA_SUCCESS:
                wait_for_borrowed_contexts(state.context)
        check(status, "synchronising the device")
        housekeeping(SYNCHRONIZED)

    def make_current(self):
        """Make this the calling thread's current context, and so what `device=None` means."""
        cdef RuntimeLock _runtime = lock_runtime()
        if in_host_function():
            check(CUDA_ERROR_NOT_PERMITTED, "changing the context")
        cdef CUcontext handle = resolve_device(self).context.handle.load()
        check(cu.cuCtxSetCurrent(handle), "changing the context")

    def reset(self):
        """Destroy the primary context, and all that any library has in it. It clears device errors.

        Buffers, streams, pools and the rest from before raise from then on, and new ones work. No
        other thread may be using the device meanwhile.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        _reset(self)

    def close(self):
        """Let go of this object. The context, and everything made in it, lives on."""
        cdef RuntimeLock _runtime = lock_runtime()
        self._state = self._owner = None

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.state()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __eq__(self, other):
        cdef RuntimeLock _runtime = lock_runtime()
        if not isinstance(other, Device):
            return NotImplemented
        cdef Device device = <Device>other
        return self is device or (self._state is not None and device._state is not None
                                  and self.state() is device.state())

    def __hash__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return self._hash

    def __reduce__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self.state().context.primary != self._state.context:
            raise TypeError("a borrowed context cannot be pickled: it belongs to this process")
        return Device, (self.ordinal,)

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._state is None:
            return "<Device closed>"
        return f"<Device {self.ordinal}>" if forked else f"<Device {self.ordinal}: {self.name}>"


cdef bint _has_failed(Device device) except -1:
    try:
        device.memory_info()
    except CudaError:
        return True
    return False


cdef void _drain_others(Context* context) noexcept nogil:
    """Other contexts may be using its memory, and must not fault. Their errors are their own."""
    cdef SyncSet found
    timelines_of(NULL, &found)
    for point in found:
        other = point.timeline.context
        if (other != context and point.timeline == other.unknown_streams
                and not known_finished(point)):
            context_synchronize(other)


cdef int _drain(Device device, Context* context) except -1:
    cdef CUresult status
    with nogil:
        _drain_others(context)
        status = context_synchronize(context)
    # After a device error, a capture cannot be ended.
    if status == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED and not _has_failed(device):
        check(status, "resetting a device while a graph is being captured")
    if status == CUDA_SUCCESS:  # any other failure is likely the very reason for the reset
        housekeeping(SYNCHRONIZED)
    if context.host_views:
        gc.collect()
    if context.host_views:
        raise BufferError("the device cannot be reset while arrays view its managed or "
                          "write-combined memory, which would vanish under them; drop them first")
    return 0


cdef CUresult _reset_context(Context* context) noexcept nogil:
    cdef ScopeGuard _lock = locked(resetting[0])
    cdef CUresult status = cu.cuDevicePrimaryCtxReset(context.device)
    if status == CUDA_SUCCESS and context.handle.load() != NULL:
        context_died(context)
    return status


cdef int _reset(Device device) except -1:
    """What follows a reset, whoever made it, is `notice_resets`."""
    cdef DeviceState state = find_device(device)
    cdef Context* context = state.context
    cdef CUresult status
    require_driver()
    if context.primary != context:
        raise ValueError("a borrowed context cannot be reset: it belongs to someone else")
    if in_host_function():
        check(CUDA_ERROR_NOT_PERMITTED, "resetting the device")
    if context.handle.load() != NULL:
        _drain(device, context)
    with nogil:
        status = _reset_context(context)
    notice_resets()
    return check(status, "resetting the device")
