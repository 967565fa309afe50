"""Finding the arrays of a checkpoint: one file, a folder of safetensors files, or their index."""

import errno
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from cudamem.data.formats import llmc, npy, safetensors
from cudamem.data.formats.files import File, Stored
from cudamem.data.formats.paths import natural
from cudamem.data.formats.safetensors import Header
from cudamem.data.formats.sniff import Format, sniff
from cudamem.runtime.host import descriptors_are_scarce

# An open file can be replaced meanwhile and still be read. Beyond these, descriptors matter more.
MAX_KEPT_OPEN = 32
_JSON = re.compile(rb"\s*\{[^\0]*\Z")
_NUMBERED = re.compile(r"(.*-)([0-9]+)(-of-([0-9]{1,9})\.safetensors)")


class Catalog(ExitStack):
    """What is stored at a path: one `array`, or else named tensors. Closing it closes the files."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.array: tuple[File, Stored] | None = None
        self.shard_of: dict[str, str] = {}
        """The path of each tensor's file."""
        self._headers: dict[str, Header] = {}
        try:
            if os.path.isdir(path):
                self._list_folder()
            else:
                self._list_file(self.enter_context(File(path)))
        except BaseException:
            self.close()
            raise

    def tensor(self, name: str) -> tuple[File, Stored]:
        """Return where a tensor of `shard_of` is. Read it within `file.opened()`."""
        header = self._header(self.shard_of[name])
        if name not in header.entries:
            raise header.file.error(f"it lacks tensor {name!r}, which {self.path} says is in it")
        return header.file, header.tensor(name)

    def _header(self, path: str) -> Header:
        if path not in self._headers:
            file = self.enter_context(File(path))
            if (found := _format(file)) is not Format.SAFETENSORS:
                raise file.error(f"this is {found.value}, not a safetensors shard")
            self._headers[path] = Header(file)
            if len(self._headers) > MAX_KEPT_OPEN or descriptors_are_scarce(file.descriptor):
                file.close()
        return self._headers[path]

    def _list_file(self, file: File) -> None:
        found = _format(file)
        if found is Format.NPY:
            self.array = file, npy.read_header(file)
        elif found is Format.LLMC:
            self.array = file, llmc.read_header(file)
        elif found is Format.SAFETENSORS:
            header = self._headers[file.path] = Header(file)
            self.shard_of = dict.fromkeys(header.entries, file.path)
        elif _JSON.match(file.head):
            self._list_index(file)
        else:
            raise file.error(
                f"this is {found.value if file.size else 'empty'}, not .npy, safetensors or an "
                "index of those; cudamem.data reads raw data (given a dtype) and tokens"
            )

    def _list_index(self, file: File) -> None:
        self.path = file.path
        shards = safetensors.read_json(file, 0, file.size, "the index").get("weight_map")
        if not isinstance(shards, dict) or not all(type(s) is str for s in shards.values()):
            raise file.error("this JSON is not an index: it needs a weight_map of names to files")
        # Judged by name alone, since in Hugging Face's cache every file is a link to elsewhere.
        paths = {}
        for shard in dict.fromkeys(shards.values()):
            name = PurePosixPath(shard)
            if name.is_absolute() or ".." in name.parts or not (name.parts and shard.isprintable()):
                raise file.error(f"the shard {shard!r} is not a file within the index's folder")
            paths[shard] = os.path.join(os.path.dirname(file.path), name)
        self.shard_of = {name: paths[shard] for name, shard in shards.items()}

    def _list_folder(self) -> None:
        folder = self.path
        names = sorted((name for name in os.listdir(folder) if name[0] != "."), key=natural)
        indexes = [name for name in names if fnmatchcase(name, "*.safetensors.index*.json")]
        if len(indexes) > 1:
            raise ValueError(f"{folder}: it has several indexes ({', '.join(indexes)}); name one")
        if indexes:
            with File(os.path.join(folder, indexes[0])) as file:
                sniff(file)  # for its advice on a Git LFS pointer
                self._list_index(file)
            return
        shards = [name for name in names if name.endswith(".safetensors")]
        if not shards:
            raise FileNotFoundError(errno.ENOENT, "no .safetensors file or index in folder", folder)
        _require_all_numbers(folder, shards)
        for shard in shards:
            path = os.path.join(folder, shard)
            for name in self._header(path).entries:
                if (other := self.shard_of.setdefault(name, path)) != path:
                    raise ValueError(f"{path}: tensor {name!r} is also in {other}; name one file")


def _format(file: File) -> Format:
    found = sniff(file)
    # Nothing here is raw data, so a faint likeness will do. The parser then names the damage.
    if found is Format.RAW and file.head[8:9] == b"{" and not _JSON.match(file.head):
        return Format.SAFETENSORS
    return found


def _require_all_numbers(folder: str, shards: Iterable[str]) -> None:
    """Raise if "model-00001-of-00003.safetensors" lacks a sibling, as after a broken download."""
    counts: dict[tuple[str, str, int], int] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, shards)):
        series = (match[1], match[3], int(match[4]))
        counts[series] = counts.get(series, 0) + 1
    for (prefix, suffix, total), count in counts.items():
        if count < total:
            raise ValueError(f"{folder}: it has only {count} of the files {prefix}*{suffix}")
