"""load: from files to the GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

from cudamem.buffers.device import DeviceBuffer, asbuffer
from cudamem.buffers.files import read_file, read_mapped
from cudamem.buffers.interop.tensors import untracked
from cudamem.buffers.items import is_native
from cudamem.driver.errors import OutOfMemoryError
from cudamem.io.arrays import native_dtype
from cudamem.io.formats.catalog import Catalog
from cudamem.io.formats.files import File, Stored, read_as, type_name
from cudamem.io.outputs import Output, OutputName, Upload
from cudamem.io.paths import PathLike, absolute
from cudamem.io.trees import blaming
from cudamem.memory.pool import MemPool

if TYPE_CHECKING:
    from cudamem.runtime.device import _DeviceLike
    from cudamem.runtime.stream import Stream, _StreamLike

_COMPARED_BYTES = 2**20

# The key None is the one array of a .npy file.
_Places: TypeAlias = dict[str | None, tuple[File, Stored]]
_Buffers: TypeAlias = dict[str | None, DeviceBuffer]
_Progress: TypeAlias = Callable[[int], object] | None


def load(
    path: PathLike,
    *,
    names: str | Iterable[str] | None = None,
    out: Any = None,
    output: OutputName = "cudamem",
    progress: bool = False,
    device: _DeviceLike = None,
    pool: MemPool | None = None,
    stream: _StreamLike | None = None,
) -> Any:
    """Read a .npy file as one GPU array, or safetensors as a dict of them. It is done on return.

    `path` is a file, a folder of safetensors files, or their index. `names` chooses tensors.
    `out` is a GPU array to fill, or a dict of them whose keys are the default `names`; it is
    checked before anything is written, and its arrays are the ones returned. Other arrays are
    new ones of the library `output`: "cudamem", "torch", "cupy" or "jax".
    `progress` shows a tqdm bar.
    """
    with Catalog(absolute(path)) as catalog:
        if catalog.array is None:
            if out is not None and not isinstance(out, Mapping):
                raise TypeError(f"{catalog.path} holds named tensors, so out must be a dict")
            given = dict(out or {})
            chosen = _choose(catalog, names, out)
            buffers = {name: _target(name, given[name], stream) for name in chosen if name in given}
            places = _locate(catalog, chosen, buffers)
        elif names is not None or isinstance(out, Mapping):
            raise TypeError(
                f"{catalog.path} holds one array with no name, so it takes neither names nor a dict"
            )
        else:
            given = {} if out is None else {None: out}
            buffers = {name: _target(name, array, stream) for name, array in given.items()}
            chosen, places = [None], {None: catalog.array}
        _check_targets(places, buffers)
        if buffers and device is None and pool is None and stream is None:
            device = next(iter(buffers.values())).device  # so as to open no context elsewhere
        library = Output(output, stream, device, pool)
        wanted = {name: places[name][1] for name in places if name not in given}
        for dtype in {stored.dtype for stored in wanted.values()}:
            library.check(native_dtype(dtype))
        arrays = given | _fill(places, buffers, wanted, library, progress)
    if catalog.array is not None:
        return arrays[None]
    return out if out is not None and names is None else {name: arrays[name] for name in chosen}


def _choose(
    catalog: Catalog, names: str | Iterable[str] | None, out: Mapping[str, Any] | None
) -> list[str | None]:
    if names is None:
        names = catalog.names() if out is None else out
    chosen: list[str | None] = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in chosen:
        if not isinstance(name, str):
            raise TypeError(f"the name of a tensor must be a str, not {name!r}")
    return chosen


def _label(name: str | None) -> str:
    return "out" if name is None else f"out[{name!r}]"


def _target(name: str | None, array: object, stream: _StreamLike | None) -> DeviceBuffer:
    with blaming(_label(name)):
        buf = asbuffer(untracked(array), stream=stream)
        if buf.readonly:
            raise ValueError("it is read-only")
    return buf


def _locate(catalog: Catalog, names: list[str | None], buffers: _Buffers) -> _Places:
    """Find each tensor. Of tied weights, which are one array under several names, one will do."""
    places: _Places = {}
    for name in names:
        if name is not None and name in catalog.shard_of:
            places[name] = catalog.tensor(name)
    filled = {_span(buf) for name, buf in buffers.items() if name in places and buf.nbytes}
    for name in names:
        if name not in places and not (name in buffers and _span(buffers[name]) in filled):
            close = get_close_matches(str(name), catalog.shard_of, 1)
            advice = f"; did you mean {close[0]!r}?" if close else ""
            raise KeyError(f"{catalog.path} has no tensor {name!r}{advice}")
    return places


def _span(buf: DeviceBuffer) -> tuple[int, int]:
    return buf.ptr, buf.ptr + buf.nbytes


def _check_targets(places: _Places, buffers: _Buffers) -> None:
    """Raise unless each given buffer suits its array. Of tied ones, only the last stays to read."""
    spans: dict[tuple[int, int], str | None] = {}
    tied = []
    for name, buf in buffers.items():
        if name not in places:
            continue
        file, stored = places[name]
        dtype = read_as(stored.dtype, buf.dtype)
        if dtype is None:
            raise TypeError(
                f"{_label(name)} is {buf.dtype}, but {file.path} has {type_name(stored.dtype)}; "
                "nothing is cast"
            )
        if buf.shape != stored.shape:
            raise ValueError(
                f"{_label(name)} has shape {buf.shape}, but {file.path} has {stored.shape}"
            )
        places[name] = file, stored._replace(dtype=dtype)
        if buf.nbytes:
            span = _span(buf)
            if span in spans:
                tied.append((spans[span], name))
            spans[span] = name
    for low, high in pairwise(sorted(spans)):
        if high[0] < low[1]:
            raise ValueError(f"{_label(spans[low])} and {_label(spans[high])} overlap in memory")
    for first, second in tied:
        if not _same_bytes(*places.pop(first), *places[second]):
            raise ValueError(
                f"{_label(first)} and {_label(second)} are the same memory, but their tensors in "
                f"{places[second][0].path} differ; untie them, or leave one out"
            )


def _same_bytes(file: File, stored: Stored, other_file: File, other: Stored) -> bool:
    with file.opened(), other_file.opened():
        for start in range(0, stored.nbytes, _COMPARED_BYTES):
            count = min(_COMPARED_BYTES, stored.nbytes - start)
            piece = file.read(stored.offset + start, count, "a tied tensor")
            if piece != other_file.read(other.offset + start, count, "a tied tensor"):
                return False
    return True


@contextmanager
def _bar(wanted: bool, places: _Places) -> Iterator[_Progress]:
    if not wanted:
        yield None
        return
    try:
        tqdm = import_module("tqdm.auto").tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install tqdm", name="tqdm") from error
    total = sum(stored.nbytes for _, stored in places.values())
    with tqdm(total=total, desc="Loading", unit="B", unit_scale=True) as bar:
        yield bar.update


def _fill(
    places: _Places,
    buffers: _Buffers,
    wanted: dict[str | None, Stored],
    library: Output,
    progress: bool,
) -> dict[str | None, Any]:
    """Read into the given `buffers` and into new arrays for `wanted`, which are returned."""
    made: _Buffers = {}
    arrays: dict[str | None, Any] = {}
    uploads: dict[str | None, Upload] = {}
    try:
        with _bar(progress, places) as advance:
            if len(wanted) > 1 and not library.allocates:
                total = sum(stored.nbytes for stored in wanted.values())
                _grow_once(library.pool(), total, library.stream())
            for name, (dtype, shape, *_) in wanted.items():
                stream = library.stream()
                if library.allocates:
                    arrays[name], address = library.empty(shape, native_dtype(dtype), stream)
                    made[name] = DeviceBuffer.from_ptr(address, shape, dtype, stream=stream)
                else:
                    new = partial(DeviceBuffer, shape, dtype, stream=stream)
                    uploads[name] = Upload(new, library.pool())
                    made[name] = uploads[name].buf
            _read(places, buffers | made, advance)
        return arrays | {name: library.deliver(upload) for name, upload in uploads.items()}
    except BaseException:  # whose traceback would keep a whole model on the GPU
        for buf in made.values():
            buf.close()
        arrays.clear()
        raise


def _grow_once(pool: MemPool, nbytes: int, stream: Stream) -> None:
    """Have a new pool map its pages in one step, which lets it use fewer and larger ones.

    A pool with holes is left alone: to make one large block it would map its idle pages again.
    """
    plain = pool.backing == "pages" and not pool.debug and pool.release_threshold is None
    if plain and not pool.stats().reserved_current:
        with suppress(OutOfMemoryError):  # the tensor that does not fit will say so
            pool.allocate(nbytes, stream).close()


def _read(places: _Places, buffers: _Buffers, advance: _Progress) -> None:
    passes: dict[tuple[File, Any], list[tuple[int, DeviceBuffer]]] = {}
    for name, (file, stored) in places.items():
        buf = buffers[name]
        if stored.fortran:
            read_mapped(file.path, file.map(stored), buf)
            file.require_uncut(stored)
            if advance is not None:
                advance(buf.nbytes)
        elif buf.nbytes:
            foreign_order = None if is_native(stored.dtype) else stored.dtype
            passes.setdefault((file, foreign_order), []).append((stored.offset, buf))
    for (file, foreign_order), extents in passes.items():
        extents.sort(key=lambda extent: extent[0])
        with file.opened():
            read_file(file.path, file.descriptor, extents, stored=foreign_order, progress=advance)
