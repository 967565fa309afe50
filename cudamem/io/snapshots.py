"""Copies of arrays as they are at one moment, for a save that goes on after the call.

A copy on the GPU is the quickest to take, but the program may need that memory. So it is taken only
where the allocator that would run short will wait for it to leave:

- cudamem's pools wait for a `Loan`, so the copy can stay until it has been written.
- PyTorch's and CuPy's wait for memory that was freed in stream order. The copy is made in their
  memory, which is freed at once, behind a download to pinned memory.

Otherwise the arrays are downloaded directly.
"""

import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from cudamem.adapters.registry import is_installed
from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.pinned import PinnedHostBuffer
from cudamem.driver.errors import CudaError
from cudamem.io.gpu_views import Array, GpuView, in_c_order
from cudamem.io.outputs import Output
from cudamem.io.strides import dense_strides
from cudamem.io.writing import ReadAccess, packed_copy, scratch_bytes, unforked_pinned
from cudamem.memory.default_pool import get_pool
from cudamem.memory.pool import MemPool
from cudamem.memory.reclaim import Loan
from cudamem.memory.use_pool import use_pool
from cudamem.runtime.stream import Stream

_ALIGNMENT = 256
_DOWNLOAD_BYTES = 32 * 2**20  # the program's own downloads get their turn between these
_SPARE_BYTES = 512 * 2**20  # for what cannot wait, such as a library that is starting


@dataclass
class _Workspace:
    """What one device keeps from one snapshot to the next."""

    stream: Stream
    """It stays open, since libraries keep its handle with the memory that they cache for it."""
    pool: MemPool | None = None
    """Mapping its pages again would take ten times as long as the copy."""
    last_lent: int = 0
    """The bytes that a library lent, and probably still caches."""


_workspaces: dict[int, _Workspace] = {}


class Snapshot(ExitStack):
    """Copies of `arrays`, which are taken on return. Closing it frees them.

    `libraries` are the packages that GPU arrays are from. Unless it `may_stay` on the GPU, all the
    copies are host arrays, whose reader must first call `await_downloads`.
    """

    def __init__(self, arrays: Sequence[Array], libraries: Collection[str], may_stay: bool) -> None:
        super().__init__()
        self.arrays = list(arrays)
        self.scratch: dict[int, DeviceBuffer] = {}
        """For `write_arrays`, which must not need GPU memory while a shortage waits for it."""
        self.callback(self.arrays.clear)
        torch = sys.modules.get("torch")
        users = {*libraries, *(["torch"] if torch and torch.cuda.is_initialized() else [])}
        apart = {name for name in users if not is_installed(name)}
        self._stays = may_stay and not apart
        lenders = sorted((apart or users) & {"torch", "cupy"}) if len(apart) < 2 else []
        self._lender = lenders[-1] if lenders else None
        by_device: dict[int, dict[int, GpuView]] = {}
        try:
            for index, array in enumerate(arrays):
                if not isinstance(array, GpuView):
                    self.arrays[index] = packed_copy(array)
                elif array.nbytes:
                    by_device.setdefault(array.device, {})[index] = array
                else:
                    self.arrays[index] = np.empty(array.shape, array.dtype)
            for device, views in by_device.items():
                copies = self._take(list(views.values()), _workspace(device))
                for index, copy in zip(views, copies, strict=True):
                    self.arrays[index] = copy
        except BaseException:
            self.close()
            raise

    def _take(self, views: list[GpuView], workspace: _Workspace) -> list[Array]:
        stream = workspace.stream
        sizes = [view.nbytes if _is_sparse(view) else view.memory.nbytes for view in views]
        *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        places = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        layouts = [_packed(view) if _is_sparse(view) else view for view in views]
        pairs = list(zip(layouts, places, strict=True))
        extra = 0 if all(map(in_c_order, layouts)) else scratch_bytes()
        if self._stays and (room := self._borrow(total + extra, workspace)) is not None:
            _copy(views, room, places, stream)
            if extra:
                self.scratch[stream.device.ordinal] = room[total:]
            return [replace(view, memory=room[place]) for view, place in pairs]
        pinned = unforked_pinned(total)
        memory = pinned.numpy()
        if not _download_through(self._lender, views, pinned, places, workspace):
            _copy(views, pinned, places, stream)
        return [
            np.ndarray(view.shape, view.dtype, memory, place.start + view.offset, view.strides)
            for view, place in pairs
        ]

    def _borrow(self, nbytes: int, workspace: _Workspace) -> DeviceBuffer | None:
        """A pool of its own leaves the program's cache alone, and a shortage empties it."""
        stream = workspace.stream
        if (pool := workspace.pool) is None:
            pool = workspace.pool = MemPool(stream.device)
        if not _has_room(stream, nbytes, pool.stats().cached):
            pool.trim_to(0)
            return None
        pool.release_threshold = get_pool(stream.device).release_threshold
        try:
            with use_pool(pool):  # so that the libraries' own calls empty its cache too
                room = pool.allocate(nbytes, stream, owner="save_async")
        except MemoryError:
            return None
        for step in (Loan().close, room.close, self.scratch.clear, self.arrays.clear):  # last first
            self.callback(step)
        return room


