"""Just enough Vulkan, through ctypes, to allocate GPU memory and export it as a descriptor."""

import contextlib
import ctypes
import struct
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p

OPAQUE_FD, DEVICE_LOCAL = 1, 1


class UnavailableError(Exception):
    pass


def _pack(layout, *fields):
    """A C struct; "P" fields are other structs, which it keeps alive."""
    numbers = [ctypes.addressof(f) if isinstance(f, ctypes.Array) else f for f in fields]
    packed = ctypes.create_string_buffer(struct.pack(layout, *numbers), 1024)
    packed.keep = fields
    return packed


def _require(result, what):
    if result != 0:
        raise UnavailableError(f"{what} gave VkResult {result}")


def _find_gpu(vk, instance, uuid):
    count, gpus = c_uint32(64), (c_void_p * 64)()
    _require(vk.vkEnumeratePhysicalDevices(instance, byref(count), gpus), "listing GPUs")
    for gpu in map(c_void_p, gpus[: count.value]):
        identity = _pack("IP", 1000071004, 0)  # VkPhysicalDeviceIDProperties
        vk.vkGetPhysicalDeviceProperties2(gpu, _pack("IP", 1000059001, identity))
        if identity.raw[16:32].hex() == uuid.replace("-", ""):
            return gpu
    raise UnavailableError("Vulkan does not see this GPU")


def _local_memory_type(vk, gpu):
    properties = _pack("I", 0)
    vk.vkGetPhysicalDeviceMemoryProperties(gpu, properties)
    count, *types = struct.unpack_from("65I", properties)  # flags and heap for each
    return next(n for n in range(count) if types[2 * n] & DEVICE_LOCAL)


@contextlib.contextmanager
def exported_memory(uuid, size):
    """Yield an opaque descriptor, for the caller to close, of `size` bytes on that GPU."""
    try:
        vk = ctypes.CDLL("libvulkan.so.1")
    except OSError as error:
        raise UnavailableError(str(error)) from None
    instance, device, memory, fd = c_void_p(), c_void_p(), c_uint64(), c_int()
    with contextlib.ExitStack() as undo:
        application = _pack("IPPIPII", 0, 0, 0, 0, 0, 0, 1 << 22 | 1 << 12)  # Vulkan 1.1
        info = _pack("IPIPIPIP", 1, 0, 0, application, 0, 0, 0, 0)
        _require(vk.vkCreateInstance(info, None, byref(instance)), "starting Vulkan")
        undo.callback(vk.vkDestroyInstance, instance, None)
        gpu = _find_gpu(vk, instance, uuid)

        queue = _pack("IPIIIP", 2, 0, 0, 0, 1, _pack("f", 1.0))
        extensions = _pack("P", _pack("32s", b"VK_KHR_external_memory_fd"))
        info = _pack("IPIIPIPIPP", 3, 0, 0, 1, queue, 0, 0, 1, extensions, 0)
        _require(vk.vkCreateDevice(gpu, info, None, byref(device)), "opening the GPU")
        undo.callback(vk.vkDestroyDevice, device, None)

        export = _pack("IPI", 1000072002, 0, OPAQUE_FD)  # VkExportMemoryAllocateInfo
        info = _pack("IPQI", 5, export, size, _local_memory_type(vk, gpu))
        _require(vk.vkAllocateMemory(device, info, None, byref(memory)), "allocating")
        undo.callback(vk.vkFreeMemory, device, memory, None)

        vk.vkGetDeviceProcAddr.restype = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
        get_fd = vk.vkGetDeviceProcAddr(device, b"vkGetMemoryFdKHR")
        info = _pack("IPQI", 1000074002, 0, memory.value, OPAQUE_FD)  # VkMemoryGetFdInfoKHR
        _require(get_fd(device, info, byref(fd)), "exporting")
        yield fd.value
