"""Strided stand-ins for another library's GPU arrays, each with a NumPy twin."""

import numpy as np

import cudamem as cm
from support.buffers import Foreign, assert_same, sample
from support.rawdlpack import CODES, CUDA, Producer


class Twins:
    """The same random items in a buffer and in a host array, and one view of each."""

    def __init__(self, shape, dtype, select, *, dlpack=False, kind=cm.DeviceBuffer, **place):
        self.whole = sample(shape, dtype)
        self.memory = kind.from_host(self.whole, **place)
        self.view = view = select(self.whole)
        offset = view.ctypes.data - self.whole.ctypes.data if view.size else 0
        address = self.memory.ptr + offset
        if dlpack:
            self.array = Producer(
                address,
                view.shape,
                code=CODES[view.dtype.kind],
                bits=8 * view.itemsize,
                strides=[stride // view.itemsize for stride in view.strides],
                device=(CUDA, self.memory.device.ordinal),
                keep=self.memory,
            )
        else:
            self.array = Foreign(
                address, view.shape, view.dtype, strides=view.strides, keep=self.memory
            )

    def check_reading(self, method="copy_from", kind=cm.DeviceBuffer, **place):
        buf = kind.zeros(self.view.shape, self.view.dtype, **place)
        getattr(buf, method)(self.array)
        assert_same(buf.to_host(), self.view)
        assert_same(self.memory.to_host(), self.whole)

    def check_writing(self, method="copy_to", kind=cm.DeviceBuffer, **place):
        """The gaps and the source must stay as they were."""
        new = sample(self.view.shape, self.view.dtype, seed=1)
        buf = kind.from_host(new, **place)
        getattr(buf, method)(self.array)
        self.view[...] = new
        assert_same(self.memory.to_host(), self.whole)
        assert_same(buf.to_host(), new)


def windows(length):
    return lambda array: np.lib.stride_tricks.sliding_window_view(array, length)


def broadcast(*shape):
    return lambda array: np.broadcast_to(array, shape)