def _workspace(device: int) -> _Workspace:
    if (workspace := _workspaces.get(device)) is not None:
        with suppress(CudaError):  # the device has been reset
            workspace.stream.query()
            return workspace
    workspace = _workspaces[device] = _Workspace(Stream(device))
    return workspace


def _is_sparse(view: GpuView) -> bool:
    """Others are copied with their gaps, since the driver is slow to move short runs."""
    return view.memory.nbytes > 2 * view.nbytes


def _packed(view: GpuView) -> GpuView:
    return replace(view, strides=dense_strides(view.shape, view.dtype.itemsize), offset=0)


def _has_room(stream: Stream, nbytes: int, cached: int = 0) -> bool:
    """Return whether as much again would be left free, within any limit that the program has."""
    free = stream.device.memory_info()[0] + cached
    pool = get_pool(stream.device)
    if pool.asleep:  # the program has given its share of the GPU away
        return False
    if pool.max_size is not None:
        free = min(free, pool.max_size - pool.stats().used_high)
    return 2 * nbytes + _SPARE_BYTES <= free


def _copy(
    views: list[GpuView], room: DeviceBuffer | PinnedHostBuffer, places: list[slice], stream: Stream
) -> None:
    """The host waits, since the caller may go on to write the arrays on any stream."""
    with ExitStack() as stack:
        if any(map(_is_sparse, views)):
            # What the default pool cached would be lost to libraries with their own allocators.
            pool = stack.enter_context(MemPool(stream.device))
        stack.enter_context(ReadAccess([view.memory for view in views], stream))
        for view, place in zip(views, places, strict=True):
            if _is_sparse(view):
                with pool.allocate(view.nbytes, stream) as packed:
                    packed.copy_from_async(view)
                    packed.copy_to_async(room[place], stream)
            else:
                view.memory.copy_to_async(room[place], stream)


def _download_through(
    lender: Any,
    views: list[GpuView],
    pinned: PinnedHostBuffer,
    places: list[slice],
    workspace: _Workspace,
) -> bool:
    """Copy into a library's memory, if there is room, and queue a download of that."""
    if lender is None:
        return False
    nbytes, stream = pinned.nbytes, workspace.stream
    cached, workspace.last_lent = workspace.last_lent, 0
    if not _has_room(stream, nbytes, cached):
        return False
    shortage = sys.modules["torch"].OutOfMemoryError if lender == "torch" else MemoryError
    try:
        _array, address = Output(lender, stream).empty((nbytes,), pinned.dtype, stream)
    except shortage:  # it has a limit of its own
        return False
    workspace.last_lent = nbytes
    room = DeviceBuffer.from_ptr(address, nbytes, stream=stream)
    _copy(views, room, places, stream)
    for start in range(0, nbytes, _DOWNLOAD_BYTES):
        part = slice(start, start + _DOWNLOAD_BYTES)
        room[part].copy_to_async(pinned[part])
    return True
