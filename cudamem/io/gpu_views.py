"""Strided views of GPU memory, which a buffer cannot describe."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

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
        if not in_c_order(self):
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


Array: TypeAlias = GpuView | NDArray[Any]
"""Memory with strides, on a GPU or on the host."""


def strided(array: DeviceBuffer | Array) -> Array:
    """Return `array` in a form that has strides."""
    return GpuView.of_buffer(array) if isinstance(array, DeviceBuffer) else array


def in_c_order(array: Array) -> bool:
    """Return whether the items follow one another in C order."""
    return is_contiguous(array.shape, array.strides, array.dtype.itemsize)


def open_gpu_array(array: object, stream: Any = None) -> DeviceBuffer | GpuView:
    """Return any library's GPU array as a buffer if it is C-contiguous, and else as a view."""
    try:
        return asbuffer(array, stream=stream)
    except ValueError:  # for any cause but its strides, this raises the same
        if isinstance(array, DeviceBuffer):
            raise
    memory, dtype, shape, strides = import_strided(array, stream)
    return GpuView(memory, dtype, shape, strides, -bounds(shape, strides, dtype.itemsize)[0])


def first_address(array: Array) -> int:
    """Return the address of an array's first item."""
    return array.ptr if isinstance(array, GpuView) else array.ctypes.data


def array_at(
    address: int, typestr: str, shape: Axes, strides: Axes | None, owner: object = None
) -> NDArray[Any]:
    """Return a read-only NumPy array at an address. It keeps `owner` alive."""
    interface = {"data": (address, True), "typestr": typestr, "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=owner))


def outline(array: Array) -> NDArray[Any]:
    """Return an array with the same addresses, for NumPy's overlap tests. It must not be read."""
    return array_at(first_address(array), f"V{array.dtype.itemsize}", array.shape, array.strides)
