"""save and save_async: from arrays to a .npy or safetensors file."""

import os
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial

from cudamem.io.atomic import write_atomically
from cudamem.io.background import await_saves, start_save
from cudamem.io.contents import Contents
from cudamem.io.paths import PathLike, absolute
from cudamem.io.trees import is_container
from cudamem.io.writing import write_arrays
from cudamem.runtime.suffixes import promised_format


def save(path: PathLike, tree: object, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write one array as .npy, or a dict of them or any nested state as safetensors.

    A tree is dicts, lists and tuples of arrays, numbers, text, bytes and None. Arrays are cudamem
    buffers, other libraries' GPU arrays, or host arrays. `path` may end in anything but the suffix
    of another format, such as .npz or .pt. `metadata` is text for a safetensors header.
    The file is replaced atomically, and is on the disk on return.
    """
    path = _suitable(absolute(path), tree)
    contents = Contents(tree, metadata)
    await_saves(path)
    write_atomically(path, partial(write_arrays, contents.arrays))


def save_async(
    path: PathLike, tree: object, *, metadata: Mapping[str, str] | None = None
) -> Future[None]:
    """Like `save`, but return as soon as the values have been copied, and write in the background.

    The future is done when the file is on the disk. A tree that cannot be stored raises here, and
    a failure to write raises from the future. Saves finish in call order, and exit waits for them.
    """
    path = _suitable(absolute(path), tree)
    return start_save(path, Contents(tree, metadata))


def _suitable(path: str, tree: object) -> str:
    written = "safetensors" if is_container(tree) else "npy"
    for name in (path, os.path.realpath(path)):
        if (promised := promised_format(name)) not in (None, written):
            raise ValueError(
                f"{name}: the name promises a .{promised} file, but save writes one array as .npy "
                f"and a dict as safetensors; end the name in .{written}"
            )
    return path
