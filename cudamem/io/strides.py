"""The arithmetic of shapes and strides, which count bytes, for arrays in files and in memory."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import TypeAlias

Axes: TypeAlias = tuple[int, ...]
"""A number for each axis: a shape, strides, or an order of the axes from slowest to fastest."""
Box: TypeAlias = tuple[slice, ...]
"""A slice of each axis, with a start, a stop and no step."""


def pick(values: Sequence[int], order: Axes) -> Axes:
    """Return a shape or strides with the axes in `order`."""
    return tuple(values[axis] for axis in order)


def dense_strides(shape: Axes, itemsize: int, order: Axes | None = None) -> Axes:
    """Return the strides of an array without gaps, in C order unless another is given."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


@lru_cache(1024)
def is_contiguous(shape: Axes, strides: Axes, itemsize: int) -> bool:
    """Return whether the items follow one another in C order."""
    steps = zip(shape, strides, dense_strides(shape, itemsize), strict=True)
    return 0 in shape or all(length == 1 or stride == dense for length, stride, dense in steps)


def memory_order(strides: Axes) -> Axes:
    """Return the axes from slowest to fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


@lru_cache(1024)
def bounds(shape: Axes, strides: Axes, itemsize: int) -> tuple[int, int]:
    """Return the lowest byte of the items and the one after their highest, from the first item."""
    if 0 in shape:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(n, 0) for n in reaches), sum(max(n, 0) for n in reaches) + itemsize


def may_repeat_items(shape: Axes, strides: Axes, itemsize: int) -> bool:
    """Return False if each axis steps over all the faster ones, as in any slice or transpose."""
    for axis in reversed(memory_order(strides)):
        if shape[axis] > 1 and abs(strides[axis]) < itemsize:
            return 0 not in shape
        itemsize += (shape[axis] - 1) * abs(strides[axis])
    return False


def cut(strides: Axes, box: Box) -> tuple[int, Axes]:
    """Return how far a box starts from an array's first item, and its shape."""
    start = sum(part.start * stride for part, stride in zip(box, strides, strict=True))
    return start, tuple(part.stop - part.start for part in box)


def slabs(shape: Axes, strides: Axes, itemsize: int, limit: int) -> Iterator[Box]:
    """Cut an array into runs of its C order, each of which spans `limit` bytes or one item."""
    inner: Box = ()
    span = itemsize
    for axis in reversed(range(len(shape))):
        length, stride = shape[axis], abs(strides[axis])
        if stride and span + (length - 1) * stride > limit:
            step = max(limit - span, 0) // stride + 1
            for *outer, start in product(*map(range, shape[:axis]), range(0, length, step)):
                lines = (slice(index, index + 1) for index in outer)
                yield (*lines, slice(start, min(start + step, length)), *inner)
            return
        span += (length - 1) * stride
        inner = (slice(0, length), *inner)
    yield inner
