"""Turning what a user gives a source (paths, globs, arrays) into typed arrays, read in place."""

import errno
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.interop.tensors import is_tensor
from cudamem.data.owners import hold_memory, owning_tensor
from cudamem.io.arrays import host_view, native_dtype, on_gpu
from cudamem.io.formats import llmc, megatron, npy
from cudamem.io.formats.files import File, Identity, Stored, read_as, type_name
from cudamem.io.formats.sniff import Format, sniff
from cudamem.io.formats.text import Text, holds_characters, text_kind
from cudamem.io.paths import distinct, is_glob, matches

BLANK = (0,)  # the shape of np.array([]), whose dtype means nothing
_PATH_LIKE = re.compile(r"\.(npy|bin|idx)\Z|\A[\w./-]+/\*")


@dataclass(frozen=True, eq=False)
class Part:
    """One file or array of a source. Without an `array`, it lies in C order at `offset`."""

    name: str
    """What messages call it."""
    origin: Any
    """What opens it again: a path, a NumPy array or a tensor."""
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    array: NDArray[Any] | None = None
    path: str | None = None
    offset: int = 0
    identity: Identity | None = None
    head: bytes = b""
    """The start of its file's header."""
    tensor: Any = None
    """The one that owns `array`. Unlike an array, it can be given other memory."""
    placement: tuple[Any, ...] | None = None

    def error(self, cause: str) -> ValueError:
        """Return the exception for a part that cannot be served."""
        return ValueError(f"{self.name}: {cause}")

    def has_moved(self) -> bool:
        """Return whether this is a tensor whose memory is no longer where `array` is."""
        return self.placement is not None and self.placement != _placement(self.tensor)

    def is_stale(self) -> bool:
        """Return whether it must be opened again. A file that is gone may still be held open."""
        if self.identity is None:
            return self.has_moved()
        try:
            if not self.identity.describes(os.stat(self.name)):
                return True
            if self.identity.settled:
                return False
            with File(self.name) as file:  # inodes get reused, and times are coarse
                return not file.head.startswith(self.head)
        except FileNotFoundError:
            return False


def _placement(tensor: Any) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()
    return tensor.data_ptr(), storage.nbytes(), tensor.shape, tensor.stride(), tensor.dtype


def open_parts(given: object, dtype: np.dtype[Any] | None, tokens: bool = False) -> list[Part]:
    """Return the parts that `given` names. `dtype` is that of raw ones, and checks the rest.

    As `tokens`, the bytes of any text will do; as rows, not those of a table.
    """
    items = given if isinstance(given, (list, tuple)) else [given]
    if not items:
        raise ValueError("the list of files or arrays is empty")
    found = [_find(item) if isinstance(item, (str, os.PathLike)) else [] for item in items]
    every = {path for paths in found for path in paths}
    parts = []
    for number, (item, paths) in enumerate(zip(items, found, strict=True)):
        if not paths:
            name = "the array" if len(items) == 1 else f"the array at position {number}"
            parts.append(_array_part(item, name, dtype))
        data = (megatron.data_path(path) for path in paths if not megatron.is_repeat(path, every))
        parts += [_file_part(path, dtype, tokens) for path in distinct(data)]
    return parts


def _find(pattern: str | os.PathLike[str]) -> list[str]:
    text = os.fsdecode(pattern)
    found = matches(text)
    if not found or os.path.isdir(found[0]):  # Megatron names a pair by its common prefix
        found = [megatron.data_path(path) for path in matches(text + ".idx")] or found
    if not found:
        cause = "no file matches" if is_glob(text) else os.strerror(errno.ENOENT)
        raise FileNotFoundError(errno.ENOENT, cause, text)
    return found


def _agreed(
    name: str, stored: np.dtype[Any], shape: tuple[int, ...], dtype: np.dtype[Any] | None
) -> np.dtype[Any]:
    if dtype is None:
        return stored
    if shape == BLANK:
        return dtype
    if (agreed := read_as(stored, dtype)) is None:
        raise ValueError(f"{name}: it holds {type_name(stored)}, not {dtype}; nothing is cast")
    return agreed


