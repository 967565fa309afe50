"""The handles by which PyTorch sends a pool's memory to another process.

The memory travels as cudamem's own buffers do, as descriptors over a socket. That needs no right to
trace the sender, which containers withhold.
"""

import ctypes
import functools
import json
from importlib import import_module
from typing import Any

import numpy as np

from cudamem.adapters.torch_library import Reply
from cudamem.buffers.device import DeviceBuffer
from cudamem.ipc import handle as handles
from cudamem.ipc import wire


class Handle(bytes):
    """A handle that prepares the process that unpickles it, even one without cudamem installed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return receive, (bytes(self),)


def receive(handle: bytes) -> Handle:
    """Let this process's PyTorch open a handle. Pickles name this function."""
    import_module("cudamem.adapters.torch").wrap_allocator()
    return Handle(handle)


def mark_handles(torch: Any) -> None:
    """Make PyTorch give a `Handle` for cudamem's memory."""
    share = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def share_cuda(storage: Any) -> tuple[Any, ...]:
        device, handle, *rest = share(storage)
        ours = handle is not None and handle.startswith(b"cudamem")
        return device, Handle(handle) if ours else handle, *rest

    torch.UntypedStorage._share_cuda_ = share_cuda


def lend(device: int, address: int, size: int) -> Reply:
    """Return a handle to some memory, and the buffer that must live for it to open."""
    buf = DeviceBuffer.from_ptr(address, size, device=device)
    uuid, _, _, _, _, grant = handles.handle_of(buf)._fields  # PyTorch orders the streams
    assert grant is not None
    fields = uuid, grant.address.hex(), grant.serial, size, grant.token.hex()
    return wire.MAGIC + json.dumps(fields).encode(), buf


def borrow(handle: int, length: int) -> Reply:
    """Return a buffer over the memory that a handle from `lend` names."""
    text = ctypes.string_at(handle, length)
    if not text.startswith(wire.MAGIC):
        raise ValueError("the sender of this tensor has another version of cudamem")
    uuid, address, serial, size, token = json.loads(text[len(wire.MAGIC) :])
    grant = bytes.fromhex(address), serial, 0, size, bytes.fromhex(token)
    layout = (size,), np.dtype(np.uint8), False
    return b"", handles.restore(wire.VERSION, uuid, *layout, 0, grant).open()
