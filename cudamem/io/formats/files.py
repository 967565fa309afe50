"""An open file, and the arrays that a header says are in it."""

import errno
import math
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.items import is_native
from cudamem.io.arrays import checked_shape, native_dtype
from cudamem.io.descriptors import map_whole
from cudamem.io.strides import Axes, Box, bounds, cut, dense_strides, is_contiguous, pick
from cudamem.transfer.strided import MAX_SWAPPED_ITEMSIZE

HEAD_BYTES = 256
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest that a file system has


class Identity(NamedTuple):
    """What tells that a path still leads to the same file: either pair of these.

    Network and FUSE file systems can renumber a file that nobody has open.
    """

    device: int
    inode: int
    size: int
    modified_ns: int
    settled: bool
    """False if that is so recent that another file could yet be given the same time."""

    def describes(self, status: os.stat_result) -> bool:
        """Return whether `status` is that of the same file, with no sign of a change."""
        renumbered = (status.st_dev, status.st_ino) != (self.device, self.inode)
        unmodified = (status.st_size, status.st_mtime_ns) == (self.size, self.modified_ns)
        return unmodified and (self.settled or not renumbered)


class Stored(NamedTuple):
    """An array in a file."""

    dtype: np.dtype[Any]
    """In the file's byte order."""
    shape: tuple[int, ...]
    offset: int
    fortran: bool = False
    strides: Axes | None = None
    """In bytes, if it is a view that is not C-contiguous. `offset` is that of its first item."""
    inflate: Callable[[], AbstractContextManager[IO[bytes]]] | None = None
    """If it is compressed, this opens the stream that `offset` counts in."""

    @property
    def nbytes(self) -> int:
        """The bytes that it takes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether its items follow one another in C order."""
        return self.strides is None and not self.fortran

    @property
    def steps(self) -> Axes:
        """Its strides, whatever its layout."""
        order = tuple(reversed(range(len(self.shape)))) if self.fortran else None
        return self.strides or dense_strides(self.shape, self.dtype.itemsize, order)

    @property
    def span(self) -> tuple[int, int]:
        """The offset of its lowest byte, and of the one after its highest."""
        if self.strides is None:
            return self.offset, self.offset + self.nbytes
        low, high = bounds(self.shape, self.strides, self.dtype.itemsize)
        return self.offset + low, self.offset + high

    def view(self, dtype: np.dtype[Any], shape: Axes, strides: Axes, start: int) -> "Stored":
        """Return another array in the same bytes, whose first item is `start` past this one's."""
        kept = None if is_contiguous(shape, strides, dtype.itemsize) else strides
        return Stored(dtype, shape, self.offset + start, strides=kept, inflate=self.inflate)

    def transposed(self, order: Axes) -> "Stored":
        """Return it with its axes in `order`."""
        return self.view(self.dtype, pick(self.shape, order), pick(self.steps, order), 0)

    def sliced(self, box: Box) -> "Stored":
        """Return a part of it."""
        start, shape = cut(self.steps, box)
        return self.view(self.dtype, shape, self.steps, start)


