"""Giving a buffer to the user as the array of the library that they asked for."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal, TypeAlias

import numpy as np

from cudamem.buffers.device import DeviceBuffer
from cudamem.data.delivery import as_stream, has_dlpack_type, ready_on
from cudamem.memory.pool import MemPool, get_pool
from cudamem.runtime.device import Device
from cudamem.runtime.stream import Stream

OutputName: TypeAlias = Literal["cudamem", "torch", "cupy", "jax"]


class _OnStream:
    """Exports to a Stream that outlives the array, where the consumer would name a bare handle."""

    def __init__(self, buf: DeviceBuffer, stream: Stream) -> None:
        self._buf, self._stream = buf, stream

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._buf.__dlpack_device__()

    def __dlpack__(self, *, stream: object = None, **options: Any) -> object:
        return self._buf.__dlpack__(stream=self._stream, **options)


class Upload:
    """A buffer, made by `send` from a host array, that is waiting to be delivered."""

    def __init__(
        self, send: Callable[..., DeviceBuffer], array: Any, stream: Stream, pool: MemPool | None
    ) -> None:
        self._pool = get_pool(stream.device) if pool is None else pool
        self._wipes = self._pool._wipes  # first, since another thread may wipe it at any moment
        self.buf = send(array, stream=stream, pool=self._pool)

    @property
    def lost(self) -> bool:
        """Whether its pool has since slept without keeping its contents."""
        return self._pool._wipes != self._wipes


class Output:
    """One `output=`: a library, a device, and the stream that its arrays must be ready on.

    That is `stream` if one is given. Otherwise it is the current stream of PyTorch or CuPy at each
    delivery, and the default stream for the rest.
    """

    def __init__(
        self, name: str, stream: Any = None, device: Any = None, pool: MemPool | None = None
    ) -> None:
        if not isinstance(name, str) or name not in ("cudamem", "torch", "cupy", "jax"):
            raise ValueError(f"output must be 'cudamem', 'torch', 'cupy' or 'jax', not {name!r}")
        self._name = name
        self._library: Any = import_module(name)
        if name == "torch" and not self._library.cuda.is_available():
            raise RuntimeError("output='torch' needs a PyTorch that can use the GPU")
        if pool is not None:
            if not isinstance(pool, MemPool):
                raise TypeError(f"pool must be a MemPool, not {type(pool).__name__}")
            if device is not None and Device(device).ordinal != pool.device.ordinal:
                raise ValueError(f"the pool is on {pool.device}, not on {Device(device)}")
            device = pool.device if device is None else device
        # The handles 0 to 2 are the default streams of whichever device.
        if device is None and (stream is None or (isinstance(stream, int) and stream <= 2)):
            device = self._current_device()
        self._follows_library = stream is None and name in ("torch", "cupy")
        self._stream = as_stream(0 if stream is None else stream, device)
        self._current = 0, self._stream  # one value, since loops on several threads may share it
        self.device = self._stream.device
        self._ordinal = self.device.ordinal
        if device is not None and Device(device).ordinal != self._ordinal:
            raise ValueError(f"the stream is on device {self._ordinal}, not on {Device(device)}")

    def _current_device(self) -> int | None:
        if self._name == "torch":
            return int(self._library.cuda.current_device())
        return int(self._library.cuda.Device().id) if self._name == "cupy" else None

    def check(self, dtype: np.dtype[Any]) -> None:
        """Raise TypeError unless the library has `dtype`."""
        if self._name == "cudamem":
            return
        known = has_dlpack_type(dtype)
        if known and dtype.name.startswith("float8"):
            known = self._name == "jax" or hasattr(self._library, dtype.name)
        if not known:
            raise TypeError(f"{self._name} has no dtype {dtype}; use output='cudamem'")

    def stream(self) -> Stream:
        """Return the stream that the consumer is on now."""
        if not self._follows_library:
            return self._stream
        if self._name == "torch":
            current = self._library.cuda.current_stream(self._ordinal)
            handle = current.cuda_stream
        else:
            current = self._library.cuda.get_current_stream(self._ordinal)
            handle = current.ptr
        known, stream = self._current
        if handle != known:
            stream = Stream.borrow(handle, current, device=self.device)
            self._current = handle, stream
        return stream

    def deliver(self, buf: DeviceBuffer) -> Any:
        """Turn `buf`, which may get closed, into the library's array, with no copy or host wait."""
        if self._name == "jax":  # it names a stream of its own
            return self._library.dlpack.from_dlpack(buf)
        stream = self.stream()
        if self._name == "cudamem":
            return ready_on(buf, stream)
        if self._name == "cupy":
            with self._library.cuda.Device(self._ordinal):
                return self._library.from_dlpack(_OnStream(buf, stream))
        if buf.dtype.type.__name__.startswith("float8"):  # older releases cannot import these
            raw = self._library.from_dlpack(buf.view(np.uint8).__dlpack__(stream=stream))
            return raw.view(getattr(self._library, buf.dtype.name))
        return self._library.from_dlpack(buf.__dlpack__(stream=stream))
