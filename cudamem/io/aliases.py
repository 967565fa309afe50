"""Choosing the tensors that store a tree's arrays, so that shared memory is stored once."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, count
from typing import Any, NamedTuple

import numpy as np

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.items import dtype_name, is_native
from cudamem.io.gpu_views import Array, GpuView, array_at, first_address, in_c_order, outline
from cudamem.io.strides import Axes, bounds, memory_order
from cudamem.io.trees import TreePath, View
from cudamem.io.writing import ReadAccess
from cudamem.runtime.stream import Stream

_MOST_COMPARED = 64  # arrays, pair by pair
_OVERLAP_WORK: Any = 10_000  # steps of NumPy's search; its older stubs allow only -1 and 0
_BYTE = np.dtype(np.uint8)


class Placement(NamedTuple):
    """Where an array is stored. The fields are those of a `Reference`."""

    tensor: str
    order: Axes | None = None
    view: View | None = None


class _Span(NamedTuple):
    """An array, the addresses that it lies between, and its places in the tree."""

    low: int
    high: int
    first: int
    """The address of its first item."""
    array: Array
    paths: list[TreePath]


def store_once(arrays: dict[TreePath, Array]) -> tuple[dict[str, Array], dict[TreePath, Placement]]:
    """Return the tensors to store, by name, and the place of each array among them."""
    tensors: dict[str, Array] = {}
    places: dict[TreePath, Placement] = {}
    numbers = count(2)

    def store(array: Array, path: TreePath) -> str:
        name = base = ".".join(map(str, path)).encode(errors="backslashreplace").decode()
        while name in tensors or name == "__metadata__":
            name = f"{base}#{next(numbers)}"
        tensors[name] = array
        return name

    position = {path: index for index, path in enumerate(arrays)}
    for group in sorted(_groups(arrays), key=lambda group: position[group[0].paths[0]]):
        low, high = group[0].low, max(span.high for span in group)
        whole = group[0] if len(group) == 1 else _covering(group, high - low)
        if whole is None:
            name = store(_union(group, low, high), (*group[0].paths[0], "storage"))
        else:
            name = store(whole.array, whole.paths[0])
        for span in group:
            array = span.array
            if span is whole:
                place = Placement(name, order=_order(span))
            else:
                view = View(dtype_name(array.dtype), array.shape, array.strides, span.first - low)
                place = Placement(name, view=view)
            places.update(dict.fromkeys(span.paths, place))
    return tensors, places


def _groups(arrays: dict[TreePath, Array]) -> Iterator[list[_Span]]:
    """Yield the distinct arrays, with those that overlap together and the lowest of them first."""
    distinct: dict[object, _Span] = {}
    for path, array in arrays.items():
        first = first_address(array)
        below, above = bounds(array.shape, array.strides, array.dtype.itemsize)
        layout = type(array), first, array.dtype, array.shape, array.strides
        span = _Span(first + below, first + above, first, array, [])
        distinct.setdefault(layout if array.nbytes else path, span).paths.append(path)
    group: list[_Span] = []
    reached = 0
    for span in sorted(distinct.values(), key=lambda span: (_on_gpu(span), span.low)):
        if not (span.array.nbytes and is_native(span.array.dtype)):  # the file has another order
            yield [span]
        elif group and span.low < reached and _on_gpu(span) == _on_gpu(group[0]):
            group.append(span)
            reached = max(reached, span.high)
        else:
            yield from _unless_interleaved(group)
            group, reached = [span], span.high
    yield from _unless_interleaved(group)


def _on_gpu(span: _Span) -> bool:
    return isinstance(span.array, GpuView)


def _unless_interleaved(group: list[_Span]) -> list[list[_Span]]:
    """Columns of one matrix lie between each other, but share nothing."""
    if 1 < len(group) <= _MOST_COMPARED:
        with suppress(RuntimeError):  # it is too hard to tell
            pairs = combinations([outline(span.array) for span in group], 2)
            if not any(np.shares_memory(one, other, _OVERLAP_WORK) for one, other in pairs):
                return [[span] for span in group]
    return [group] if group else []


def _covering(group: list[_Span], nbytes: int) -> _Span | None:
    """Return an array that is stored exactly as all of the group's memory is laid out."""
    for span in group:
        if span.array.nbytes == nbytes and in_c_order(span.array):
            return span
    return None


def _union(group: list[_Span], low: int, high: int) -> Array:
    """Return the group's memory as a vector, of the dtype that all its arrays have if it can."""
    sample = group[0].array
    steps = [step for span in group for step in (span.first - low, *span.array.strides)]
    aligned = not any(step % sample.dtype.itemsize for step in steps)
    dtype = sample.dtype if aligned and len({span.array.dtype for span in group}) == 1 else _BYTE
    if not isinstance(sample, GpuView):
        return array_at(low, "|u1", (high - low,), None, group).view(dtype)
    buffers = [span.array.memory for span in group if isinstance(span.array, GpuView)]
    with ReadAccess(buffers, Stream(sample.device)):  # the new buffer knows nothing of their work
        memory = DeviceBuffer.from_ptr(low, high - low, owner=group, stream=sample.memory.stream)
    return GpuView.of_buffer(memory.view(dtype))


def _order(span: _Span) -> Axes | None:
    """Return the order of axes of an array such as a transposed or a channels_last one."""
    array = span.array
    dense = span.high - span.low == array.nbytes > 0
    if not dense or in_c_order(array):
        return None
    return memory_order(array.strides)
