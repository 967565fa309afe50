"""cuda.core and RMM behind one interface. Making one skips the test if it is absent."""

import pytest


class Core:
    name = "cuda.core"

    def __init__(self):
        self.module = pytest.importorskip("cuda.core")
        self.device = self.module.Device(0)
        self.device.set_current()
        self.error = pytest.importorskip("cuda.core._utils.cuda_utils").CUDAError
        self.wrap = self.device.create_stream

    def resource(self, device):
        return self.module.Device(device).memory_resource

    def allocate(self, size, stream=None):
        return self.device.allocate(size, stream=stream or self.device.default_stream)

    def address(self, buffer):
        return int(buffer.handle)

    def allocate_and_free(self, size, made_on, freed_on):
        buffer = self.allocate(size, made_on)
        address = self.address(buffer)
        buffer.close(freed_on)
        return address


class Rmm:
    name, error = "rmm", MemoryError

    def __init__(self):
        self.module = pytest.importorskip("rmm")
        self.streams = pytest.importorskip("rmm.pylibrmm.stream")
        self.wrap, self.resource = self.streams.Stream, self.module.mr.get_per_device_resource

    def allocate(self, size, stream=None):
        return self.module.DeviceBuffer(size=size, stream=stream or self.streams.DEFAULT_STREAM)

    def address(self, buffer):
        return buffer.ptr

    def allocate_and_free(self, size, made_on, freed_on):
        address = self.resource(0).allocate(size, made_on)
        self.resource(0).deallocate(address, size, freed_on)
        return address
