"""PyTorch's DTensors: which part of the whole tensor this rank holds."""

import math
import sys
from typing import Any

from cudamem.io.strides import Box


def is_dtensor(value: object) -> bool:
    """Return whether `value` is a DTensor, without importing PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> tuple[Any, Box]:
    """Return a DTensor's local tensor, and the box of the whole that it is.

    It raises unless that part is one box of final values.
    """
    with sys.modules["torch"].no_grad():
        local, mesh = tensor.to_local(), tensor.device_mesh
    if mesh.get_coordinate() is None:  # this rank holds nothing
        return local.new_empty((0,) * max(tensor.ndim, 1)), (slice(0, 0),) * tensor.ndim
    ranges = [range(length) for length in tensor.shape]
    for mesh_axis, axis in _splits(tensor):
        # As torch.chunk: the last parts are the short ones, and may be empty.
        size = math.ceil(len(ranges[axis]) / mesh.size(mesh_axis))
        start = size * mesh.get_coordinate()[mesh_axis]
        ranges[axis] = ranges[axis][start : start + size]
    if (shape := tuple(map(len, ranges))) != tuple(local.shape) and (local.numel() or all(shape)):
        raise ValueError(
            f"this DTensor's local part has shape {tuple(local.shape)}, but its placements "
            f"{tensor.placements} give {shape}"
        )
    box = tuple(slice(part.start, part.start + len(part)) for part in ranges)
    return local if local.numel() else local.new_empty(shape), box


def _splits(tensor: Any) -> list[tuple[int, int]]:
    """Return each axis of the mesh that splits the tensor, and its axis, in the order they apply.

    FSDP2 shards what tensor parallelism has already split, although its axis of the mesh comes
    first. Its placement says so by a `split_factor`: the number of those parts.
    """
    splits: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise ValueError(
                f"this DTensor is placed as {placement!r}, so it has no part of its own to fill; "
                "redistribute it as Shard or Replicate"
            )
        axis, parts = placement.dim % tensor.ndim, int(getattr(placement, "split_factor", 1))
        position = 0
        while parts > 1 and position < len(splits):
            other, split_axis = splits[position]
            if split_axis == axis:
                size = tensor.device_mesh.size(other)
                if parts % size:
                    break
                parts //= size
            position += 1
        if parts > 1:
            raise ValueError(
                f"this DTensor's placements {tensor.placements} give each rank several separate "
                "parts; redistribute it as Shard or Replicate"
            )
        splits.insert(position, (mesh_axis, axis))
    return splits
