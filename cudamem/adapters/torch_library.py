"""The compiled shim as a Python object, and the calls that it makes back into Python."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from cudamem.adapters.client import API_ADDRESS, Client
from cudamem.adapters.torch_support import SUPPORT_ADDRESS
from cudamem.buffers.device import DeviceBuffer

# Some text, and a buffer for the shim to keep alive.
Reply = tuple[bytes, DeviceBuffer | None]

_TEXT_SIZE = 4096
_USED_CAPSULE = b"used_dltensor"  # a capsule keeps only a pointer to its name


class _Answer(ctypes.Structure):
    _fields_ = (("tensor", c_void_p), ("length", c_size_t), ("text", ctypes.c_byte * _TEXT_SIZE))


class _Python(ctypes.Structure):
    _fields_ = (
        ("prepare", CFUNCTYPE(c_bool, POINTER(_Answer), c_int, c_int)),
        ("lend", CFUNCTYPE(c_bool, POINTER(_Answer), c_int, c_uint64, c_uint64)),
        ("borrow", CFUNCTYPE(c_bool, POINTER(_Answer), c_void_p, c_size_t)),
        ("name_holders", CFUNCTYPE(c_bool, POINTER(_Answer), c_int)),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


def _managed_tensor(buf: DeviceBuffer) -> int:
    """Return a DLManagedTensor, whose deleter the caller must call."""
    capsule = buf.__dlpack__(stream=-1)
    address: int = _capsule_function("PyCapsule_GetPointer", c_void_p)(capsule, b"dltensor")
    _capsule_function("PyCapsule_SetName", c_int)(capsule, _USED_CAPSULE)
    return address


def _answering(function: Callable[..., Reply]) -> Callable[..., bool]:
    def call(pointer: Any, *arguments: Any) -> bool:
        answer, succeeded = pointer.contents, True
        try:
            text, buf = function(*arguments)
            if buf is not None:
                answer.tensor = _managed_tensor(buf)
        except BaseException as error:  # nothing can be raised through C++
            text = f"cudamem: {type(error).__name__}: {error}".encode(errors="replace")
            succeeded = False
        answer.length = min(len(text), _TEXT_SIZE)
        ctypes.memmove(answer.text, text, answer.length)
        return succeeded

    return call


def has_copy_hook(path: Path) -> bool:
    """Return whether the shim at `path` can route this PyTorch's copies."""
    ask = getattr(ctypes.CDLL(str(path)), "cudamem_torch_has_copy_hook", None)
    return ask is not None and bool(ctypes.cast(ask, CFUNCTYPE(c_bool))())


class Shim:
    """Making one puts the shim in front of PyTorch's allocator, for the rest of the process.

    `callbacks` are the fields of `Python` in torch_shim/common.hpp. `has_listeners` says that
    something may already be registering PyTorch's segments.
    """

    def __init__(
        self, path: Path, client: Client, has_listeners: bool, **callbacks: Callable[..., Reply]
    ) -> None:
        self._library = library = ctypes.CDLL(str(path))
        self._can_route = has_copy_hook(path)
        self._callbacks = _Python(
            *(kind(_answering(callbacks[name])) for name, kind in _Python._fields_)
        )
        library.cudamem_torch_wrap.argtypes = [c_void_p] * 4 + [c_bool]
        library.cudamem_torch_serve.argtypes = [c_bool]
        library.cudamem_torch_adopt.argtypes = [c_void_p]
        library.cudamem_torch_inherit_pool.argtypes = [c_int, c_uint64, c_uint64]
        library.cudamem_torch_start.restype = c_bool
        addresses = API_ADDRESS, SUPPORT_ADDRESS, client.address, ctypes.addressof(self._callbacks)
        library.cudamem_torch_wrap(*addresses, has_listeners)

    def serve(self, serving: bool) -> None:
        """Choose whether new memory comes from cudamem, or from PyTorch's own allocator."""
        self._library.cudamem_torch_serve(serving)

    def route_copies(self, routing: bool) -> None:
        """Choose whether host copies and pinned memory are cudamem's, where they can be."""
        if self._can_route:
            self._library.cudamem_torch_route_copies(c_bool(routing))

    def start(self) -> None:
        """Say that the client has been bound to its pools."""
        answer = _Answer()
        if not self._library.cudamem_torch_start(ctypes.byref(answer)):
            raise RuntimeError(bytes(answer.text)[: answer.length].decode(errors="replace"))

    def inherit_pool(self, device: int, identity: tuple[int, int]) -> None:
        """Say that PyTorch is allocating to a `MemPool`, which the shim may not have seen begin."""
        self._library.cudamem_torch_inherit_pool(device, *identity)

    def adopt(self, storage: int) -> None:
        """Make the shim the allocator of the StorageImpl at an address, if PyTorch's own was."""
        self._library.cudamem_torch_adopt(storage)
