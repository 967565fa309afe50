"""`MemPool.record`: the file that a pool writes its trace to.

The pool writes from any thread, without Python, so it cannot compress. It wraps the rows of a
gzipped trace in uncompressed members, which makes a sound file at every moment, and the file is
compressed when the recording ends.
"""

import contextlib
import errno
import fcntl
import gzip
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, Protocol

from cudamem.memory.trace import GZIP_ERRORS, HEADING, VERSION, Path, is_trace, open_bytes
from cudamem.runtime.suffixes import promised_format


class Recorder(Protocol):
    """The part of a pool that writes rows to a descriptor."""

    @property
    def _recording(self) -> bool: ...
    def _start_trace(
        self, descriptor: int, trace_version: int, heading: bytes, gzipped: bool
    ) -> None: ...
    def _stop_trace(self, even_if_empty: bool) -> int: ...


def _holds_earlier_trace(name: str) -> bool:
    """Return whether the file has a trace in it. Raise if it has anything else."""
    if not (os.path.isfile(name) and os.path.getsize(name)):
        return False
    if not is_trace(name):
        cause = "a trace replaces only another trace; choose another name, or remove the file"
        raise FileExistsError(errno.EEXIST, cause, name)
    return True


def _check_name(name: str) -> None:
    promised = promised_format(name.lower().removesuffix(".gz"))
    if promised not in (None, "csv", "txt"):
        raise ValueError(f"{name}: a trace is CSV, not .{promised}; name it .csv or .csv.gz")


def check_destination(name: str) -> None:
    """Raise what a recording to this file would, as far as that can be told without opening it."""
    _holds_earlier_trace(name)
    _check_name(name)
    target = os.path.realpath(name)
    place = name if os.path.exists(name) else os.path.dirname(target)
    if os.path.isdir(target):
        code = errno.EISDIR
    elif place != name and not os.path.isdir(place):
        code = errno.ENOENT
    elif not os.access(place, os.W_OK):
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), name)


def _is_gzipped(name: str) -> bool:
    return name.lower().endswith(".gz")


def empty_trace(name: str) -> bytes:
    """Return the contents of a trace of this name that has no rows."""
    return gzip.compress(HEADING.encode()) if _is_gzipped(name) else HEADING.encode()


def has_rows(name: str) -> bool:
    """Return whether a trace holds anything but a recording's heading."""
    with contextlib.suppress(*GZIP_ERRORS), open_bytes(name) as file:
        return file.read(len(HEADING) + 1) not in (b"", HEADING.encode())
    return True


def _lock(file: BinaryIO, name: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        cause = "another recording is writing to this file; give each its own name"
        raise OSError(errno.EBUSY, cause, name) from None
    except OSError:  # not every file system has locks
        pass


def _compress(path: str, written: os.stat_result) -> None:
    """Replace the file all at once. If that cannot be done it stays sound, only larger."""
    with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as stack:
        descriptor, temporary = tempfile.mkstemp(".tmp", ".trace.", os.path.dirname(path))
        stack.callback(os.unlink, temporary)
        with open(descriptor, "wb") as file, gzip.open(path) as rows:
            with gzip.GzipFile("", "wb", 6, file) as packed:
                shutil.copyfileobj(rows, packed)
            os.fchmod(descriptor, stat.S_IMODE(written.st_mode))
        if os.path.samestat(os.stat(path), written):
            os.replace(temporary, path)
            stack.pop_all()


@contextlib.contextmanager
def recording(pool: Recorder, path: Path, even_if_empty: bool = True) -> Iterator[None]:
    """Have a pool write its rows to `path`, as gzip if the name ends in .gz.

    An earlier trace stays until the first allocation, and for good if the block fails before one.
    Without `even_if_empty`, it also stays if the block ends without one.
    """
    name = os.fsdecode(path)
    if pool._recording:
        raise RuntimeError("this pool is already recording")
    earlier = _holds_earlier_trace(name)
    _check_name(name)
    gzipped, heading = _is_gzipped(name), HEADING.encode()
    target = os.path.realpath(name)  # the block may change folder
    with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
        regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if regular:
            _lock(file, name)
        if not earlier:
            file.write(empty_trace(name))
        pool._start_trace(file.fileno(), VERSION, heading if earlier else b"", gzipped)
        process, succeeded = os.getpid(), False
        try:
            yield
            succeeded = True
        finally:
            if os.getpid() == process:  # a fork leaves the file to its parent
                error = pool._stop_trace(succeeded and even_if_empty)
                if regular and gzipped and file.tell() and not error:
                    _compress(target, os.fstat(file.fileno()))
                with contextlib.suppress(OSError):  # a fork's copy of the descriptor would keep it
                    fcntl.flock(file, fcntl.LOCK_UN)
                if error:
                    raise OSError(error, f"the trace is incomplete: {os.strerror(error)}", name)
