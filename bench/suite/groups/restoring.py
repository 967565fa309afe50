"""Checkpoints to PyTorch tensors: from the disk, with a cast, from torch.save's files, and sharded.

cudamem and its peers take turns in one process, on the same files.
"""

import contextlib
import importlib.util
import mmap
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from suite import checks, driver, files
from suite.libraries.base import Library
from suite.model import GIB, MIB, Case, Cell, Role, Row, Settings, Target, WrongBytesError
from suite.timing import function_timer, rates

_NAMES = [f"layers.{index:03}.weight" for index in range(128)]
_DISK_THREADS = 16
_DISK_READ = 8 * MIB
_ROUNDS = 3  # for cudamem and the limits. A peer, which takes seconds, gets one

_Tensors = dict[str, Any]


@dataclass(frozen=True)
class _Way:
    library: str
    role: Role
    path: Path
    load: Callable[[], _Tensors | None]
    variant: str = ""


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    of_peers = Target("speedup", None)
    of_disk, of_plain = Target("speedup", 0.85, "limit"), Target("speedup", None, "limit")
    return [
        Row("restore_cold", "load 4 GiB in 128 tensors, cold", "GB/s", (of_disk, of_peers)),
        Row("restore_pt", "load 4 GiB that torch.save wrote", "GB/s", (of_peers,)),
        Row("restore_cast", "load 2 GiB of float32 as bfloat16", "GB/s", (of_peers, of_plain)),
        Row("restore_dcp", "load a distributed checkpoint of 2 GiB in place", "GB/s", (of_peers,)),
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield the cases, all of which belong to cudamem with PyTorch."""
    if library.name == "cudamem-torch":
        # A case of its own, so that writing does not count toward another's timeout.
        yield Case(("restore_cold", "restore_pt"), partial(_write_files, settings))
        for row, measure in zip(rows(settings), (_cold, _pickled, _cast, _sharded), strict=True):
            yield Case((row.name,), partial(measure, row.name, settings))


def _read_directly(path: Path) -> None:
    """Read a file as fast as the disk gives it, and do nothing with the bytes."""
    starts = iter(range(0, path.stat().st_size, _DISK_READ))

    def work() -> None:
        with mmap.mmap(-1, _DISK_READ, mmap.MAP_PRIVATE) as aligned:
            with contextlib.suppress(OSError):  # which gives the disk fewer, larger requests
                aligned.madvise(mmap.MADV_HUGEPAGE)
            for start in starts:
                os.preadv(descriptor, [aligned], start)

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        with ThreadPoolExecutor(_DISK_THREADS) as threads:
            for done in [threads.submit(work) for _ in range(_DISK_THREADS)]:
                done.result()
    finally:
        os.close(descriptor)


def _ours(path: Path, **options: Any) -> _Way:
    import cudamem as cm

    return _Way("cudamem-torch", "subject", path, partial(cm.load, path, output="torch", **options))


def _torch_load(path: Path) -> list[_Way]:
    import torch

    load = partial(torch.load, path, "cuda", weights_only=True)
    mapped = _Way("torch", "extra", path, partial(load, mmap=True), "mmap")
    return [_Way("torch", "peer", path, load), mapped]


def _safetensors(path: Path, finish: Callable[[Any], Any] = lambda tensor: tensor) -> list[_Way]:
    if importlib.util.find_spec("safetensors") is None:
        return []
    from safetensors.torch import load_file

    def load() -> _Tensors:
        return {name: finish(tensor) for name, tensor in load_file(path, "cuda:0").items()}

    return [_Way("safetensors", "peer", path, load)]


def _checkpoint(settings: Settings, nbytes: int, code: str = "BF16") -> Path:
    path = settings.scratch / f"restore-{code}-{nbytes}.safetensors"
    return files.safetensors(path, _NAMES, settings.size(nbytes), code)


def _pickled_copy(source: Path) -> Path:
    import torch

    path = source.with_suffix(".pt")
    if not path.exists():
        torch.save(_ours(source).load(), path)  # what is loaded from it is compared with `source`
    return path


def _write_files(settings: Settings) -> list[Cell]:
    source = _checkpoint(settings, 4 * GIB)
    for path in (_pickled_copy(source), source):
        files.evict(path)  # which waits for the disk
    return []


def _same_bytes(source: Path, nbytes: int) -> Callable[[_Tensors], None]:
    def check(tensors: _Tensors) -> None:
        addresses = [tensors[name].data_ptr() for name in _NAMES]
        checks.expect_device_parts(addresses, files.tail(source, nbytes))

    return check


def _cache(path: Path) -> bool:
    for file in path.glob("*.distcp") if path.is_dir() else [path]:
        if files.cached_share(file) < 1:
            files.read_through(file)
    return True


def _take_turns(
    row: str,
    ways: list[_Way],
    nbytes: int,
    check: Callable[[_Tensors], None],
    prepare: Callable[[Path], bool] = _cache,
) -> Iterator[Cell]:
    """Time each way after `prepare`, into memory that PyTorch has cached and that was poisoned."""
    seconds: dict[_Way, list[float]] = {way: [] for way in ways}

    def run(way: _Way, checked: bool) -> float:
        results = []
        elapsed = function_timer(lambda: (results.append(way.load()), driver.drain()))()
        if results[0] and checked and way.role != "limit":
            check(results[0])
        for tensor in (results[0] or {}).values():
            checks.poison_device(tensor.data_ptr(), tensor.nbytes)
        return elapsed

    run(ways[0], checked=False)
    for turn in range(_ROUNDS):
        for way in ways:
            if (turn == 0 or way.role in ("subject", "limit")) and prepare(way.path):
                seconds[way].append(run(way, checked=turn == 0))
    for way, samples in seconds.items():
        note = "" if samples else "could not be made cold"
        yield Cell(row, way.library, way.variant, way.role, rates(nbytes, samples), note)


def _cold(row: str, settings: Settings) -> Iterator[Cell]:
    path, nbytes = _checkpoint(settings, 4 * GIB), settings.size(4 * GIB)
    variant = f"O_DIRECT, {_DISK_THREADS} threads"
    disk = _Way("read", "limit", path, partial(_read_directly, path), variant)
    ways = [_ours(path), disk, *_safetensors(path), _torch_load(_pickled_copy(path))[0]]
    return _take_turns(row, ways, nbytes, _same_bytes(path, nbytes), files.evict)


def _pickled(row: str, settings: Settings) -> Iterator[Cell]:
    nbytes = settings.size(4 * GIB)
    source = _checkpoint(settings, 4 * GIB)
    with files.short_lived(source), files.short_lived(_pickled_copy(source)) as path:
        ways = [_ours(path), *_torch_load(path)]
        yield from _take_turns(row, ways, nbytes, _same_bytes(source, nbytes))


def _cast(row: str, settings: Settings) -> Iterator[Cell]:
    import torch

    def check(tensors: _Tensors) -> None:
        stored = files.tail(path, nbytes).view(np.float32).reshape(len(_NAMES), -1)
        for name, values in list(zip(_NAMES, stored, strict=True))[::9]:
            got, expected = tensors[name].cpu().flatten(), torch.tensor(values).bfloat16()
            if not ((got == expected) | (got.isnan() & expected.isnan())).all():
                raise WrongBytesError(f"{name} is not rounded as PyTorch rounds it")

    nbytes = settings.size(2 * GIB)
    with files.short_lived(_checkpoint(settings, 2 * GIB, "F32")) as path:
        plain = _Way("cudamem-torch", "limit", path, _ours(path).load, "no cast")
        peers = _safetensors(path, torch.Tensor.bfloat16)
        yield from _take_turns(row, [_ours(path, dtype="bfloat16"), plain, *peers], nbytes, check)


def _sharded(row: str, settings: Settings) -> Iterator[Cell]:
    import torch.distributed.checkpoint as dcp
    from cudamem.adapters.dcp import Reader

    def load(reader: Any) -> _Tensors:
        dcp.load(state, storage_reader=reader(folder), no_dist=True)
        return state

    warnings.filterwarnings("ignore", "torch.distributed is")
    nbytes = settings.size(2 * GIB)
    with (
        files.short_lived(_checkpoint(settings, 2 * GIB)) as source,
        tempfile.TemporaryDirectory(dir=settings.scratch) as name,
    ):
        folder = Path(name)
        state = _ours(source).load()
        writer = dcp.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
        dcp.save(state, storage_writer=writer, no_dist=True)
        ways = [
            _Way("cudamem-torch", "subject", folder, partial(load, Reader)),
            _Way("torch", "peer", folder, partial(load, dcp.FileSystemReader)),
        ]
        yield from _take_turns(row, ways, nbytes, _same_bytes(source, nbytes))
