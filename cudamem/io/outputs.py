"""Giving a buffer to the user as the array of the library that they asked for."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.items import dtype_name
from cudamem.io.arrays import as_stream, call_relaxed, copy_out, has_dlpack_type, ready_on
from cudamem.memory.default_pool import get_pool
from cudamem.memory.pool import MemPool
from cudamem.memory.pool_scope import PoolScope
from cudamem.runtime.device import Device
from cudamem.runtime.stream import Stream

OutputName: TypeAlias = Literal["cudamem", "torch", "cupy", "jax"]
ArrayInBuffer: TypeAlias = tuple[int, int, tuple[int, ...], np.dtype[Any]]
"""An array within a buffer: its offset, its size in bytes, its shape and its dtype."""

_CHECKED_ITEMS = 2**21


class _OnStream:
    """Exports to a Stream that outlives the array, where the consumer would name a bare handle."""

    def __init__(self, buf: DeviceBuffer, stream: Stream) -> None:
        self._buf, self._stream = buf, stream

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._buf.__dlpack_device__()

    def __dlpack__(self, *, stream: object = None, **options: Any) -> object:
        return self._buf.__dlpack__(stream=self._stream, **options)


def _survives_narrowing(array: NDArray[Any]) -> bool:
    """Return whether the values fit in the type of half their size, but for a float's rounding."""
    narrow = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize // 2}")
    if narrow.kind == "c":
        return _survives_narrowing(array.real) and _survives_narrowing(array.imag)
    if narrow.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isinf(array.astype(narrow)).sum() == np.isinf(array).sum())
    limits = np.iinfo(narrow)
    return bool(limits.min <= array.min(initial=0) and array.max(initial=0) <= limits.max)


@cache
def _torch_dtype(torch: Any, dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype_name(dtype))  # NumPy takes microseconds to give a name


class Upload:
    """A buffer that is waiting to be delivered, and what is known of its contents."""

    def __init__(
        self,
        make: Callable[..., DeviceBuffer],
        array_or_shape: Any,
        stream: Stream,
        pool: MemPool,
        fits: bool = False,
    ) -> None:
        self._pool = pool
        self._wipes = pool._wipes  # first, since another thread may wipe it at any moment
        self.fits = fits
        """Whether its values are known to survive JAX's narrowing."""
        self.buf = make(array_or_shape, stream=stream, pool=pool)

    @property
    def lost(self) -> bool:
        """Whether its pool has since slept without keeping its contents."""
        return self._pool._wipes != self._wipes


