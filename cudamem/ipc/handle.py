"""IpcHandle: a device buffer's name for other processes."""

import math
import time
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cudamem.buffers.device import DeviceBuffer, asbuffer
from cudamem.ipc import wire
from cudamem.ipc.exports import Lease, finish_work, locate, view_of
from cudamem.ipc.imports import import_at, open_import
from cudamem.ipc.mappings import borrow, stream_for
from cudamem.ipc.server import server, server_at
from cudamem.ipc.wire import Grant
from cudamem.runtime.device import Device
from cudamem.runtime.event_handle import find_gpu

if TYPE_CHECKING:
    from cudamem.runtime.stream import _StreamLike


class _Fields(NamedTuple):
    uuid: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    readonly: bool
    start: int  # in the root buffer; past the grant's own when an importer passes on a slice
    grant: Grant | None  # None for an empty buffer


class IpcHandle:
    """What `DeviceBuffer.ipc_handle()` returns: pickle it to another process, and open it there.

    It works for the same user on the same machine, any number of times, while the exporting
    process has the buffer or a view of it. The handle itself does not keep the buffer.
    """

    __module__ = "cudamem"

    def __init__(self) -> None:
        raise TypeError("get an IpcHandle from DeviceBuffer.ipc_handle()")

    @cached_property
    def _fields(self) -> _Fields:
        raise ValueError("this IpcHandle was never initialised")

    @property
    def shape(self) -> tuple[int, ...]:
        """The buffer's shape."""
        return self._fields.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The buffer's dtype."""
        return self._fields.dtype

    @property
    def nbytes(self) -> int:
        """The buffer's length in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def readonly(self) -> bool:
        """Whether the buffer is a read-only view."""
        return self._fields.readonly

    def open(
        self, *, stream: "_StreamLike | None" = None, timeout: float | None = 60.0
    ) -> DeviceBuffer:
        """Return a DeviceBuffer over the same memory, with `stream` as its own.

        The exporter does not reuse the memory until that buffer is gone. In the exporter, it is a
        view. Raises ValueError if the exporter has dropped the buffer, ConnectionError if it has
        exited, and TimeoutError if it has not answered after `timeout` seconds (None: no limit).
        """
        deadline = _deadline(timeout)
        uuid, shape, dtype, readonly, start, grant = self._fields
        ordinal, end = find_gpu(uuid, "buffer").ordinal, start + self.nbytes
        if grant is None:
            buf = DeviceBuffer.from_ptr(0, shape, dtype, stream=stream, device=ordinal)
        elif not grant.offset <= start < end <= grant.offset + grant.nbytes:
            raise PermissionError("the handle has been altered")
        elif (own := server_at(grant.address)) is not None:
            buf = asbuffer(view_of(own.find(grant), start, shape, dtype), stream=stream)
        else:
            chosen = stream_for(ordinal, stream)
            keep_alive = open_import(grant, ordinal, start, end, deadline)
            buf = borrow(keep_alive, keep_alive.held.root + start, shape, dtype, chosen)
        if not readonly:
            return buf
        with buf:
            return buf.as_readonly()

    def __reduce__(self) -> tuple[Any, ...]:
        *plain, grant = self._fields
        return restore, (wire.VERSION, *plain, grant and tuple(grant))

    def __eq__(self, other: object) -> bool:
        return self._fields == other._fields if isinstance(other, IpcHandle) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        if not vars(self):
            return "<IpcHandle, not initialised>"
        # Without the token, since this ends up in logs.
        readonly = ", read-only" if self.readonly else ""
        return f"<IpcHandle {self.shape} {self.dtype} on GPU-{self._fields.uuid}{readonly}>"


def _deadline(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
    return time.monotonic() + min(timeout, 1e18)


def restore(version: int, *fields: Any) -> IpcHandle:
    """Rebuild a handle. Pickles name this function by its module's path, so both must stay."""
    if version != wire.VERSION:
        raise ValueError(
            f"this IpcHandle has format {version}, not {wire.VERSION}: "
            "the two processes need the same version of cudamem"
        )
    uuid, shape, dtype, readonly, start, grant = fields
    handle = IpcHandle.__new__(IpcHandle)
    handle._fields = _Fields(uuid, shape, dtype, readonly, start, grant and Grant(*grant))
    return handle


def handle_of(buf: DeviceBuffer) -> IpcHandle:
    """Return a buffer's handle, for a caller that orders the two processes' work itself."""
    root, start, address = locate(buf)
    layout = buf.shape, buf.dtype, buf.readonly
    nbytes, ordinal, grant = buf.nbytes, buf.device.ordinal, None
    if nbytes and buf.pool is None and (found := import_at(address, nbytes)) is not None:
        # It leads straight to the owner, whom our lease keeps from reusing the memory.
        ordinal, start, grant = found.ordinal, address - found.root, found.grant
    elif nbytes:
        trial = Lease(root)  # so that what cannot be shared fails here, not in another process
        try:
            wire.close_all(trial.describe()[1])
        finally:
            trial.close()
        ordinal, grant = trial.ordinal, server().grant(root, start, nbytes)
    return restore(wire.VERSION, Device(ordinal).uuid, *layout, start, grant)


def export(buf: DeviceBuffer) -> IpcHandle:
    """Wait for the work on a buffer, and return its handle."""
    handle = handle_of(buf)
    if handle.nbytes:
        finish_work(buf)
    return handle
