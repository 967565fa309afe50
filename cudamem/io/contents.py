"""What a save puts in its file: a header, and then the arrays that it describes."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.interop.tensors import is_tensor, plain, resolved
from cudamem.io import trees
from cudamem.io.aliases import Placement, store_once
from cudamem.io.arrays import borrow_bytes, host_view, native_dtype, on_gpu
from cudamem.io.formats import npy, safetensors
from cudamem.io.gpu_views import Array, GpuView, open_gpu_array, strided
from cudamem.io.shards import is_dtensor, local_part
from cudamem.io.strides import bounds
from cudamem.io.trees import Kind, Reference, TreePath, blaming, label


def _tensor_view(tensor: Any) -> GpuView:
    """DLPack takes three times as long, to order one stream. A `ReadAccess` follows them all."""
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise RuntimeError("saving cannot be captured in a graph")
    dtype = native_dtype(str(tensor.dtype).removeprefix("torch."))
    shape, strides = tuple(tensor.shape), tuple([n * dtype.itemsize for n in tensor.stride()])
    _, nbytes = bounds(shape, strides, dtype.itemsize)
    memory = borrow_bytes(tensor.data_ptr(), nbytes, tensor, tensor.get_device())
    return GpuView(memory, dtype, shape, strides, 0)


def readable(source: Any) -> Array:
    """Return a view of any library's array, or raise TypeError or ValueError."""
    source = resolved(source)
    if is_tensor(source) and source.is_cuda:
        return _tensor_view(plain(source))
    if on_gpu(source):
        return strided(open_gpu_array(source))
    array = host_view(source)
    if array is None:
        raise TypeError(f"{type(source).__name__} is not an array; np.asarray makes one")
    native_dtype(array.dtype)
    return array


def _whole(tensor: Any) -> Any:
    local, _ = local_part(tensor)
    if local.shape != tensor.shape:
        raise ValueError(
            "this rank holds only a part of this DTensor; save it with "
            "torch.distributed.checkpoint and cudamem.adapters.dcp.Writer, or call full_tensor()"
        )
    return local


def _kind(source: object, array: Array) -> Kind:
    if isinstance(array, GpuView):
        return "gpu"
    if isinstance(source, np.generic):
        return "scalar"
    if isinstance(source, (bytes, bytearray)):
        return "bytes"
    return "torch" if is_tensor(source) else "numpy"


def _is_flat(tree: object) -> bool:
    return isinstance(tree, Mapping) and not any(
        not isinstance(key, str)
        or isinstance(value, bytes)
        or trees.is_container(value)
        or trees.is_plain(value)
        for key, value in tree.items()
    )


class Contents:
    """The bytes of a file, as `arrays` to lay end to end. It raises if `tree` cannot be stored."""

    def __init__(self, tree: object, metadata: Mapping[str, str] | None) -> None:
        self.libraries: set[str] = set()
        """The packages whose GPU arrays the tree has."""
        if trees.is_container(tree):
            notes = safetensors.checked_metadata(metadata)
            found: dict[TreePath, tuple[Array, Kind]] = {}
            skeleton = trees.map_leaves(tree, lambda path, leaf: self._visit(path, leaf, found))
            if _is_flat(tree):
                tensors = {str(path[0]): array for path, (array, _) in found.items()}
            else:
                tensors, places = store_once({path: array for path, (array, _) in found.items()})
                record = trees.encode(trees.map_leaves(skeleton, _referring(found, places)))
                notes = {**(notes or {}), trees.METADATA_KEY: record}
            layouts = {
                name: (native_dtype(each.dtype), each.shape) for name, each in tensors.items()
            }
            header, order = safetensors.make_header(layouts, notes)
            arrays = [tensors[name] for name in order]
        elif metadata is not None:
            raise TypeError("a .npy file has no metadata; save a dict, which gives safetensors")
        else:
            arrays = [self._open(tree)]
            header = npy.make_header(native_dtype(arrays[0].dtype), arrays[0].shape)
        self.arrays: list[Array] = [np.frombuffer(header, np.uint8), *arrays]

    def _open(self, source: Any) -> Array:
        array = readable(_whole(source) if is_dtensor(source) else source)
        if isinstance(array, GpuView) and not isinstance(source, DeviceBuffer):
            package = type(source).__module__.partition(".")[0]
            self.libraries.add("torch" if is_tensor(source) else package)
        return array

    def _visit(self, path: TreePath, leaf: Any, found: dict[TreePath, tuple[Array, Kind]]) -> Any:
        if trees.is_plain(leaf):
            return leaf
        try:
            array = self._open(leaf)
            safetensors.dtype_code(native_dtype(array.dtype))
        except (TypeError, ValueError):
            with blaming(f"tree{label(path)}"):  # only now, since training waits for this loop
                raise
        found[path] = array, _kind(leaf, array)
        return None


def _referring(
    found: dict[TreePath, tuple[Array, Kind]], places: dict[TreePath, Placement]
) -> Callable[[TreePath, Any], Any]:
    def refer(path: TreePath, leaf: Any) -> Any:
        if path not in found:
            return leaf
        tensor, order, view = places[path]
        return Reference(tensor, found[path][1], order, view)

    return refer
