"""The arrays that `load` is given to fill: finding their memory, and checking how they overlap."""

import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.interop.tensors import is_tensor, plain, untracked
from cudamem.io.arrays import byte_bounds, host_view, native_dtype, on_gpu
from cudamem.io.gpu_views import Array, GpuView, first_address, open_gpu_array, outline, strided
from cudamem.io.reading import Read, contiguous, values
from cudamem.io.shards import is_dtensor, local_part
from cudamem.io.strides import Axes, Box, bounds, may_repeat_items
from cudamem.io.trees import TreePath, is_plain, label

_COMPARED_BYTES = 2**19
_OVERLAP_WORK: Any = 100_000  # steps of NumPy's search for an item that two arrays share


class Target(NamedTuple):
    """An array to fill with a stored one of `shape`, or with the `box` of that."""

    array: DeviceBuffer | Array
    shape: Axes
    box: Box | None = None

    @property
    def identity(self) -> Hashable:
        """What tied weights have in common."""
        if self.array.nbytes:
            return _span(self.array), self.array.nbytes
        return id(self) if self.box is None else self.shape  # an empty shard has no address


def is_array(value: object) -> bool:
    """Return whether a leaf of `out` is an array, and not a value that the result replaces."""
    if is_plain(value) or isinstance(value, (np.generic, bytes, bytearray)):
        return False
    return is_tensor(value) or on_gpu(value) or host_view(value) is not None


def open_target(value: Any, stream: object) -> Target:
    """Return the memory of any library's array, or raise if it cannot be filled."""
    if is_tensor(value):  # so that a backward pass that needs its old values raises
        sys.modules["torch"].autograd.graph.increment_version(value)
    if is_dtensor(value):
        local, box = local_part(value)
        return Target(_memory(local, stream), tuple(value.shape), box)
    array = _memory(value, stream)
    return Target(array, array.shape)


def _memory(value: Any, stream: Any) -> DeviceBuffer | Array:
    value = plain(untracked(value))
    array: DeviceBuffer | Array | None
    if on_gpu(value):
        array = open_gpu_array(value, stream)
        readonly = (array.memory if isinstance(array, GpuView) else array).readonly
    elif (array := host_view(value)) is not None:
        native_dtype(array.dtype)
        readonly = not array.flags.writeable
    else:
        raise TypeError(f"{type(value).__name__} is not an array")
    if readonly:
        raise ValueError("it is read-only")
    if not isinstance(array, DeviceBuffer) and may_repeat_items(
        array.shape, array.strides, array.dtype.itemsize
    ):
        raise ValueError("several of its items share one place, as in a broadcast")
    return array


def _span(array: DeviceBuffer | Array) -> tuple[int, int]:
    if isinstance(array, DeviceBuffer):
        return array.ptr, array.ptr + array.nbytes
    if isinstance(array, np.ndarray):
        return byte_bounds(array)
    low, high = bounds(array.shape, array.strides, array.dtype.itemsize)
    return array.ptr + low, array.ptr + high


def without_repeats(reads: dict[TreePath, Read]) -> list[Read]:
    """Return the reads that `out` needs, or raise if two disagree on a place's values."""
    spans = {path: _span(read.target) for path, read in reads.items() if read.target.nbytes}
    kept = dict(reads)
    reaching: list[TreePath] = []
    for path in sorted(spans, key=spans.__getitem__):
        reaching = [other for other in reaching if spans[other][1] > spans[path][0]]
        for other in reaching:
            if _is_repeat(other, reads[other], path, reads[path]):
                del kept[other]
        reaching = [*(other for other in reaching if other in kept), path]
    return list(kept.values())


def _is_repeat(path: TreePath, read: Read, other_path: TreePath, other: Read) -> bool:
    """Return whether two reads, whose spans overlap, fill the same memory with the same values."""
    read, other = read.in_target_order(), other.in_target_order()
    first, second = strided(read.target), strided(other.target)
    same = _span(first) == _span(second) and (
        (contiguous(first) is not None and contiguous(second) is not None)
        or (first.shape, first.strides, first.dtype) == (second.shape, second.strides, second.dtype)
    )
    anchor = _anchor(read)
    if anchor is not None and anchor == _anchor(other):  # they share in the file as in memory
        return same
    both = f"out{label(path)} and out{label(other_path)}"
    if same and not _equal(_contents(read), _contents(other)):
        raise ValueError(
            f"{both} are the same memory, but their tensors in {other.file.path} differ; "
            "untie them, or leave one out"
        )
    if not same and _share_items(first, second):
        raise ValueError(f"{both} overlap in memory, but do not in the same way in the file")
    return same


def _anchor(read: Read) -> Hashable | None:
    """Return what reads have in common if they take each address from the same stored bytes."""
    stored, target = read.stored, strided(read.target)
    converts = stored.dtype != target.dtype
    size, new_size = (stored.dtype.itemsize, target.dtype.itemsize) if converts else (1, 1)
    axes = zip(stored.shape, stored.steps, target.strides, strict=True)
    if any(length > 1 and step * new_size != stride * size for length, step, stride in axes):
        return None
    types = (stored.dtype, target.dtype) if converts else None
    return read.file, stored.inflate, types, stored.offset * new_size - first_address(target) * size


def _contents(read: Read) -> Iterator[NDArray[np.uint8]]:
    dtype = native_dtype(read.target.dtype)
    for run in values(read.file, read.stored, dtype, _COMPARED_BYTES):
        yield run.reshape(-1).view(np.uint8)


def _equal(first: Iterator[NDArray[np.uint8]], second: Iterator[NDArray[np.uint8]]) -> bool:
    """Compare two streams of as many bytes, which may be cut in different places."""
    other = np.empty(0, np.uint8)
    for run in first:
        while len(run):
            other = other if len(other) else next(second)
            count = min(len(run), len(other))
            if not np.array_equal(run[:count], other[:count]):
                return False
            run, other = run[count:], other[count:]
    return True


def _share_items(first: Array, second: Array) -> bool:
    return np.may_share_memory(outline(first), outline(second), _OVERLAP_WORK)
