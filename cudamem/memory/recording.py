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

from cudamem.memory.trace import HEADING, VERSION, Path, is_trace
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
def recording(pool: Recorder, path: Path) -> Iterator[None]:
    """Have a pool write its rows to `path`, as gzip if the name ends in .gz.

    An earlier trace stays until the first allocation, and for good if the block fails before one.
    """
    name = os.fsdecode(path)
    if pool._recording:
        raise RuntimeError("this pool is already recording")
    earlier = _holds_earlier_trace(name)
    _check_name(name)
    gzipped, heading = name.lower().endswith(".gz"), HEADING.encode()
    target = os.path.realpath(name)  # the block may change folder
    with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
        regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if regular:
            _lock(file, name)
        if not earlier:
            file.write(gzip.compress(heading) if gzipped else heading)
        pool._start_trace(file.fileno(), VERSION, heading if earlier else b"", gzipped)
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            error = pool._stop_trace(succeeded)
            if regular and gzipped and file.tell() and not error:
                _compress(target, os.fstat(file.fileno()))
            with contextlib.suppress(OSError):  # a fork's copy of the descriptor would keep it
                fcntl.flock(file, fcntl.LOCK_UN)
            if error:
                raise OSError(error, f"the trace is incomplete: {os.strerror(error)}", name)
