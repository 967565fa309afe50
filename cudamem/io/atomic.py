"""Replacing a file all at once, or not at all."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from cudamem.io.formats.files import require_regular


def write_atomically(path: str, pieces: Iterable[memoryview]) -> None:
    """Make `pieces` the contents of `path`, durably. Until that succeeds, the old file stays."""
    target = os.path.realpath(path)  # a link stays a link
    folder, name = os.path.split(target)
    # Hidden, so that no glob takes it for a shard; and short enough for any file system.
    temporary = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        old = _replaceable(path)
        try:
            _write(temporary, pieces, old)
            os.replace(temporary, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        _sync_folder(folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _replaceable(path: str) -> os.stat_result | None:
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return None
    require_regular(path, old.st_mode)
    if not os.access(path, os.W_OK):  # renaming would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return old


def _open_unnamed(folder: str, mode: int) -> int | None:
    """Return a file that a killed process does not leave behind, where the system has those."""
    if os.path.isdir("/proc/self/fd"):  # through which it gets its name
        with suppress(OSError):
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode)
    return None


def _write(path: str, pieces: Iterable[memoryview], old: os.stat_result | None) -> None:
    mode = 0o600 if old else 0o666
    descriptor = unnamed = _open_unnamed(os.path.dirname(path), mode)
    if descriptor is None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        if old:
            # Not everyone may do these, nor does every file system keep them.
            for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
                with suppress(OSError):
                    os.fchown(descriptor, user, group)
            with suppress(OSError):
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        for piece in pieces:
            done = 0
            while done < len(piece):
                done += os.write(descriptor, piece[done:])
        os.fsync(descriptor)
        if unnamed is not None:  # only when given a descriptor does os.link follow the link
            os.link(f"/proc/self/fd/{unnamed}", path, src_dir_fd=unnamed)
    finally:
        os.close(descriptor)


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # it cannot be asked
            raise