def read_as(stored: np.dtype[Any], wanted: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return `wanted` in the byte order of `stored`, or None if they are different types."""
    if native_dtype(stored) == native_dtype(wanted):
        return stored
    # np.save records bfloat16 and its kin as opaque bytes. Other types it would have named.
    opaque = stored.type is np.void and stored.names is None
    unnamed = wanted.kind == "V" and wanted.type is not np.void
    return wanted if opaque and unnamed and stored.itemsize == wanted.itemsize else None


def type_name(stored: np.dtype[Any]) -> str:
    """Return what a message calls the items of a file."""
    hint = {"|V1": "fp8 other than float8_e5m2", "|V2": "bfloat16"}.get(stored.str)
    return (
        f"{stored} (which is how np.save records {hint})"
        if hint and not stored.names
        else str(stored)
    )


def require_regular(path: str, mode: int) -> None:
    """Raise unless `mode` is that of a regular file."""
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "this is a folder, not a file", path)
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path}: this is a pipe, a socket or a device, not a regular file")


def _open(path: str) -> tuple[int, os.stat_result]:
    require_regular(path, os.stat(path).st_mode)  # merely opening a device can set it going
    # Should it have become a pipe since, this does not wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        require_regular(path, status.st_mode)
        os.set_blocking(descriptor, True)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, status


class File:
    """A regular file, open for reading. Its errors name it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor, status = _open(path)
        self.size = status.st_size
        settled = time.time_ns() - status.st_mtime_ns > _CLOCK_TICK_NS
        self.identity = Identity(
            status.st_dev, status.st_ino, self.size, status.st_mtime_ns, settled
        )
        try:
            self.head = self.read(0, min(self.size, HEAD_BYTES), "its first bytes")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Give up the descriptor. It can be repeated."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Undo any `close` during the block, or raise if the file has changed since."""
        if self.descriptor >= 0:
            yield
            return
        self.descriptor, status = _open(self.path)
        with self:
            if not self.identity.describes(status):
                raise self.error("the file has changed since its header was read")
            yield

    def error(self, cause: str) -> ValueError:
        """Return the exception for a file that cannot be served."""
        return ValueError(f"{self.path}: {cause}")

    def require(self, end: int, what: str) -> None:
        """Raise unless the file reaches `end`, where `what` ends."""
        if end > self.size:
            raise self.error(
                f"the file is cut short: it has {self.size} bytes, and needs {end} for {what}"
            )

    def require_uncut(self, stored: Stored) -> None:
        """Raise unless the open file still holds `stored`. A map gives zeros for some cuts."""
        if os.fstat(self.descriptor).st_size < stored.span[1]:
            raise self.error("the file was cut short while it was being read")

    def read(self, offset: int, nbytes: int, what: str) -> bytes:
        """Return exactly `nbytes` bytes, which hold `what`."""
        self.require(offset + nbytes, what)
        data = b""
        while len(data) < nbytes:
            try:
                more = os.pread(self.descriptor, nbytes - len(data), offset + len(data))
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.path) from None
            if not more:
                raise self.error(f"the file was cut short while {what} was being read")
            data += more
        return data

    def peek(self, offset: int, nbytes: int) -> bytes:
        """Return as many of these bytes as the file has."""
        nbytes = min(nbytes, self.size - offset)
        return self.read(offset, nbytes, "a sample") if nbytes > 0 else b""

    def tail(self, nbytes: int) -> bytes:
        """Return the file's last `nbytes` bytes, or all of a shorter file."""
        return self.peek(max(0, self.size - nbytes), nbytes)

    def check_layout(self, stored: Stored, what: str) -> None:
        """Raise unless this dtype and shape can be read into a buffer."""
        try:
            checked_shape(stored.shape, stored.dtype)
        except (TypeError, ValueError) as error:
            raise self.error(f"{what} cannot be read: {error}") from None
        size = stored.dtype.itemsize
        if size > MAX_SWAPPED_ITEMSIZE and stored.nbytes and not is_native(stored.dtype):
            raise self.error(
                f"{what} cannot be read: its items of {size} bytes are byte-swapped, and only "
                f"those of up to {MAX_SWAPPED_ITEMSIZE} are converted; save it in the machine's "
                "byte order, as array.astype(array.dtype.newbyteorder('='))"
            )

    def check(self, stored: Stored, what: str) -> Stored:
        """Return `stored`, if a buffer can hold it and the file does."""
        self.check_layout(stored, what)
        self.require(stored.offset + stored.nbytes, what)
        return stored

    def view(
        self, whole: Stored, dtype: np.dtype[Any], shape: Axes, strides: Axes, start: int, what: str
    ) -> Stored:
        """Return `whole.view(...)`, if a buffer can hold that and it lies within `whole`."""
        self.check_layout(Stored(dtype, shape, 0), what)
        low, high = bounds(shape, strides, dtype.itemsize)
        if 0 in shape:
            start = 0
        elif start + low < 0 or start + high > whole.nbytes:
            raise self.error(f"{what} is damaged: it reaches outside its {whole.nbytes} bytes")
        # An axis of one item can have any stride, even one that no library takes.
        axes = zip(shape, strides, strict=True)
        steps = tuple(step if length > 1 else min(abs(step), high) for length, step in axes)
        return whole.view(dtype, shape, steps, start)

    def map(self, stored: Stored) -> NDArray[Any]:
        """Return a read-only memory map of an array of any layout. It outlives the File."""
        try:
            whole: Any = map_whole(self.path, self.descriptor)
        except OSError as error:
            cause = (
                f"{error.strerror} (an array in Fortran order, or with strides, is read by a map)"
            )
            raise OSError(error.errno, cause, self.path) from None
        if len(memoryview(whole)) < stored.span[1]:
            raise self.error("the file was cut short while it was being opened")
        return np.ndarray(stored.shape, stored.dtype, whole, stored.offset, stored.steps)
