"""Moving stored arrays of any layout into arrays of any layout, in bounded memory.

An array is read in the order of its target's memory. If both sides are then contiguous, it joins
one pass over the file. A strided source is gathered from a memory map, and a target with gaps is
filled a slab at a time from a temporary array.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.files import read_file, read_mapped
from cudamem.buffers.items import is_native
from cudamem.io.arrays import await_users, native_dtype
from cudamem.io.formats.files import File, Stored
from cudamem.io.gpu_views import Array, GpuView, strided
from cudamem.io.strides import Axes, Box, dense_strides, memory_order, slabs
from cudamem.runtime.host import has_local_peers

Contiguous: TypeAlias = DeviceBuffer | NDArray[Any]
Progress: TypeAlias = Callable[[int], object] | None

SLAB_BYTES = 32 * 2**20  # of a temporary array, or of the pages of a map
INFLATED_BYTES = 4 * 2**20
LEAST_WIDTH = 256  # bytes in a row of a pitched copy, below which it slows down


class Read(NamedTuple):
    """A stored array, and one of its shape to fill. If their types differ, it is a cast."""

    file: File
    stored: Stored
    target: DeviceBuffer | Array

    def transposed(self, order: Axes) -> "Read":
        """Return the same read, with the axes of both sides in `order`."""
        return Read(self.file, self.stored.transposed(order), strided(self.target).transpose(order))

    def in_target_order(self) -> "Read":
        """Return the same read, with the axes in the order of the target's memory."""
        if isinstance(self.target, DeviceBuffer):
            return self
        return self.transposed(memory_order(self.target.strides))


def contiguous(target: DeviceBuffer | Array) -> Contiguous | None:
    """Return `target` in a form that the native readers fill, or None if it has none."""
    if isinstance(target, np.ndarray):
        return target if target.flags.c_contiguous and is_native(target.dtype) else None
    return target.buffer() if isinstance(target, GpuView) else target


def read_all(reads: Iterable[Read], progress: Progress = None) -> None:
    """Carry out the reads, and wait for them. `progress` is told of the targets' bytes."""
    passes: dict[tuple[File, Any, Any], list[tuple[int, Contiguous]]] = {}
    for read in reads:
        if not read.target.nbytes:
            continue
        if read.stored.inflate is not None:
            _inflate(read, progress)
            continue
        file, stored, target = read.in_target_order()
        whole = contiguous(target)
        if whole is None:
            for box in _dense_slabs(stored.shape, target.dtype, SLAB_BYTES):
                with _staged(_part(target, box)) as slab:
                    read_all([Read(file, stored.sliced(box), slab)], progress)
        elif not stored.is_contiguous:
            _gather(Read(file, stored, whole), progress)
        else:
            plain = stored.dtype == whole.dtype
            key = (file, None, None) if plain else (file, stored.dtype, whole.dtype)
            passes.setdefault(key, []).append((stored.offset, whole))
    for (file, dtype, cast), extents in passes.items():
        extents.sort(key=lambda extent: extent[0])
        with file.opened():
            read_file(
                file.path,
                file.descriptor,
                extents,
                stored=dtype,
                cast=cast,
                # Ranks mostly read the same files, which the page cache then fetches only once.
                direct=not has_local_peers(),
                progress=progress,
            )


def values(file: File, stored: Stored, dtype: np.dtype[Any], limit: int) -> Iterator[NDArray[Any]]:
    """Yield a stored array as `dtype`, in runs of its C order that have at most `limit` bytes."""
    boxes = _dense_slabs(stored.shape, dtype, limit)
    if stored.inflate is not None:
        for _, inflated in _inflated(file, stored, boxes):
            run = np.empty(inflated.shape, dtype)
            read_mapped(file.path, inflated, run, cast=dtype)
            yield run
        return
    for part in map(stored.sliced, boxes):
        run = np.empty(part.shape, dtype)
        read_all([Read(file, part, run)])
        yield run


def require_intact(arrays: Iterable[Stored]) -> None:
    """Raise if an array is compressed and damaged, which shows only once all of it is inflated."""
    for inflate in {stored.inflate for stored in arrays if stored.inflate is not None}:
        with inflate() as stream:
            while stream.read(INFLATED_BYTES):
                pass


def _dense_slabs(shape: Axes, dtype: np.dtype[Any], limit: int) -> Iterator[Box]:
    return slabs(shape, dense_strides(shape, dtype.itemsize), dtype.itemsize, limit)


def _part(target: DeviceBuffer | Array, box: Box) -> Array:
    return strided(target)[box] if box else strided(target)  # NumPy would give a scalar


@contextmanager
def _staged(target: Array) -> Iterator[Contiguous]:
    """Give a contiguous array whose contents end up in `target`."""
    if (itself := contiguous(target)) is not None:
        yield itself
    elif isinstance(target, GpuView):
        with DeviceBuffer(target.shape, target.dtype, stream=target.memory.stream) as slab:
            yield slab
            slab.copy_to(target)
    else:
        array = np.empty(target.shape, native_dtype(target.dtype))
        yield array
        await_users(target)
        target[...] = array


def _mapped_slabs(stored: Stored) -> Iterable[Box]:
    """Cut an array into parts to map in turn, since a map's pages count as the process's memory.

    Parts that are compact in the file touch the fewest pages. They will not do if they are narrow
    columns of the target, which is in C order.
    """
    order = memory_order(stored.steps)
    in_file = stored.transposed(order)
    boxes = [
        tuple(box[order.index(axis)] for axis in range(len(order)))
        for box in slabs(in_file.shape, in_file.steps, stored.dtype.itemsize, SLAB_BYTES)
    ]
    width = stored.dtype.itemsize
    for part, length in zip(reversed(boxes[0]), reversed(stored.shape), strict=True):
        width *= part.stop
        if part.stop < length:
            break
    return boxes if width >= LEAST_WIDTH else _dense_slabs(stored.shape, stored.dtype, SLAB_BYTES)


def _gather(read: Read, progress: Progress) -> None:
    file, stored, target = read
    with file.opened():
        for box in _mapped_slabs(stored):
            source = file.map(stored.sliced(box))
            with _staged(_part(target, box)) as slab:
                read_mapped(file.path, source, slab, cast=slab.dtype, progress=progress)
        file.require_uncut(stored)


def _inflate(read: Read, progress: Progress) -> None:
    file, stored, target = read.transposed(memory_order(read.stored.steps))
    boxes = slabs(stored.shape, stored.steps, stored.dtype.itemsize, INFLATED_BYTES)
    for box, source in _inflated(file, stored, boxes):
        part = _part(target, box)
        order = memory_order(part.strides)
        with _staged(part.transpose(order)) as slab:
            source = source.transpose(order)
            read_mapped(file.path, source, slab, cast=slab.dtype, progress=progress)


def _inflated(
    file: File, stored: Stored, boxes: Iterable[Box]
) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Yield each box of a compressed array, and its values. One pass will do if they ascend."""
    assert stored.inflate is not None
    with stored.inflate() as stream:
        for box in boxes:
            part = stored.sliced(box)
            low, high = part.span
            stream.seek(low)
            if len(data := stream.read(high - low)) < high - low:
                raise file.error("a compressed array is cut short")
            yield box, np.ndarray(part.shape, part.dtype, data, part.offset - low, part.steps)