class Output:
    """One `output=`: a library, a device, and the stream that its arrays must be ready on.

    That is `stream` if one is given. Otherwise it is the current stream of PyTorch or CuPy at each
    delivery, and the default stream for the rest.

    PyTorch and CuPy allocate their own arrays, unless a `pool` is given. Only those can be resized,
    count in the library's statistics, and obey its `record_stream`.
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
        self._pool = pool
        self.allocates = pool is None and name in ("torch", "cupy")
        self._follows_library = stream is None and name in ("torch", "cupy")
        self._stream = as_stream(0 if stream is None else stream, device)
        self._current = 0, self._stream  # one value, since loops on several threads may share it
        # PyTorch takes microseconds to wrap its current stream in an object.
        self._peek_stream = getattr(
            getattr(self._library, "_C", None), "_cuda_getCurrentRawStream", None
        )
        self.device = self._stream.device
        self._ordinal = self.device.ordinal
        if device is not None and Device(device).ordinal != self._ordinal:
            raise ValueError(f"the stream is on device {self._ordinal}, not on {Device(device)}")

    def _current_device(self) -> int | None:
        if self._name == "torch":
            return int(self._library.cuda.current_device())
        return int(self._library.cuda.Device().id) if self._name == "cupy" else None

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        """Return whether the library has `dtype`."""
        if self._name == "cudamem":
            return True
        name = dtype_name(dtype)
        if name.startswith(("float8", "float4", "complex32")) and not hasattr(
            self._library.numpy if self._name == "jax" else self._library, name
        ):
            return False
        return has_dlpack_type(dtype)

    def check(self, dtype: np.dtype[Any]) -> None:
        """Raise TypeError unless the library has `dtype`."""
        if not self.has_dtype(dtype):
            raise TypeError(f"{self._name} has no dtype {dtype_name(dtype)}; use output='cudamem'")

    def pool(self, scope: PoolScope | None = None) -> MemPool:
        """Return the pool for buffers. A thread that works for another passes that one's scope."""
        return self._pool or (scope and scope.pool) or get_pool(self.device)

    def upload(
        self,
        send: Callable[..., DeviceBuffer],
        arrays: Sequence[Any],
        stream: Stream,
        scope: PoolScope | None = None,
    ) -> list[Upload]:
        """Start host arrays on their way, by `DeviceBuffer.from_host` or its `_async` form."""
        pool, jax = self.pool(scope), self._name == "jax"
        return [Upload(send, each, stream, pool, jax and self._fits(each)) for each in arrays]

    def _fits(self, array: Any) -> bool:
        return self._narrows(array.dtype) and _survives_narrowing(np.asarray(array))

    def _narrows(self, dtype: np.dtype[Any]) -> bool:
        """Return whether JAX, which must be the library, would narrow `dtype`."""
        wide = dtype.name in ("int64", "uint64", "float64", "complex128")
        return wide and not self._library.config.jax_enable_x64

    def _library_stream(self) -> tuple[Any, int]:
        if self._name == "torch":
            current = self._library.cuda.current_stream(self._ordinal)
            return current, current.cuda_stream
        current = self._library.cuda.get_current_stream(self._ordinal)
        return current, current.ptr

    def stream(self) -> Stream:
        """Return the stream that the consumer is on now."""
        if not self._follows_library:
            return self._stream
        known, stream = self._current
        if self._peek_stream is not None and self._peek_stream(self._ordinal) == known:
            return stream
        current, handle = self._library_stream()
        if handle != known:
            stream = Stream.borrow(handle, current, device=self.device)
            self._current = handle, stream
        return stream

    def _made_current(self, stream: Stream) -> Any:
        """Both libraries tie an array to the stream that is current when it is allocated."""
        if self._follows_library or max(self._library_stream()[1], 1) == stream.handle:
            return nullcontext()
        cuda, default = self._library.cuda, stream.handle == 1
        if self._name == "torch":
            wrap = cuda.default_stream if default else partial(cuda.ExternalStream, stream.handle)
            return cuda.stream(wrap(self._ordinal))
        if default:
            return cuda.Stream.null
        if hasattr(cuda.Stream, "from_external"):  # from CuPy 14
            return cuda.Stream.from_external(stream)
        return cuda.ExternalStream(stream.handle)

    def _allocate(self, parts: Sequence[ArrayInBuffer], stream: Stream) -> list[tuple[Any, int]]:
        library, device = self._library, self._ordinal
        if self._name == "cupy":
            with library.cuda.Device(device), self._made_current(stream):
                arrays = [library.empty(shape, dtype) for _, _, shape, dtype in parts]
            return [(array, array.data.ptr) for array in arrays]
        with self._made_current(stream):
            arrays = [
                library.empty(shape, dtype=_torch_dtype(library, dtype), device=device)
                for _, _, shape, dtype in parts
            ]
        return [(array, array.data_ptr()) for array in arrays]

    def _allocate_or_trim(
        self, parts: Sequence[ArrayInBuffer], stream: Stream
    ) -> list[tuple[Any, int]]:
        full = self._library.cuda.OutOfMemoryError if self._name == "torch" else MemoryError
        try:
            return call_relaxed(self._allocate, parts, stream)
        except full:
            self.pool().trim_to(0)  # the library cannot ask for our cache
        return call_relaxed(self._allocate, parts, stream)

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: Stream
    ) -> tuple[Any, int]:
        """Return a new array of a library that `allocates`, for `stream`, and its address."""
        return self._allocate_or_trim([(0, 0, shape, dtype)], stream)[0]

    def copies(self, buf: DeviceBuffer, parts: Sequence[ArrayInBuffer]) -> list[Any]:
        """Return such an array for each part of `buf`, with its copy queued."""
        stream = self.stream()
        made = self._allocate_or_trim(parts, stream)
        places = [(part[0], part[1], new[1]) for part, new in zip(parts, made, strict=True)]
        copy_out(buf, places, stream)
        return [array for array, _ in made]

    def _require_fit(self, buf: DeviceBuffer) -> None:
        flat = buf.reshape(buf.size)
        for start in range(0, buf.size, _CHECKED_ITEMS):
            if not _survives_narrowing(flat[start : start + _CHECKED_ITEMS].to_host()):
                raise ValueError(
                    f"JAX would narrow this {buf.dtype} array to half its width, which some of its "
                    "values do not fit; call jax.config.update('jax_enable_x64', True)"
                )

    def deliver(self, upload: Upload) -> Any:
        """Return the library's array of an upload, with no wait by the host. It can be repeated."""
        buf = upload.buf
        if self._name == "jax":  # it names a stream of its own
            if not upload.fits and self._narrows(buf.dtype):
                self._require_fit(buf)
            return self._library.dlpack.from_dlpack(buf)
        if self.allocates:
            return self.copies(buf, [(0, buf.nbytes, buf.shape, buf.dtype)])[0]
        stream = self.stream()
        if self._name == "cudamem":
            return ready_on(upload, stream)
        if self._name == "cupy":
            with self._library.cuda.Device(self._ordinal):
                return self._library.from_dlpack(_OnStream(buf, stream))
        if dtype_name(buf.dtype).startswith(("float8", "float4")):  # older releases cannot import
            raw = self._library.from_dlpack(buf.view(np.uint8).__dlpack__(stream=stream))
            return raw.view(_torch_dtype(self._library, buf.dtype))
        return self._library.from_dlpack(buf.__dlpack__(stream=stream))
