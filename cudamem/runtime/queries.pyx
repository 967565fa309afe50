"""Asking the driver about a device, its context and its addresses."""

from cudamem.driver.cuda cimport (
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CUdevice_attribute,
    CUpointer_attribute,
    CUresult,
    CUuuid,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu, require_driver
from cudamem.runtime.sync.registry cimport enter_context, enter_relaxed

from cudamem.runtime.enums import DeviceAttribute, DeviceFlags, parse_device_flags
from cudamem.runtime.host import numa_node
from cudamem.runtime.options import enum_number, parse_enum


cdef int describe_device(Context* context, int ordinal) except -1:
    """Fill in what is known without opening the context."""
    cdef char[32] bus_id
    context.ordinal = ordinal
    check(cu.cuDeviceGet(&context.device, ordinal), "finding a device")
    check(cu.cuDeviceTotalMem(&context.total_memory, context.device), "reading a device's size")
    check(cu.cuDeviceGetPCIBusId(bus_id, sizeof(bus_id), context.device), "locating a device")
    context.numa_node = numa_node((<char*>bus_id).decode())
    return 0


cdef str device_name(Context* context):
    cdef char[256] name
    check(cu.cuDeviceGetName(name, sizeof(name), context.device), "reading the device's name")
    return (<char*>name).decode()


cdef str device_uuid(Context* context):
    cdef CUuuid uuid
    check(cu.cuDeviceGetUuid(&uuid, context.device), "reading the device's UUID")
    text = (<char*>uuid.bytes)[:16].hex()
    return "-".join([text[:8], text[8:12], text[12:16], text[16:20], text[20:]])


cdef object device_attribute(Context* context, object attribute):
    cdef int value = 0
    if isinstance(attribute, str):
        attribute = parse_enum(DeviceAttribute, attribute)
    number = enum_number(DeviceAttribute, attribute)  # which may be newer than our list
    if not 0 < number < 2 ** 31:
        raise ValueError(f"{number} is not a device attribute")
    check(cu.cuDeviceGetAttribute(&value, <CUdevice_attribute><int>number, context.device),
          "reading a device attribute")
    return value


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


cdef object context_flags(Context* context):
    cdef unsigned flags = 0
    with nogil:
        status = _read_flags(context, &flags)
    check(status, "reading a context's flags")
    return DeviceFlags(flags)


cdef int set_context_flags(Context* context, object flags) except -1:
    # Mapping host memory is always on, and not a flag that the driver lets anybody set.
    cdef unsigned bits = int(parse_device_flags(flags)) & ~int(DeviceFlags.MAP_HOST)
    with nogil:
        status = _write_flags(context, bits)
    return check(status, "setting a context's flags")


cdef tuple device_memory(Context* context):
    """The free and total bytes. The context is open."""
    cdef size_t free = 0, total = 0
    cdef ContextGuard entered = enter_relaxed(context)
    with nogil:
        status = entered.status or cu.cuMemGetInfo(&free, &total)
    check(status, "reading free memory")
    return free, total


cdef int device_of_pointer(uint64_t address) except -2:
    """The ordinal of the device that `address` belongs to; -1 if the driver does not know it."""
    cdef unsigned kind = 0
    cdef int ordinal = 0
    cdef CUpointer_attribute[2] asked = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                         CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    cdef void* answers[2]
    answers[0], answers[1] = &kind, &ordinal
    require_driver()
    check(cu.cuPointerGetAttributes(2, asked, answers, address), "looking up an address")
    return ordinal if kind else -1


cdef int device_of_range(uint64_t address, uint64_t nbytes) except -2:
    """Like `device_of_pointer`, and -1 unless both ends agree."""
    cdef int ordinal = device_of_pointer(address)
    return ordinal if ordinal == device_of_pointer(address + nbytes - 1) else -1
