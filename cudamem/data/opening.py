"""Turning what a user gives a source (paths, globs, arrays, tables) into parts, read in place."""

import errno
import math
import os
import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.interop.tensors import is_tensor
from cudamem.data import tables
from cudamem.data.columns import Shard
from cudamem.data.owners import hold_memory, owning_tensor
from cudamem.data.parts import BLANK, Part, Use, placement_of
from cudamem.io.arrays import host_view, native_dtype, on_gpu
from cudamem.io.formats import llmc, megatron, npy
from cudamem.io.formats.catalog import Catalog
from cudamem.io.formats.containers import is_arrow
from cudamem.io.formats.files import File, Stored, read_as, type_name
from cudamem.io.formats.sniff import CHECKPOINTS, Format, sniff
from cudamem.io.formats.text import Text, holds_characters, text_kind
from cudamem.io.paths import distinct, is_glob, matches

_PATH_LIKE = re.compile(r"\.(npy|npz|bin|idx|arrow|safetensors)\Z|\A[\w./-]+/\*")


def open_parts(
    given: object, use: Use, dtype: np.dtype[Any] | None = None, column: str | None = None
) -> list[Part]:
    """Return the parts that `given` names. `dtype` is that of raw ones, and checks the rest."""
    items = given if isinstance(given, (list, tuple)) else [given]
    if not items:
        raise ValueError("the list of files or arrays is empty")
    found = [_find(item) if isinstance(item, (str, os.PathLike)) else [] for item in items]
    every = {path for paths in found for path in paths}
    parts = []
    for number, (item, paths) in enumerate(zip(items, found, strict=True)):
        place = "" if len(items) == 1 else f" at position {number}"
        if tables.is_table(item):
            parts.append(_checked(tables.table_part(item, place, use, column), dtype))
        elif not paths:
            tables.refuse_column(f"the array{place}", column)
            parts.append(_array_part(item, f"the array{place}", dtype))
        data = (megatron.data_path(path) for path in paths if not megatron.is_repeat(path, every))
        for path in distinct(data):
            names = tables.saved_dataset_files(path) or [path]
            parts += [_file_part(name, use, dtype, column) for name in names]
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


def _checked(part: Part, dtype: np.dtype[Any] | None) -> Part:
    _agreed(part.name, part.dtype, part.shape, dtype)
    return part


def _stored_part(file: File, stored: Stored, dtype: np.dtype[Any] | None) -> Part:
    path = file.path
    stored = stored._replace(dtype=_agreed(path, stored.dtype, stored.shape, dtype))
    array = file.map(stored) if stored.fortran else None
    shard = Shard(math.prod(stored.shape), stored.dtype, array, path, stored.offset, file.identity)
    head = file.head[: stored.offset]
    return Part(path, path, stored.dtype, stored.shape, (shard,), identity=file.identity, head=head)


def _with_documents(part: Part, index: File, use: Use) -> Part:
    if use is not Use.DOCUMENTS:
        return part
    watched = replace(part, name=index.path, identity=index.identity, head=index.head)
    return replace(part, offsets=megatron.read_documents(index), index=watched)


def _named_part(path: str, dtype: np.dtype[Any] | None, column: str | None) -> Part:
    with Catalog(path) as catalog:
        if catalog.array is not None:
            tables.refuse_column(path, column)
        file, stored = catalog.array or catalog.locate(
            tables.choose_column(path, catalog.names(), column)
        )
        if stored.inflate is not None:
            raise file.error(
                "it is compressed, so it cannot be read in place; convert it with "
                f"np.savez('out.npz', **np.load({path!r}))"
            )
        if stored.strides is not None:
            raise file.error("the tensor is a strided view; save its contiguous() form")
        with file.opened():
            return _stored_part(file, stored, dtype)


def _raw_contents(file: File, use: Use, dtype: np.dtype[Any] | None) -> Stored:
    """As tokens, the bytes of any text will do; as rows, not those of a table."""
    if (text := text_kind(file)) is not None:
        bytewise = text is Text.PLAIN or (use is not Use.ROWS and text is not Text.WIDE)
        if dtype is None or not (bytewise and holds_characters(dtype)):
            raise file.error(
                f"this is {text.value}; parse or tokenize it, and save the array as .npy"
            )
    if dtype is None:
        raise file.error("it has no header that gives its type; if it is raw data, pass a dtype")
    return Stored(dtype, (_count(file.path, file.size, dtype),), 0)


def _file_part(path: str, use: Use, dtype: np.dtype[Any] | None, column: str | None) -> Part:
    with File(path) as file:
        unindexed = None
        if (index_path := megatron.index_path(path)) is not None:
            with File(index_path) as index:
                try:
                    stored = megatron.read_index(index, file)  # whatever its first tokens look like
                except ValueError as error:
                    if dtype is None or index.head.startswith(megatron.MAGICS):
                        unindexed = error
                else:
                    tables.refuse_column(path, column)
                    return _with_documents(_stored_part(file, stored, dtype), index, use)
        if is_arrow(file):
            return _checked(tables.arrow_file_part(file, use, column), dtype)
        found = sniff(file, archives=True)
        if found in CHECKPOINTS:
            return _named_part(path, dtype, column)
        if found is Format.MEGATRON:
            raise file.error(
                f"this is {found.value}, but not a PREFIX.idx with PREFIX.bin beside it"
            )
        if found is Format.RAW and unindexed is not None:
            raise unindexed
        if found is Format.RAW:
            stored = _raw_contents(file, use, dtype)
        else:
            stored = (npy if found is Format.NPY else llmc).read_header(file)
        tables.refuse_column(path, column)
        return _stored_part(file, stored, dtype)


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
            f"expected a path, a glob, a host array, a table or a list of those, not {kind}; "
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
    shard = Shard(array.size, array.dtype, array, path, movable=tensor is not None)
    part = Part(name, origin, array.dtype, array.shape, (shard,), array=array)
    return part if tensor is None else replace(part, tensor=tensor, placement=placement_of(tensor))
