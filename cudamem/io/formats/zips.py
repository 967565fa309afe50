"""Zip archives, as np.savez and torch.save write them. `zipfile` parses; this finds the bytes."""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from cudamem.io.formats.files import File

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # a member, or the end of an archive that has none
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends in the lengths of the name and the extra field
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, struct.error, UnicodeError)
_BEST_RATIO = 1032  # of deflate, which needs two bits for 258 bytes
_TORCH_PICKLE = re.compile(r"[^/]*/data\.pkl")


class Window(io.RawIOBase):
    """A range of a File as a Python stream. It works whenever the File is open."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self._position = 0

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to a position, and return it."""
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, target: Any) -> int:
        """Fill `target` as far as the range goes, and return the number of bytes."""
        count = min(len(target), self._size - self._position)
        if count <= 0:
            return 0
        target[:count] = self._file.read(self._start + self._position, count, "the archive")
        self._position += count
        return count


class Archive:
    """The members of a zip archive, which is a whole file or else `size` bytes from `start`."""

    def __init__(self, file: File, start: int = 0, size: int | None = None) -> None:
        self.file = file
        self._start, self._end = start, file.size if size is None else start + size
        file.require(self._end, "the archive")
        with self._naming_damage("the zip archive"):
            self._zip = zipfile.ZipFile(Window(file, start, self._end - start))
        self.members: dict[str, zipfile.ZipInfo] = {}
        # torch.save can be told to write zeros for checksums. zipfile compares those that exist.
        unchecked = not any(member.CRC for member in self._zip.infolist())
        for member in self._zip.infolist():
            if unchecked:
                del member.CRC
            if not 0 <= member.header_offset < self._end - start:
                raise file.error(f"the zip archive is damaged: {member.filename!r} is outside it")
            if self.members.setdefault(member.filename, member) is not member:
                raise file.error(f"the zip archive has two members named {member.filename!r}")

    @contextmanager
    def _naming_damage(self, what: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise self.file.error(f"{what} is damaged or cut short: {error}") from None

    def torch_folder(self) -> str | None:
        """Return what the names start with, if torch.save wrote this."""
        found = next(filter(_TORCH_PICKLE.fullmatch, self.members), None)
        return found and found.removesuffix("data.pkl")

    @contextmanager
    def stream(self, name: str) -> Iterator[IO[bytes]]:
        """Open a member. Its checksum is compared when its last byte is read."""
        member = self.members[name]
        what = f"the member {name!r}"
        # The other methods inflate all that they are fed, however much that turns out to be.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self.file.error(f"{what} is not compressed with deflate; unpack the archive")
        if member.flag_bits & 1:
            raise self.file.error(f"{what} is encrypted; unpack the archive")
        with self.file.opened(), self._naming_damage(what), self._zip.open(member) as stream:
            yield stream

    def offset(self, name: str) -> int | None:
        """Return where in the file a member's bytes are, or None if they are compressed."""
        member = self.members[name]
        what = f"the member {name!r}"
        with self.stream(name):  # which checks the member's own header
            header = self._start + member.header_offset
            lengths = _LOCAL_HEADER.unpack(self.file.read(header, _LOCAL_HEADER.size, what))
        offset: int = header + _LOCAL_HEADER.size + sum(lengths)
        stored, packed = member.compress_type == zipfile.ZIP_STORED, member.compress_size
        fits = member.file_size == packed if stored else member.file_size <= _BEST_RATIO * packed
        if not fits or offset + packed > self._end:
            raise self.file.error(f"{what} is damaged: its size does not fit the archive")
        return offset if stored else None
