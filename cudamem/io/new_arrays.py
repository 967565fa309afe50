"""The new arrays that `load` returns: allocating them, and sharing memory as the stored ones do."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.items import dtype_name
from cudamem.driver.errors import OutOfMemoryError
from cudamem.io.formats.files import File, Stored
from cudamem.io.outputs import Output, OutputName, Upload
from cudamem.io.reading import Progress, Read, read_all
from cudamem.io.strides import Axes, dense_strides, memory_order
from cudamem.io.trees import Kind, TreePath
from cudamem.runtime.host import usable_memory

_BYTE = np.dtype(np.uint8)


class Wanted(NamedTuple):
    """An array to make from a stored one."""

    file: File
    stored: Stored
    dtype: np.dtype[Any]
    kind: Kind = "gpu"
    order: Axes | None = None
    """Of its axes in memory, unless that is the stored one."""
    path: TreePath | None = None
    """Tells empty arrays apart. Any others that are equal are one array."""


class _View(NamedTuple):
    strides: Axes
    offset: int = 0


class _Block(NamedTuple):
    """One allocation, and the arrays in it. One without a view is the block itself."""

    file: File
    stored: Stored
    dtype: np.dtype[Any]
    arrays: dict[Wanted, _View | None]

    @property
    def on_gpu(self) -> bool:
        return next(iter(self.arrays)).kind == "gpu"

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored.shape) * self.dtype.itemsize


class NewArrays:
    """The plan of the arrays to make, as those of the library `name`."""

    def __init__(self, wanted: dict[TreePath, Wanted], name: OutputName, output: Output) -> None:
        self._wanted, self._name, self._output = wanted, name, output
        self._library = import_module(name)
        for dtype in {array.dtype for array in wanted.values() if not self._is_numpy(array)}:
            output.check(dtype)
        self._blocks = list(self._plan())
        self.nbytes = sum(block.nbytes for block in self._blocks)
        for block in self._blocks:
            if block.stored.strides is not None:
                self._require_possible(block)

    def _require_possible(self, block: _Block) -> None:
        """A view that repeats items, as a broadcast does, can claim any size in a small file."""
        low, high = block.stored.span
        if block.stored.nbytes > high - low:
            room = self._output.device.memory_info()[1] if block.on_gpu else usable_memory()
            if block.nbytes > room:
                raise block.file.error(
                    f"an array in it repeats {high - low} bytes to fill {block.nbytes}, which is "
                    "more than all the memory; it is damaged, or needs an output that has strides"
                )

    def _is_numpy(self, array: Wanted) -> bool:
        return array.kind != "gpu" and (array.kind, self._name) != ("torch", "torch")

    def _can_be_view(self, array: Wanted) -> bool:
        if array.order is not None or not array.stored.nbytes:
            return False
        if self._is_numpy(array) or self._name == "cupy":
            return True
        if self._name == "torch":
            return min(array.stored.steps, default=0) >= 0
        return self._name == "cudamem" and array.stored.is_contiguous

    def _plan(self) -> Iterator[_Block]:
        """Stored arrays that overlap become views of one block, if the library can express them."""
        spaces: dict[object, list[tuple[tuple[int, int], Wanted]]] = {}
        for array in dict.fromkeys(self._wanted.values()):
            file, stored, dtype, kind, *_ = array
            if self._can_be_view(array):
                types = None if stored.dtype == dtype else (stored.dtype, dtype)
                space = file, stored.inflate, kind == "gpu", types
                spaces.setdefault(space, []).append((stored.span, array))
            else:
                yield self._own_block(array)
        for spans in spaces.values():
            spans.sort(key=lambda pair: pair[0])
            group: list[Wanted] = []
            start = end = 0
            for (low, high), array in spans:
                if low >= end:
                    yield from self._blocks_of(group, start, end)
                    group, start = [], low
                group.append(array)
                end = max(end, high)
            yield from self._blocks_of(group, start, end)

    def _own_block(self, array: Wanted) -> _Block:
        file, stored, dtype, kind, order, _ = array
        if order is None and stored.strides is not None:
            order = memory_order(stored.strides)
        if order is None or (kind == "gpu" and self._name not in ("torch", "cupy")):
            return _Block(file, stored, dtype, {array: None})
        view = _View(dense_strides(stored.shape, dtype.itemsize, order))
        return _Block(file, stored.transposed(order), dtype, {array: view})

    def _blocks_of(self, group: list[Wanted], start: int, end: int) -> Iterator[_Block]:
        # One array by itself stays a view only if it repeats items, as a broadcast does.
        if len(group) < 2 and all(array.stored.nbytes <= end - start for array in group):
            yield from map(self._own_block, group)
            return
        file, widest, dtype, *_ = max(group, key=lambda array: array.stored.dtype.itemsize)
        start -= (start - widest.offset) % widest.dtype.itemsize
        unit, dtype = (_BYTE, _BYTE) if widest.dtype == dtype else (widest.dtype, dtype)
        whole = Stored(unit, ((end - start) // unit.itemsize,), start, inflate=widest.inflate)
        block = _Block(file, whole, dtype, {})
        for array in group:
            numbers = (*array.stored.steps, array.stored.offset - start)
            if any(number % array.stored.dtype.itemsize for number in numbers):  # misaligned
                yield self._own_block(array)
            else:
                *strides, offset = (n // unit.itemsize * dtype.itemsize for n in numbers)
                block.arrays[array] = _View(tuple(strides), offset)
        if block.arrays:
            yield block

    def read(self, others: list[Read], progress: Progress) -> dict[TreePath, Any]:
        """Allocate the arrays, read them along with `others`, and return them."""
        reads: list[Read] = []
        bases: list[Any] = []
        arrays: dict[Wanted, Any] = {}
        try:
            self._grow_once()
            for block in self._blocks:
                base, target = self._allocate(block)
                bases.append(base)
                reads.append(Read(block.file, block.stored, target))
            read_all(others + reads, progress)
            for block, base in zip(self._blocks, bases, strict=True):
                base = self._output.deliver(base) if isinstance(base, Upload) else base
                for array, view in block.arrays.items():
                    arrays[array] = self._finish(array, base, view)
            return {path: arrays[array] for path, array in self._wanted.items()}
        except BaseException:  # whose traceback would keep a whole model on the GPU
            for read in reads:
                if isinstance(read.target, DeviceBuffer):
                    read.target.close()
            base = None
            bases.clear()
            arrays.clear()
            raise

    def _grow_once(self) -> None:
        """Have a new pool map its pages in one step, which lets it use fewer and larger ones.

        A pool with holes is left alone: to make one large block it would map its idle pages again.
        """
        sizes = [block.nbytes for block in self._blocks if block.on_gpu]
        if len(sizes) < 2 or self._output.allocates:
            return
        pool = self._output.pool()
        plain = pool.backing == "pages" and not pool.debug and pool.release_threshold is None
        if plain and not pool.stats().reserved_current:
            with suppress(OutOfMemoryError):  # the tensor that does not fit will say so
                pool.allocate(sum(sizes), self._output.stream()).close()

    def _allocate(self, block: _Block) -> tuple[Any, Any]:
        """Return what will hold a block's memory, and the same as a target for reading."""
        shape, dtype, output = block.stored.shape, block.dtype, self._output
        if not block.on_gpu:
            if all(map(self._is_numpy, block.arrays)):
                return (np.empty(shape, dtype),) * 2
            tensor = self._library.empty(block.nbytes, dtype=self._library.uint8, device="cpu")
            return tensor, np.ndarray(shape, dtype, tensor.numpy())
        stream = output.stream()
        if output.allocates:
            array, address = output.empty(shape, dtype, stream)
            return array, DeviceBuffer.from_ptr(address, shape, dtype, stream=stream)
        upload = Upload(partial(DeviceBuffer, dtype=dtype), shape, stream, output.pool())
        return upload, upload.buf

    def _finish(self, array: Wanted, base: Any, view: _View | None) -> Any:
        shape, dtype, library = array.stored.shape, array.dtype, self._library
        if view is None and (array.kind == "gpu" or isinstance(base, np.ndarray)):
            result = base
        else:
            strides, offset = view or _View(dense_strides(shape, dtype.itemsize))
            if self._is_numpy(array):
                memory = base if isinstance(base, np.ndarray) else base.numpy()
                result = np.ndarray(shape, dtype, memory.reshape(-1).view(_BYTE), offset, strides)
            elif self._name == "torch":
                result = base.new_empty(0, dtype=getattr(library, dtype_name(dtype)))
                steps = [stride // dtype.itemsize for stride in strides]
                result.set_(base.untyped_storage(), offset // dtype.itemsize, shape, steps)
            elif self._name == "cupy":
                result = library.ndarray(shape, dtype, base.data + offset, strides)
            else:
                items = base.view(_BYTE)[offset : offset + math.prod(shape) * dtype.itemsize]
                result = items.view(dtype).reshape(shape)
        if array.kind == "bytes":
            return result.tobytes()
        return result[()] if array.kind == "scalar" else result
