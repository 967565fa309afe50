"""Finding the arrays of a checkpoint: one file, a folder of shards, or their index."""

import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, TypeAlias

from cudamem.io.formats import folders, llmc, npy, npz, pytorch, safetensors
from cudamem.io.formats.files import File, Stored
from cudamem.io.formats.safetensors import Header
from cudamem.io.formats.sniff import CHECKPOINTS, Format, sniff
from cudamem.io.formats.text import Text, text_kind
from cudamem.io.formats.zips import Archive
from cudamem.io.trees import Reference
from cudamem.runtime.host import descriptors_are_scarce

# An open file can be replaced meanwhile and still be read. Beyond these, descriptors matter more.
MAX_KEPT_OPEN = 32
MAX_SHARDS = 100_000  # as many as five digits can number
_JSON = re.compile(rb"\s*\{[^\0]*\Z")

_Listing: TypeAlias = Header | npz.Members | pytorch.Tensors


class Catalog(ExitStack):
    """What is stored at a path: one `array`, or else named tensors. Closing it closes the files."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.array: tuple[File, Stored] | None = None
        self.shard_of: dict[str, str] = {}
        """The path of each tensor's file."""
        self._only: _Listing | None = None  # unless there are shards
        self._headers: dict[str, _Listing] = {}
        try:
            if os.path.isdir(path):
                self._list_folder()
            else:
                self._list_file(self.enter_context(File(path)))
        except BaseException:
            self.close()
            raise

    def names(self) -> list[str]:
        """Return the name of every tensor. This opens all shards, as an index can omit some."""
        self._list_shards(dict.fromkeys(self.shard_of.values()))
        return list(self.shard_of)

    def locate(self, name: str) -> tuple[File, Stored]:
        """Return where a tensor of `shard_of` is. Read it within `file.opened()`."""
        header = self._header(self.shard_of[name])
        if name not in header.entries:
            raise header.file.error(f"it lacks tensor {name!r}, which {self.path} says is in it")
        return header.file, header.tensor(name)

    def skeleton(self) -> Any:
        """Return the structure of a nested tree, or None if the tensors are just named."""
        return None if self._only is None else self._only.skeleton()

    def follow(self, reference: Reference, what: str) -> tuple[File, Stored]:
        """Like `locate`, for the array of the skeleton that is called `what`."""
        if reference.tensor not in self.shard_of:
            raise ValueError(f"{self.path}: {what} is damaged: no tensor is {reference.tensor!r}")
        file, stored = self.locate(reference.tensor)
        if (view := reference.view) is not None:
            try:
                dtype = safetensors.named_dtype(view.dtype)
            except TypeError as error:
                raise file.error(f"{what} is damaged: {error}") from None
            stored = file.view(stored, dtype, view.shape, view.strides, view.offset, what)
        if reference.order is not None and len(reference.order) != len(stored.shape):
            raise file.error(f"{what} is damaged: its order of axes does not fit its shape")
        if reference.kind == "bytes" and not stored.is_contiguous:
            raise file.error(f"{what} is damaged: its bytes do not follow one another")
        return file, stored

    def _header(self, path: str) -> _Listing:
        if path not in self._headers:
            file = self.enter_context(File(path))
            if (found := _format(file)) not in CHECKPOINTS:
                raise file.error(f"this is {found.value}, not a safetensors shard")
            self._headers[path] = _list(file, found)
            if len(self._headers) > MAX_KEPT_OPEN or descriptors_are_scarce(file.descriptor):
                file.close()
        return self._headers[path]

    def _list_file(self, file: File) -> None:
        found = _format(file)
        if found is Format.NPY:
            self.array = file, npy.read_header(file)
        elif found is Format.LLMC:
            self.array = file, llmc.read_header(file)
        elif found in CHECKPOINTS:
            header = self._only = self._headers[file.path] = _list(file, found)
            if isinstance(header, pytorch.Tensors) and header.is_one_tensor:
                self.array = file, header.tensor("")
            else:
                self.shard_of = dict.fromkeys(header.entries, file.path)
        elif (text := text_kind(file)) is not Text.JSON_LINES and _JSON.match(file.head):
            self.path, self.shard_of = file.path, _read_index(file)
        elif text is not None:
            raise file.error(f"this is {text.value}; parse it, and save the array as .npy")
        else:
            raise file.error(
                f"this is {found.value if file.size else 'empty'}, not .npy, .npz, safetensors, "
                "a file of torch.save or an index; cudamem.data reads raw data (given a dtype) "
                "and tokens"
            )

    def _list_folder(self) -> None:
        folder = os.path.join(self.path, "")

        def shards_of(index: str) -> set[str]:
            with File(folder + index) as file:
                sniff(file)  # for its advice on a Git LFS pointer
                self.shard_of = _read_index(file)
            return {path.removeprefix(folder) for path in self.shard_of.values()}

        chosen = folders.choose(self.path, shards_of)
        if isinstance(chosen, str):
            self.path = folder + chosen
        else:
            self.shard_of = {}
            self._list_shards(folder + name for name in chosen)
            if len(chosen) == 1:
                self._only = self._header(folder + chosen[0])

    def _list_shards(self, paths: Iterable[str]) -> None:
        for path in paths:
            for name in self._header(path).entries:
                if (other := self.shard_of.setdefault(name, path)) != path:
                    self.locate(name)  # an index may be wrong about the other
                    raise ValueError(f"{path}: tensor {name!r} is also in {other}; name one file")


def _list(file: File, found: Format) -> _Listing:
    if found is Format.SAFETENSORS:
        return Header(file)
    archive = Archive(file) if found is Format.ZIP else None
    if archive is not None and archive.torch_folder() is None:
        return npz.Members(archive)
    return pytorch.Tensors(file, archive)


def _read_index(file: File) -> dict[str, str]:
    """Return the path of each tensor's file."""
    shards = safetensors.read_json(file, 0, file.size, "the JSON index").get("weight_map")
    if not isinstance(shards, dict) or not all(type(s) is str for s in shards.values()):
        raise file.error("this JSON is not an index: it needs a weight_map of names to files")
    names = dict.fromkeys(shards.values())
    if len(names) > MAX_SHARDS:
        raise file.error(f"it lists {len(names)} shards, over the limit of {MAX_SHARDS}")
    # Judged by name alone, since in Hugging Face's cache every file is a link to elsewhere.
    paths = {}
    for shard in names:
        parts = [part for part in shard.split("/") if part not in ("", ".")]
        if shard.startswith("/") or ".." in parts or not (parts and shard.isprintable()):
            raise file.error(f"the shard {shard!r} is not a file within the index's folder")
        paths[shard] = os.path.join(os.path.dirname(file.path), *parts)
    return {name: paths[shard] for name, shard in shards.items()}


def _format(file: File) -> Format:
    found = sniff(file, archives=True)
    # Nothing here is raw data, so a faint likeness will do. The parser then names the damage.
    faint = found is Format.RAW and file.head[8:9] == b"{" and not _JSON.match(file.head)
    return Format.SAFETENSORS if faint and text_kind(file) is None else found
