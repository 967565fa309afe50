"""Strided views of GPU memory, which a buffer cannot describe."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cudamem.buffers.device import DeviceBuffer, asbuffer
from cudamem.io.arrays import import_strided
from cudamem.io.strides import Axes, Box, bounds, cut, dense_strides, is_contiguous, pick


@dataclass(frozen=True)
class GpuView:
    """An array within the bytes of `memory`. It is transposed and sliced as a NumPy array is."""

    memory: DeviceBuffer
    dtype: np.dtype[Any]
    shape: Axes
    strides: Axes
    offset: int

    @classmethod
    def of_buffer(cls, buf: DeviceBuffer) -> "GpuView":
        """Return the view of a whole buffer."""
        strides = dense_strides(buf.shape, buf.dtype.itemsize)
        return cls(buf.reshape(buf.size).view(np.uint8), buf.dtype, buf.shape, strides, 0)

    @classmethod
    def of_strided(cls, array: object, stream: object) -> "GpuView":
        """Return the view of another library's array that is not C-contiguous."""
        memory, dtype, shape, strides = import_strided(array, stream)
        return cls(memory, dtype, shape, strides, -bounds(shape, strides, dtype.itemsize)[0])

    @classmethod
    def of_array(cls, array: object) -> "GpuView":
        """Return the view of any library's GPU array."""
        try:
            return cls.of_buffer(asbuffer(array))
        except ValueError:  # for any cause but its strides, this raises the same
            if isinstance(array, DeviceBuffer):
                raise
        return cls.of_strided(array, None)

    @property
    def device(self) -> int:
        """The ordinal of its device."""
        return self.memory.device.ordinal

    @property
    def nbytes(self) -> int:
        """The bytes of its items."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def ptr(self) -> int:
        """The address of its first item."""
        return self.memory.ptr + self.offset

    def transpose(self, order: Axes) -> "GpuView":
        """Return the view with its axes in `order`."""
        return replace(self, shape=pick(self.shape, order), strides=pick(self.strides, order))

    def __getitem__(self, box: Box) -> "GpuView":
        start, shape = cut(self.strides, box)
        return replace(self, shape=shape, offset=self.offset + start)

    def buffer(self) -> DeviceBuffer | None:
        """Return the same items as a buffer, or None if they are not C-contiguous."""
        if not is_contiguous(self.shape, self.strides, self.dtype.itemsize):
            return None
        items = self.memory[self.offset : self.offset + self.nbytes]
        return items.view(self.dtype).reshape(self.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",  # for which our copies look at `dtype`
            "data": (self.ptr, False),
            "stream": self.memory.stream.handle,
            "version": 3,
        }
