"""CuPy, PyTorch and Numba behind one interface. Making one skips the test if it is absent."""

import contextlib
import functools

import numpy as np
import pytest

import cudamem as cm

DATA = np.arange(1024, dtype="float32")
SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


class CuPy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")
        self.upload, self.share = self.module.asarray, self.module.from_dlpack
        self.download = self.module.asnumpy
        self.wrap_stream = self.module.cuda.Stream.from_external

    def address(self, array):
        return array.data.ptr

    def new_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def add_one(self, array):
        array += np.float32(1)


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        if not self.module.cuda.is_available():
            pytest.skip("this PyTorch was built without CUDA")
        self.share, self.new_stream = self.module.from_dlpack, self.module.cuda.Stream
        self.using = self.module.cuda.stream

    def upload(self, data):
        return self.module.from_numpy(data).cuda()

    def download(self, tensor):
        return tensor.cpu().numpy()

    def address(self, tensor):
        return tensor.data_ptr()

    def wrap_stream(self, stream):
        return self.module.cuda.ExternalStream(stream.handle)

    def add_one(self, tensor):
        tensor.add_(1)


class Numba:
    def __init__(self):
        if not hasattr(np, "row_stack"):  # Numba-CUDA 0.30 needs it, and NumPy 2.5 dropped it
            np.row_stack = np.vstack
        cuda = self.module = pytest.importorskip("numba.cuda")
        self.new_stream, self.stream = cuda.stream, 0

        @cuda.jit
        def add_one(array):
            index = cuda.grid(1)
            if index < array.size:
                array[index] += 1

        self.kernel = add_one

    def upload(self, data):
        return self.module.to_device(data, stream=self.stream)

    def download(self, array):
        return self.module.as_cuda_array(array).copy_to_host()

    def share(self, buf):
        return buf  # a kernel takes it as it is

    def address(self, array):
        return self.module.as_cuda_array(array).__cuda_array_interface__["data"][0]

    def wrap_stream(self, stream):
        return self.module.external_stream(stream.handle)

    @contextlib.contextmanager
    def using(self, stream):
        self.stream = stream
        try:
            with self.module.defer_cleanup():  # its frees would wait for a held stream
                yield
        finally:
            self.stream = 0

    def add_one(self, array):
        self.kernel[256, 128, self.stream](array)


@functools.cache
def load(kind):
    library = kind()
    for array in (library.upload(DATA), library.share(cm.DeviceBuffer.unpooled(1024, "float32"))):
        library.add_one(array)
    cm.Device().synchronize()
    return library
