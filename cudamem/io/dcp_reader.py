"""A reader for torch.distributed.checkpoint that moves the bytes with cudamem."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, LoadPlan, LoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from cudamem.buffers.interop.tensors import is_dense, require_storage
from cudamem.buffers.items import dtype_name
from cudamem.io.arrays import native_dtype
from cudamem.io.casting import can_cast
from cudamem.io.formats import pytorch, zips
from cudamem.io.formats.files import File, Stored
from cudamem.io.reading import Read, read_all
from cudamem.io.targets import open_target
from cudamem.io.trees import blaming

_DEVICES = ("cpu", "cuda")


class _Piece(NamedTuple):
    """An item of the plan, and the part of a saved shard that it wants."""

    item: ReadItem
    file: File
    stored: Stored


class Reader(FileSystemReader):  # type: ignore[misc]
    """Reads the folder `path` for `torch.distributed.checkpoint.load`, as `FileSystemReader` does.

    Each rank reads only the bytes that it needs, straight into its tensors. Items that are not
    plain tensors, or that were saved with a transform, are left to the base class.
    """

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "torch.futures.Future[None]":
        """Load the items of `plan`. It is done on return."""
        by_file: dict[str, list[ReadItem]] = {}
        for item in plan.items:
            by_file.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        pieces, others = [], []
        for name, items in by_file.items():  # all are checked before any tensor is written
            with File(str(self.fs.concat_path(self.path, name))) as file:
                shards: dict[Any, Stored | None] = {}
                for item in items:
                    if item.storage_index not in shards:
                        shards[item.storage_index] = self._find_shard(file, item)
                    if (shard := shards[item.storage_index]) is None:
                        others.append(item)
                    else:
                        pieces.append(_Piece(item, file, _narrowed(file, shard, item)))
        # A planner of its own may count on each tensor being committed before the next is resolved.
        together = all(
            getattr(type(planner), method) is getattr(DefaultLoadPlanner, method)
            for method in ("resolve_tensor", "commit_tensor")
        )
        for batch in [pieces] if together else ([piece] for piece in pieces):
            _load(batch, planner)
        return super().read_data(replace(plan, items=others), planner)

    def _find_shard(self, file: File, item: ReadItem) -> Stored | None:
        """Return the tensor that `item` takes a part of, or None if only PyTorch can read it."""
        where = self.storage_data[item.storage_index]
        file.require(where.offset + where.length, repr(item.storage_index.fqn))
        if item.type == LoadItemType.BYTE_IO or getattr(where, "transform_descriptors", None):
            return None
        if file.peek(where.offset, len(zips.MAGICS[0])) != zips.MAGICS[0]:
            return None
        archive = zips.Archive(file, where.offset, where.length)
        try:
            saved = pytorch.Tensors(file, archive)
            return saved.tensor("") if saved.is_one_tensor else None
        except ValueError:  # the base class will read it, or say why it cannot
            return None


def _narrowed(file: File, shard: Stored, item: ReadItem) -> Stored:
    starts, lengths = item.storage_offsets, item.lengths
    box = tuple(slice(start, start + n) for start, n in zip(starts, lengths, strict=True))
    if len(box) != len(shard.shape) or not all(
        0 <= part.start <= part.stop <= n for part, n in zip(box, shard.shape, strict=True)
    ):
        raise file.error(
            f"a shard of {item.storage_index.fqn!r} has shape {shard.shape}, which does not "
            f"hold the {tuple(lengths)} items at {tuple(starts)} that the metadata promises"
        )
    return shard.sliced(box)


def _load(pieces: list[_Piece], planner: LoadPlanner) -> None:
    tensors = [planner.resolve_tensor(piece.item).detach() for piece in pieces]
    reads: dict[object, Read] = {}
    left = []
    for (item, file, stored), tensor in zip(pieces, tensors, strict=True):
        if tuple(tensor.shape) != stored.shape:
            raise ValueError(
                f"{item.dest_index.fqn!r} has shape {tuple(tensor.shape)} where {file.path} has "
                f"{stored.shape}"
            )
        if (target := _target(tensor, stored)) is None:
            if tensor.device.type in _DEVICES and is_dense(tensor):
                with blaming(repr(item.dest_index.fqn)):
                    require_storage(tensor)  # `copy_` would crash
            left.append((tensor, file, stored))
        else:  # of tied weights, the last is read
            place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
            reads[place] = Read(file, stored, target)
    read_all(reads.values())
    for tensor, file, stored in left:
        tensor.copy_(_on_host(file, stored))
    for piece, tensor in zip(pieces, tensors, strict=True):
        planner.commit_tensor(piece.item, tensor)


def _target(tensor: torch.Tensor, stored: Stored) -> Any:
    """Return a tensor's memory, or None if it takes `copy_` to put these values there."""
    if type(tensor) is not torch.Tensor or tensor.device.type not in _DEVICES:
        return None
    try:
        target = open_target(tensor, None).array
    except (TypeError, ValueError, BufferError):
        return None
    fits = stored.dtype == target.dtype or (can_cast(stored.dtype) and can_cast(target.dtype))
    return target if fits else None


def _on_host(file: File, stored: Stored) -> torch.Tensor:
    dtype = native_dtype(stored.dtype)
    tensor = torch.empty(stored.shape, dtype=getattr(torch, dtype_name(dtype)), device="cpu")
    memory = tensor.reshape(-1).view(torch.uint8).numpy()
    read_all([Read(file, stored, np.ndarray(stored.shape, dtype, memory))])
    return tensor
