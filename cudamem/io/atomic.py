"""Replacing a file all at once, or not at all."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from cudamem.io.formats.files import require_regular

Write: TypeAlias = Callable[[int, bool], object]
"""Fills an empty file, given its descriptor and whether it must be written from start to end."""

_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EINVAL, errno.EXDEV)


def write_atomically(path: str, write: Write) -> None:
    """Make what `write` writes the contents of `path`, durably. Until then, the old file stays."""
    target = os.path.realpath(path)  # a link stays a link
    folder = os.path.dirname(target)
    try:
        old = _replaceable(path)
        mode = 0o600 if old else 0o666
        if (unnamed := _open_unnamed(folder, mode)) is not None:
            with _closing(unnamed):
                _fill(unnamed, write, old, in_order=False)
                _name(unnamed, target)
        elif _can_rename(target):
            with _temporary_beside(target) as temporary:
                with _closing(_create(temporary, mode)) as descriptor:
                    _fill(descriptor, write, old, in_order=False)
                os.replace(temporary, target)
        elif old:
            cause = (
                "this file system cannot rename, so a file is not safe to replace; use a new name"
            )
            raise OSError(errno.ENOTSUP, cause)
        else:
            _write_in_place(target, write)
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


def _create(path: str, mode: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _temporary_beside(target: str) -> Iterator[str]:
    folder, name = os.path.split(target)
    # Hidden, so that no glob takes it for a shard; and short enough for any file system.
    temporary = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        yield temporary
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _fill(descriptor: int, write: Write, old: os.stat_result | None, in_order: bool) -> None:
    if old:
        # Not everyone may do these, nor does every file system keep them.
        for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.fchown(descriptor, user, group)
        with suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
    write(descriptor, in_order)
    os.fsync(descriptor)


def _name(unnamed: int, target: str) -> None:
    source = f"/proc/self/fd/{unnamed}"
    try:  # only when given a descriptor does os.link follow the link
        os.link(source, target, src_dir_fd=unnamed)
    except FileExistsError:
        with _temporary_beside(target) as temporary:
            os.link(source, temporary, src_dir_fd=unnamed)
            os.replace(temporary, target)


def _can_rename(target: str) -> bool:
    """Try with an empty file, since a mounted object store may refuse only after a whole upload."""
    with _temporary_beside(target) as first, _temporary_beside(target) as second:
        os.close(_create(first, 0o600))
        try:
            os.replace(first, second)
        except OSError as error:
            if error.errno in _NO_RENAME:
                return False
            raise
    return True


def _write_in_place(target: str, write: Write) -> None:
    """In order, so that what a killed process leaves is seen to be cut short."""
    descriptor = _create(target, 0o666)
    try:
        with _closing(descriptor):
            _fill(descriptor, write, None, in_order=True)
    except BaseException:
        with suppress(OSError):
            os.unlink(target)
        raise


def _sync_folder(folder: str) -> None:
    try:
        with _closing(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # it cannot be asked
            raise
