"""What an importer and an exporter say to each other, over a Unix socket that keeps messages apart.

Every request has one fixed layout, so nothing that arrives is ever evaluated. A reply repeats its
request's sequence number, so one that comes after its caller gave up is recognised and dropped.
"""

import array
import errno
import os
import socket
import struct
import weakref
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from cudamem.driver.errors import CudaError, NotSupportedError, OutOfMemoryError
from cudamem.driver.runtime_lock import fork_safe

VERSION = 1  # of these messages, and of a pickled handle
MAGIC = b"cudamem" + bytes([VERSION])
BATCH = 32  # descriptors in one message, and so open at once; a process may be allowed only 1,024
MAX_MESSAGE = 2048

# Magic, sequence, verb, lease; a grant's serial, offset, length and token; a start and an end.
REQUEST = struct.Struct("<8sQBQQQQ32sQQ")
REPLY = struct.Struct("<Q?")  # sequence, and whether an error follows
DESCRIPTION = struct.Struct("<BQQQQ64s")
PAGE = struct.Struct("<QQ")  # its offset in the mapping, and its size
_ERROR = struct.Struct("<Bi")
_CREDENTIALS = struct.Struct("iII")
# The most specific first.
_ERRORS: list[type[Exception]] = [
    NotSupportedError, OutOfMemoryError, CudaError, PermissionError, OSError, ValueError,
    RuntimeError,
]  # fmt: skip


class Verb(IntEnum):
    """What a request asks for."""

    OPEN = 1  # a lease, answered by a description
    PAGES = 2  # the next batch of pages under some of a lease's bytes
    RELEASE = 3  # the end of a lease; it has no answer


class Kind(IntEnum):
    """How memory gets to another process."""

    PAGES = 1
    ALLOCATION = 2  # legacy IPC
    DRIVER_POOL = 3


class Grant(NamedTuple):
    """The right to some bytes of a root buffer, which the server at `address` knows by `serial`."""

    address: bytes
    serial: int
    offset: int
    nbytes: int
    token: bytes


class Description(NamedTuple):
    """The run of pages, or the allocation, that a root buffer lies in."""

    kind: int
    base: int  # its address in the exporter
    size: int
    offset: int  # of the buffer in it
    pool: int  # the exporter's CUmemoryPool
    blob: bytes  # what the driver made of an allocation


class Channel(socket.socket):
    """A socket that never blocks, and that a forked child does not keep open."""

    def __init__(self, fileno: int | None = None) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fileno)
        _channels.add(self)
        self.setblocking(False)

    def __del__(self) -> None:
        self.close()  # the usual end of a lease, so no ResourceWarning

    def peer_is_same_user(self) -> bool:
        """Return whether the kernel says that the other end has our effective user id."""
        answer = self.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        user: int = _CREDENTIALS.unpack(answer)[1]
        return user == os.geteuid()

    def put(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        """Send one message, with copies of `descriptors`."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        self.sendmsg([message], rights if descriptors else [], socket.MSG_NOSIGNAL)

    def take(self) -> tuple[bytes, list[int]]:
        """Receive one message, empty if the peer has gone. The caller closes the descriptors."""
        found = array.array("i")
        room = socket.CMSG_SPACE(BATCH * found.itemsize)
        message, extras, flags, _ = self.recvmsg(MAX_MESSAGE, room, socket.MSG_CMSG_CLOEXEC)
        for level, kind, data in extras:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                found.frombytes(data)
        if flags & socket.MSG_CTRUNC:
            close_all(found)
            raise OSError(errno.EMFILE, "too many open files to receive shared GPU memory")
        return message, list(found)


def close_all(descriptors: Iterable[int]) -> None:
    """Close each descriptor."""
    for descriptor in descriptors:
        os.close(descriptor)


def pack_error(error: Exception) -> bytes:
    """Return an exception as `unpack_error` reads it. Unknown kinds become RuntimeError."""
    kind = next((n for n, kind in enumerate(_ERRORS) if isinstance(error, kind)), len(_ERRORS) - 1)
    code, name = (error.code, error.name) if isinstance(error, CudaError) else (0, "")
    text = f"{name} {error}".encode(errors="replace")
    return _ERROR.pack(kind, code) + text[: MAX_MESSAGE // 2]


def unpack_error(payload: bytes) -> Exception:
    """Return the exception that the exporter reported."""
    number, code = _ERROR.unpack_from(payload)
    name, _, text = payload[_ERROR.size :].decode(errors="replace").partition(" ")
    kind = _ERRORS[number]
    text = f"the exporting process could not share this buffer: {text}"
    error: Exception = kind(text, code, name) if issubclass(kind, CudaError) else kind(text)
    return error


def _close_inherited() -> None:
    # The child's copies would keep a dead parent's address and leases open. Unlike shutdown,
    # closing them leaves the parent's alone.
    for channel in list(_channels):
        channel.close()


_channels: weakref.WeakSet[Channel] = fork_safe(weakref.WeakSet())
os.register_at_fork(after_in_child=_close_inherited)
