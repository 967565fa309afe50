"""DLPack, out and in, with both kinds of capsule."""

cimport cython
from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.object cimport PyObject
from cpython.pycapsule cimport (
    PyCapsule_CheckExact,
    PyCapsule_Destructor,
    PyCapsule_GetPointer,
    PyCapsule_IsValid,
    PyCapsule_New,
    PyCapsule_SetName,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

from cudamem.buffers.base cimport (
    drop_hold,
    note_export,
    open_on_stream,
    publish,
    range_of,
    record_stream,
    require_open,
    root_of,
    set_layout,
)
from cudamem.buffers.interop.foreign cimport set_strides
from cudamem.buffers.items cimport ItemType, is_padded, item_type_of_dlpack
from cudamem.buffers.operation cimport await_libraries, host_access, order_stream_after
from cudamem.driver.cuda cimport CU_STREAM_LEGACY, CU_STREAM_PER_THREAD
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, forked
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.memory.resource cimport Resource
from cudamem.memory.unpooled cimport borrowed_memory
from cudamem.runtime.device cimport DeviceState, resolve_device
from cudamem.runtime.handles cimport device_of_range
from cudamem.runtime.stream cimport default_stream, resolve_stream
from cudamem.runtime.sync.registry cimport OURS, Timeline, enter_context
from cudamem.runtime.sync.timeline cimport fence, fence_without_handle, point_now
from cudamem.runtime.threads cimport python_is_running

import sys

import numpy as np

from cudamem.buffers.interop.tensors import is_tensor, plain


cdef extern from "Python.h":
    bint is_capsule "PyCapsule_IsValid" (PyObject*, const char*)
    void* capsule_pointer "PyCapsule_GetPointer" (PyObject*, const char*)

cdef enum:
    MAJOR = 1
    MINOR = 1
    READ_ONLY = 1
    IS_COPIED = 2
    IS_PADDED = 4  # items of under 8 bits take a byte each

cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct Legacy:
    Tensor tensor
    void* context
    void (*deleter)(Legacy*) noexcept nogil

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    Tensor tensor

cdef dict _modules = sys.modules


cdef void _end_export(void* managed, void* root) noexcept nogil:
    # Consumers call this from any thread, even after the interpreter has gone.
    if python_is_running():
        with gil:
            _drop_export(root)
    free(managed)


cdef void _drop_export(void* root) noexcept:
    cdef RuntimeLock _runtime = lock_runtime()
    cdef PyObject* kind
    cdef PyObject* value
    cdef PyObject* traceback
    PyErr_Fetch(&kind, &value, &traceback)  # an exception may be unwinding the consumer
    drop_hold(<Buffer>root)
    Py_DECREF(<object>root)
    PyErr_Restore(kind, value, traceback)


cdef void _delete_legacy(Legacy* managed) noexcept nogil:
    _end_export(managed, managed.context)


cdef void _delete_versioned(Versioned* managed) noexcept nogil:
    _end_export(managed, managed.context)


cdef void _drop_capsule(PyObject* capsule) noexcept:
    if is_capsule(capsule, "dltensor"):
        _delete_legacy(<Legacy*>capsule_pointer(capsule, "dltensor"))
    elif is_capsule(capsule, "dltensor_versioned"):
        _delete_versioned(<Versioned*>capsule_pointer(capsule, "dltensor_versioned"))


cdef tuple dlpack_device(Buffer buf):
    require_open(buf)
    # Pinned memory is labelled as plain CPU memory, the one label that every consumer takes.
    if buf._on_host:
        return DL_CPU, 0
    return DL_CUDA, buf._stream._device.context.ordinal


cdef void _describe(Tensor* tensor, Buffer buf, int64_t* space) noexcept:
    cdef int axis
    cdef int64_t step = 1
    tensor.data = <void*>buf._ptr
    tensor.device_type = DL_CPU if buf._on_host else DL_CUDA
    tensor.device_id = 0 if buf._on_host else buf._stream._device.context.ordinal
    tensor.ndim = 1 if buf._shape is None else len(buf._shape)
    tensor.code = buf._item.dlpack_code
    tensor.bits = buf._item.dlpack_bits
    tensor.lanes = buf._item.dlpack_lanes
    tensor.shape = space
    tensor.strides = space + tensor.ndim
    tensor.byte_offset = 0
    for axis in range(tensor.ndim - 1, -1, -1):
        space[axis] = (<int64_t>(buf._nbytes // buf._item.size) if buf._shape is None
                       else <int64_t>buf._shape[axis])
        tensor.strides[axis] = step
        step *= max(space[axis], 1)


cdef object _capsule(Buffer buf, bint versioned, bint copied):
    cdef size_t ndim = 1 if buf._shape is None else len(buf._shape)
    cdef Buffer root = root_of(buf)
    cdef const char* name = "dltensor"
    require_open(buf)
    cdef Versioned* managed = <Versioned*>malloc(sizeof(Versioned) + 2 * ndim * sizeof(int64_t))
    cdef Legacy* legacy = <Legacy*>managed
    if managed == NULL:
        raise MemoryError()
    if versioned:
        name = "dltensor_versioned"
        managed.major, managed.minor = MAJOR, MINOR
        managed.context, managed.deleter = <void*>root, _delete_versioned
        managed.flags = (READ_ONLY if buf._readonly else 0) | (IS_COPIED if copied else 0)
        managed.flags |= IS_PADDED if is_padded(buf._item) else 0
    else:
        legacy.context, legacy.deleter = <void*>root, _delete_legacy
    _describe(&managed.tensor if versioned else &legacy.tensor, buf, <int64_t*>(managed + 1))
    root._holds += 1
    Py_INCREF(root)
    try:
        return PyCapsule_New(managed, name, <PyCapsule_Destructor>_drop_capsule)
    except BaseException:
        _end_export(managed, <void*>root)
        raise


cdef int _require_awake(Buffer root) except -1:
    cdef Resource pool = root._pool
    if pool is None:
        return 0
    try:
        return pool.begin_call(root._ptr)
    finally:
        pool.end_call(root._ptr)


cdef int _prepare_consumer(Buffer buf, object stream) except -1:
    cdef Buffer root = root_of(buf)
    cdef Stream consumer
    if stream is None:
        consumer = default_stream(buf._stream._device)
    elif type(stream) is int and stream == -1:  # no ordering, and no telling where it goes
        _require_awake(root)
        publish(buf)
        return note_export(root)
    elif type(stream) is int and stream == 0:
        raise ValueError("DLPack does not allow stream 0; the legacy default stream is 1")
    else:
        consumer = resolve_stream(stream, buf._stream._device)
    order_stream_after(buf, consumer, not buf._readonly)
    require_open(buf)
    if (consumer is not root._stream or root._resource is borrowed_memory
            or buf._stream is not consumer):
        record_stream(root, consumer)
    # The consumer names one stream, but tells us nothing when it goes on to others.
    return note_export(root)


cdef object export_dlpack(Buffer buf, stream, max_version, dl_device, copy):
    require_open(buf)
    cdef bint versioned = max_version is not None and max_version[0] >= MAJOR
    cdef bint copied = copy is not None and copy
    if buf._item.dlpack_code < 0 or (is_padded(buf._item) and not versioned):
        raise BufferError(f"DLPack has no type for {buf._item.dtype}; export a view as uint8")
    if dl_device is not None and tuple(dl_device) != dlpack_device(buf):
        if tuple(dl_device) != (DL_CPU, 0) or not (copied or copy is None):
            raise BufferError(f"a buffer on device {dlpack_device(buf)} can be exported to "
                              f"{dl_device} only as a copy, and only if that is the CPU")
        buf, copied, stream = buf._to_pinned(None), True, None
    elif copied:
        buf = buf.copy()
    if buf._readonly and not versioned:
        raise BufferError("a read-only buffer needs a consumer of DLPack 1.0 or later, which can "
                          "keep it read-only; export it with copy=True instead")
    if not buf._on_host:
        _prepare_consumer(buf, stream)
    elif stream is None or stream == -1:
        await_libraries(buf)
        host_access(range_of(buf, not buf._readonly))
    else:
        raise BufferError("pinned memory is exported as CPU memory, which takes no stream")
    return _capsule(buf, versioned, copied)


@cython.final
@cython.no_gc
@cython.internal
cdef class ImportedTensor:
    """The tensor in a capsule. Once taken, it is returned to its library when this object dies.

    Until then the capsule answers for it, so refusing a tensor needs no care.
    """

    cdef object capsule
    cdef Legacy* legacy
    cdef Versioned* versioned
    cdef Tensor* tensor
    cdef bint taken
    cdef bint readonly
    cdef uint64_t address
    cdef ItemType item
    cdef tuple shape
    cdef tuple strides  # in items; None for C order

    def __init__(self, capsule):
        cdef RuntimeLock _runtime = lock_runtime()
        self.capsule = capsule
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            self.versioned = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
            if self.versioned.major != MAJOR:
                raise BufferError(f"DLPack {self.versioned.major}.{self.versioned.minor} "
                                  "is not supported")
            self.tensor = &self.versioned.tensor
            self.readonly = self.versioned.flags & READ_ONLY
        elif PyCapsule_IsValid(capsule, "dltensor"):
            self.legacy = <Legacy*>PyCapsule_GetPointer(capsule, "dltensor")
            self.tensor = &self.legacy.tensor
        else:
            raise ValueError("this is not a DLPack capsule, or it has been consumed already")

        cdef Tensor* tensor = self.tensor
        if not 0 <= tensor.ndim <= 64 or (tensor.ndim and not tensor.shape):
            raise BufferError("the DLPack tensor has a malformed shape")
        self.item = item_type_of_dlpack(tensor.code, tensor.bits, tensor.lanes)
        if is_padded(self.item) and not (self.versioned and self.versioned.flags & IS_PADDED):
            raise BufferError(f"this tensor packs its {self.item.dtype} items across bytes, "
                              "which no NumPy dtype does; view it as uint8")
        self.shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
        if tensor.strides != NULL:
            self.strides = tuple([tensor.strides[axis] for axis in range(tensor.ndim)])
        if tensor.data == NULL and 0 not in self.shape:
            raise BufferError("the DLPack tensor is not empty, but has no data")
        self.address = <uint64_t>tensor.data + tensor.byte_offset

    def __dealloc__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if not self.taken or forked:
            return
        if self.legacy != NULL and self.legacy.deleter != NULL:
            self.legacy.deleter(self.legacy)
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)

    cdef int take(self) except -1:
        if self.versioned != NULL and PyCapsule_IsValid(self.capsule, "dltensor_versioned"):
            PyCapsule_SetName(self.capsule, "used_dltensor_versioned")
        elif PyCapsule_IsValid(self.capsule, "dltensor"):
            PyCapsule_SetName(self.capsule, "used_dltensor")
        else:
            raise ValueError("this DLPack capsule has been consumed already")
        self.taken = True
        return 0

    @property
    def __array_interface__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        size = self.item.size
        strides = None if self.strides is None else tuple([step * size for step in self.strides])
        return {"version": 3, "shape": self.shape, "strides": strides, "typestr": f"|V{size}",
                "data": (self.address, self.readonly)}


cdef Stream stream_on(int ordinal, object stream, bint strict):
    """The stream for memory imported from a device. Unless `strict`, `stream` is a preference."""
    cdef DeviceState device = resolve_device(ordinal)
    cdef Stream chosen = resolve_stream(0 if stream is None else stream, device)
    if chosen._device.context.ordinal == ordinal:
        return chosen
    if strict:
        raise ValueError(f"the array is on device {ordinal}, "
                         f"but the stream is on device {chosen._device.context.ordinal}")
    return default_stream(device)


cdef int finish_import(Buffer target, Stream stream, object owner) except -1:
    """Open `target` on borrowed memory that is ready in the order of `stream`."""
    open_on_stream(target, stream)
    target._owner = owner
    target._resource = borrowed_memory
    if target._nbytes == 0:
        target._ptr = 0
    cdef Timeline* timeline = target._allocation.timeline
    target._allocation.ready_epoch = point_now(timeline).epoch
    if timeline.kind.load() == OURS:
        fence_without_handle(timeline)  # which spares a capture that has begun since
    else:
        fence(timeline)
    return 0


cdef int _require_gpu(object kind) except -1:
    if kind != DL_CUDA and kind != DL_CUDA_MANAGED:
        raise ValueError(f"this array is not on a CUDA device (DLPack device type {int(kind)}); "
                         "to copy host memory to one, use DeviceBuffer.from_host")
    return 0


cdef object _ask(object source, Stream stream):
    # PyTorch refuses the per-thread stream, which follows the legacy one anyway.
    cdef uintptr_t handle = <uintptr_t>(
        CU_STREAM_LEGACY if stream._handle == CU_STREAM_PER_THREAD else stream._handle)
    cdef ContextGuard entered = enter_context(stream._device.context)
    check(entered.status, "entering a context")
    try:
        return source.__dlpack__(stream=handle, max_version=(MAJOR, MINOR))
    except TypeError:  # a producer from before DLPack 1.0
        return source.__dlpack__(stream=handle)


cdef bint _says_read_only(object source) except -1:
    # A legacy capsule has no flags. JAX makes them, and its arrays must never change.
    if type(source).__module__.partition(".")[0] in ("jax", "jaxlib"):
        return True
    try:
        return source.__cuda_array_interface__["data"][1]
    except Exception:
        return False


cdef bint dlpack_is_on_gpu(object source) except -1:
    # PyTorch's answer reads the whole of a lazy view, even one whose memory has been freed.
    if is_tensor(source):
        return source.is_cuda
    return source.__dlpack_device__()[0] in (DL_CUDA, DL_CUDA_MANAGED)


cdef int import_dlpack(Buffer target, object source, object stream, bint strict) except -1:
    cdef Stream chosen = None
    if PyCapsule_CheckExact(source):
        capsule = source
    elif hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__"):
        source = plain(source)
        kind, ordinal = source.__dlpack_device__()
        _require_gpu(kind)
        chosen = stream_on(ordinal, stream, strict)
        capsule = _ask(source, chosen)
    else:
        raise TypeError(f"{type(source).__name__} does not support DLPack")

    cdef ImportedTensor imported = ImportedTensor(capsule)
    _require_gpu(imported.tensor.device_type)
    set_layout(target, imported.shape, imported.item)
    target._ptr = imported.address
    # CuPy divides its strides by the item size as unsigned numbers, and drops the remainder.
    if isinstance(source, getattr(_modules.get("cupy"), "ndarray", ())):
        set_strides(target, source.strides, 1)
    elif imported.strides is not None:
        set_strides(target, imported.strides, imported.item.size)
    if target._nbytes and device_of_range(target._ptr, target._nbytes) < 0:
        raise ValueError(f"the DLPack tensor names {target._nbytes} bytes at "
                         f"{target._ptr:#x}, which no GPU can reach")
    target._imported = True
    target._readonly = imported.readonly if imported.versioned != NULL else _says_read_only(source)
    if chosen is None:
        chosen = stream_on(imported.tensor.device_id, stream, strict)
    finish_import(target, chosen, imported)
    return imported.take()


cdef object cpu_array(object source):
    """A NumPy view of another library's host tensor. NumPy's own importer lacks bfloat16."""
    source = plain(source)
    try:
        capsule = source.__dlpack__(max_version=(MAJOR, MINOR))
    except TypeError:
        capsule = source.__dlpack__()
    cdef ImportedTensor imported = ImportedTensor(capsule)
    if imported.tensor.device_type != DL_CPU and imported.tensor.device_type != DL_CUDA_HOST:
        raise TypeError(f"this {type(source).__name__} is not in host memory")
    imported.take()
    if 0 in imported.shape:
        return np.empty(imported.shape, imported.item.dtype)
    return np.asarray(imported).view(imported.item.dtype)
