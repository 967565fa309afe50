"""save: from the GPU to .npy or safetensors files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from itertools import chain

from cudamem.buffers.device import asbuffer
from cudamem.buffers.interop.tensors import resolved
from cudamem.io.arrays import host_view, native_dtype, on_gpu
from cudamem.io.atomic import write_atomically
from cudamem.io.contents import Array, contents
from cudamem.io.formats import npy, safetensors
from cudamem.io.paths import PathLike, absolute
from cudamem.io.trees import blaming
from cudamem.runtime.suffixes import promised_format


def save(
    path: PathLike, buffer_or_dict: object, *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write one array as .npy, or a dict of them as safetensors.

    `path` may end in anything but the suffix of another format, such as .npz or .pt.
    Arrays are cudamem buffers, other libraries' GPU arrays, or host arrays. `metadata` is text for
    a safetensors header. The file is replaced atomically, and is on the disk on return.
    """
    path = absolute(path)
    _require_suitable_name(path, "safetensors" if isinstance(buffer_or_dict, Mapping) else "npy")
    if isinstance(buffer_or_dict, Mapping):
        named = {}
        for name, source in buffer_or_dict.items():
            with blaming(f"tensor {name!r}"):
                named[name] = _readable(source)
        layouts = {name: (native_dtype(array.dtype), array.shape) for name, array in named.items()}
        header, order = safetensors.make_header(layouts, metadata)
        arrays = [named[name] for name in order]
    elif metadata is not None:
        raise TypeError("a .npy file has no metadata; save a dict, which gives safetensors")
    else:
        arrays = [_readable(buffer_or_dict)]
        header = npy.make_header(native_dtype(arrays[0].dtype), arrays[0].shape)
    with closing(contents(arrays)) as pieces:
        write_atomically(path, chain([memoryview(header)], pieces))


def _require_suitable_name(path: str, written: str) -> None:
    for name in (path, os.path.realpath(path)):
        if (promised := promised_format(name)) not in (None, written):
            raise ValueError(
                f"{name}: the name promises a .{promised} file, but save writes one array as .npy "
                f"and a dict as safetensors; end the name in .{written}"
            )


def _readable(source: object) -> Array:
    source = resolved(source)
    if on_gpu(source):
        return asbuffer(source)
    array = host_view(source)
    if array is None:
        raise TypeError(f"{type(source).__name__} is not an array; np.asarray makes one")
    native_dtype(array.dtype)
    return array
