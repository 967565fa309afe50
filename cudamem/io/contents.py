"""The bytes of arrays as a file stores them, a bounded piece at a time."""

from collections.abc import Generator, Iterable, Iterator
from itertools import groupby
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.pinned import PinnedHostBuffer
from cudamem.io.arrays import await_downloads, native_dtype

Array: TypeAlias = DeviceBuffer | NDArray[Any]

CHUNK_BYTES = 16 * 2**20
_UNPINNED_BYTES = 4 * 2**20  # memory is short by then


def contents(arrays: Iterable[Array]) -> Generator[memoryview, None, None]:
    """Yield the arrays' bytes, in C order and the machine's byte order.

    Each piece is valid only until the next is asked for.
    """
    filled = (array for array in arrays if array.nbytes)
    for on_gpu, run in groupby(filled, lambda array: isinstance(array, DeviceBuffer)):
        if on_gpu:
            yield from _download(cast("list[DeviceBuffer]", list(run)))
        else:
            for array in cast("Iterator[NDArray[Any]]", run):
                await_downloads(array)
                yield from _gather(array)


def _gather(array: NDArray[Any]) -> Iterator[memoryview]:
    if array.nbytes > CHUNK_BYTES and array.ndim:
        if len(array) == 1:
            yield from _gather(array[0, ...])
            return
        step = max(1, CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from _gather(array[start : start + step])
        return
    native = native_dtype(array.dtype)
    if not array.flags.c_contiguous or array.dtype != native:
        # Zeros, so that the padding between fields holds nothing left over in memory.
        array, source = np.zeros(array.shape, native), array
        array[...] = source
    yield array.reshape(-1).view(np.uint8).data


def _download(buffers: list[DeviceBuffer]) -> Iterator[memoryview]:
    """Pack the buffers into one chunk at a time."""
    size = min(CHUNK_BYTES, sum(buf.nbytes for buf in buffers))
    try:
        chunk = PinnedHostBuffer(size).numpy()
    except MemoryError:  # no reason to lose a checkpoint
        chunk = np.empty(min(size, _UNPINNED_BYTES), np.uint8)
    used = 0
    for buf in buffers:
        flat, done = buf.reshape(buf.size).view(np.uint8), 0
        while done < buf.nbytes:
            count = min(len(chunk) - used, buf.nbytes - done)
            flat[done : done + count].copy_to(chunk[used : used + count])
            done, used = done + count, (used + count) % len(chunk)
            if not used:
                yield chunk.data
    if used:
        yield chunk[:used].data