def _count(name: str, nbytes: int, dtype: np.dtype[Any]) -> int:
    if nbytes % dtype.itemsize:
        raise ValueError(
            f"{name}: its {nbytes} bytes are not a whole number of {dtype} items; "
            "it is cut short, or of another dtype"
        )
    return nbytes // dtype.itemsize


def _contents(file: File, dtype: np.dtype[Any] | None, tokens: bool) -> Stored:
    unindexed = None
    if (path := megatron.index_path(file.path)) is not None:
        with File(path) as index:
            try:
                return megatron.read_index(index, file)  # whatever its first tokens look like
            except ValueError as error:
                if dtype is None or index.head.startswith(megatron.MAGICS):
                    unindexed = error
    found = sniff(file)
    if found is Format.NPY:
        return npy.read_header(file)
    if found is Format.LLMC:
        return llmc.read_header(file)
    if found is Format.SAFETENSORS:
        raise file.error(f"this is {found.value}, which cudamem.load reads")
    if found is Format.MEGATRON:
        raise file.error(f"this is {found.value}, but not a PREFIX.idx with PREFIX.bin beside it")
    if unindexed is not None:
        raise unindexed
    if (text := text_kind(file)) is not None:
        bytewise = text is Text.PLAIN or (tokens and text is not Text.WIDE)
        if dtype is None or not (bytewise and holds_characters(dtype)):
            raise file.error(
                f"this is {text.value}; parse or tokenize it, and save the array as .npy"
            )
    if dtype is None:
        raise file.error("it has no header that gives its type; if it is raw data, pass a dtype")
    return Stored(dtype, (_count(file.path, file.size, dtype),), 0)


def _file_part(path: str, dtype: np.dtype[Any] | None, tokens: bool) -> Part:
    with File(path) as file:
        stored = _contents(file, dtype, tokens)
        stored = stored._replace(dtype=_agreed(path, stored.dtype, stored.shape, dtype))
        array = file.map(stored) if stored.fortran else None
    where = path, stored.offset, file.identity, file.head[: stored.offset]
    return Part(path, path, stored.dtype, stored.shape, array, *where)


def _names_files(array: NDArray[Any]) -> bool:
    """Return whether `array` is paths, as from np.sort or np.array_split of a list of them."""
    if array.dtype.kind not in "SU":
        return False
    names = [os.path.expanduser(os.fsdecode(item).partition("\0")[0]) for item in array.flat[:16]]
    return any(
        _PATH_LIKE.search(name) or os.path.isfile(name) or os.path.isfile(name + ".idx")
        for name in names
    )


def _array_part(source: object, name: str, dtype: np.dtype[Any] | None) -> Part:
    kind = type(source).__name__
    if on_gpu(source):
        raise TypeError(f"this {kind} is on a GPU already; a source reads host memory")
    array = host_view(source)
    if array is None:
        raise TypeError(
            f"expected a path, a glob, a host array or a list of those, not {kind}; "
            "np.asarray makes an array of other things"
        )
    native_dtype(array.dtype)
    if _names_files(array):
        raise TypeError(
            f"{name} holds the names of files; to read those files, pass a list of str, as from "
            ".tolist(), or for the names themselves, a view as uint8"
        )
    filename = source.filename if isinstance(source, np.memmap) else None
    path = None if filename is None else os.path.abspath(filename)
    name = path or name
    hold_memory(array, name)
    # Bytes that are not an array of some library have no type of their own, like a raw file.
    untyped = array.dtype == np.uint8 and array.ndim == 1 and not hasattr(source, "dtype")
    if untyped and dtype is not None and array.flags.c_contiguous:
        _count(name, array.nbytes, dtype)
        array = array.view(dtype)
    # A view of its own, so that reshaping the user's array in place changes nothing here.
    array = array.view(_agreed(name, array.dtype, array.shape, dtype))
    origin, tensor = (source, source) if is_tensor(source) else (array, owning_tensor(array))
    where = None if tensor is None else _placement(tensor)
    return Part(name, origin, array.dtype, array.shape, array, path, tensor=tensor, placement=where)
