"""load: from a file or a folder of them to arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cudamem.buffers.device import DeviceBuffer
from cudamem.io.background import await_saves
from cudamem.io.casting import Cast, for_target, new_dtype, parse_cast
from cudamem.io.formats.catalog import Catalog
from cudamem.io.gpu_views import GpuView
from cudamem.io.matching import Match, match
from cudamem.io.new_arrays import NewArrays, Wanted
from cudamem.io.outputs import Output, OutputName
from cudamem.io.paths import PathLike, absolute
from cudamem.io.reading import Progress, Read, require_intact
from cudamem.io.targets import without_repeats
from cudamem.io.trees import TreePath, blaming, label
from cudamem.memory.pool import MemPool

if TYPE_CHECKING:
    from cudamem.runtime.device import Device, _DeviceLike
    from cudamem.runtime.stream import _StreamLike


def load(
    path: PathLike,
    *,
    names: str | int | Iterable[str | int] | None = None,
    out: Any = None,
    dtype: Any = None,
    output: OutputName = "cudamem",
    progress: bool = False,
    device: _DeviceLike = None,
    pool: MemPool | None = None,
    stream: _StreamLike | None = None,
) -> Any:
    """Read one array, a dict of them or a nested tree from a file. It is done on return.

    `path` is a .npy, .npz, safetensors or torch.save file, a folder of shards, or their index.
    `names` chooses keys of the outermost dict. `out` has the same form as what is stored, and its
    keys are the default `names`. Its arrays are checked, then filled in place and returned.
    Other arrays are new ones of the library `output`: "cudamem", "torch", "cupy" or "jax". They are
    on the GPU, except those of a nested tree that were saved from the host.
    `dtype` casts floating-point arrays: to one type or, if it is "out", to the types in `out`.
    `progress` shows a tqdm bar.
    """
    cast = parse_cast(dtype, out is not None)
    path = absolute(path)
    await_saves(path)
    with Catalog(path) as catalog:
        matched = match(catalog, names, out, stream)
        reads = without_repeats(_reads_in_place(matched, cast))
        if device is None and pool is None and stream is None:
            device = _device_of(matched)  # so as to open no context elsewhere
        new = NewArrays(_wanted(matched, cast), output, Output(output, stream, device, pool))
        if reads:
            require_intact(place.stored for place in matched.places.values())
        with _bar(progress, new.nbytes + sum(read.target.nbytes for read in reads)) as advance:
            return matched.assemble(new.read(reads, advance))


def _reads_in_place(matched: Match, cast: Cast) -> dict[TreePath, Read]:
    reads = {}
    for path, (array, shape, box) in matched.targets.items():
        file, stored, *_ = matched.places[path]
        with blaming(f"out{label(path)}"):
            stored = for_target(file, stored, array.dtype, cast)
            if shape != stored.shape:
                raise ValueError(f"it has shape {shape}, but {file.path} has {stored.shape}")
        reads[path] = Read(file, stored if box is None else stored.sliced(box), array)
    return reads


def _wanted(matched: Match, cast: Cast) -> dict[TreePath, Wanted]:
    wanted = {}
    for path, (file, stored, kind, order) in matched.places.items():
        if path not in matched.targets:
            try:
                dtype = new_dtype(stored.dtype, None if kind == "scalar" else cast)
            except TypeError as error:
                raise TypeError(f"{file.path}{label(path)}: {error}") from None
            wanted[path] = Wanted(file, stored, dtype, kind, order, None if stored.nbytes else path)
    return wanted


def _device_of(matched: Match) -> Device | None:
    for array, *_ in matched.targets.values():
        if isinstance(array, (DeviceBuffer, GpuView)):
            return (array.memory if isinstance(array, GpuView) else array).device
    return None


@contextmanager
def _bar(wanted: bool, total: int) -> Iterator[Progress]:
    if not wanted:
        yield None
        return
    try:
        tqdm = import_module("tqdm.auto").tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install tqdm", name="tqdm") from error
    with tqdm(total=total, desc="Loading", unit="B", unit_scale=True) as bar:
        yield bar.update
