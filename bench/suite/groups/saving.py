"""Saving PyTorch state: how fast it reaches the disk, and what a background save costs training."""

import contextlib
import importlib.util
import mmap
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from suite import checks, driver
from suite.libraries.base import Library
from suite.model import GIB, MIB, Case, Cell, Role, Row, Settings, Target, WrongBytesError
from suite.programs.base import make_program
from suite.timing import function_timer, rates

_TENSORS = 128
_DISK_THREADS = 16
_DISK_WRITE = 8 * MIB
_OURS = "cudamem-torch"
_ASYNC_ROWS = ("save_async", "save_async_first", "save_async_no_room", "save_async_steps")

_State = dict[str, Any]
_Save = Callable[[_State, Path], None]


class _Round(NamedTuple):
    """One background save."""

    held_ms: float
    slowdown: float  # of the steps that ran until it was done


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    of_disk, of_peers = Target("speedup", 0.85, "limit"), Target("speedup", None)
    held = "training held up by a background save of 4 GiB"
    return [
        Row("save", "save 4 GiB in 128 tensors, durably", "GB/s", (of_disk, of_peers)),
        Row("save_async", held, "ms", (Target("speedup", 6),)),
        Row("save_async_first", f"{held}, the first time", "ms", (Target("speedup", 4),)),
        Row("save_async_no_room", f"{held}, on a full card", "ms", (Target("speedup", 1),)),
        Row("save_async_steps", "a step's time while it is written", "x", (Target("bound", 1.03),)),
    ]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield the cases, all of which belong to cudamem with PyTorch."""
    if library.name == _OURS:
        yield Case(("save",), partial(_durable, settings))
        others: dict[tuple[str, str, Role], _Save] = {
            (_OURS, "DCP Writer", "shown"): partial(_dcp_save, ours=True),
            ("torch", "save", "peer"): _torch_save,
            ("torch", f"DCP, {_DISK_THREADS} threads", "peer"): partial(_dcp_save, ours=False),
        }
        if importlib.util.find_spec("safetensors") is not None:
            others["safetensors", "", "peer"] = _safetensors_save
        for way, save in others.items():  # together they could outlast a case's time limit
            yield Case(("save",), partial(_once, way, save, settings), *way[1:])
        yield Case(_ASYNC_ROWS, partial(_tuned_dcp, settings), "DCP", "peer")
        yield Case(_ASYNC_ROWS, partial(_in_background, settings))  # last, since it installs


def _state(settings: Settings) -> _State:
    import torch

    shape = (settings.size(4 * GIB) // _TENSORS // 4096, 1024)
    layers = {f"layers.{n:03}": torch.rand(shape, device="cuda") for n in range(_TENSORS)}
    return {"model": layers, "step": 1}


def _check(path: Path, state: _State) -> None:
    """Read a sample back with NumPy. The tensors are equally wide, so they are in order."""
    tensors = list(state["model"].values())
    nbytes = sum(tensor.nbytes for tensor in tensors)
    stored = np.memmap(path, np.uint8, "r")[-nbytes:].view(np.float32).reshape(_TENSORS, -1)
    for values, tensor in list(zip(stored, tensors, strict=True))[::-31]:
        if not np.array_equal(values, tensor.cpu().numpy().ravel()):
            raise WrongBytesError(f"{path.name} does not hold the state as it was")


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _write_directly(nbytes: int, path: Path) -> None:
    """Write a file as fast as the disk takes it, from memory that is ready."""
    starts = iter(range(0, nbytes, _DISK_WRITE))

    def work() -> None:
        for start in starts:
            os.pwrite(descriptor, memoryview(aligned)[: nbytes - start], start)

    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    try:
        with mmap.mmap(-1, _DISK_WRITE, mmap.MAP_PRIVATE) as aligned:
            with contextlib.suppress(OSError):  # which gives the disk fewer, larger requests
                aligned.madvise(mmap.MADV_HUGEPAGE)
            aligned.write(checks.randomise(np.empty(_DISK_WRITE, np.uint8)))
            os.posix_fallocate(descriptor, 0, nbytes)
            with ThreadPoolExecutor(_DISK_THREADS) as threads:
                for done in [threads.submit(work) for _ in range(_DISK_THREADS)]:
                    done.result()
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _torch_save(state: _State, path: Path) -> None:
    import torch

    torch.save(state, path)
    _sync(path)


def _safetensors_save(state: _State, path: Path) -> None:
    from safetensors.torch import save_file

    save_file(state["model"], path)
    _sync(path)


def _dcp_save(state: _State, path: Path, *, ours: bool) -> None:
    import torch.distributed.checkpoint as dcp
    from cudamem.adapters.dcp import Writer

    warnings.filterwarnings("ignore", "torch.distributed is")
    writer = Writer(path) if ours else dcp.FileSystemWriter(path, thread_count=_DISK_THREADS)
    dcp.save(state, storage_writer=writer, no_dist=True)


def _durable(settings: Settings) -> Iterator[Cell]:
    import cudamem as cm

    state, nbytes, path = _state(settings), settings.size(4 * GIB), settings.scratch / "saved"
    ours, disk = [], []
    for turn in range(3):
        ours.append(function_timer(partial(cm.save, path, state))())
        if turn == 0:
            _check(path, state)
        _remove(path)
        disk.append(function_timer(partial(_write_directly, nbytes, path))())
        _remove(path)
    yield Cell("save", _OURS, "", "subject", rates(nbytes, ours))
    yield Cell("save", "write", f"O_DIRECT, {_DISK_THREADS} threads", "limit", rates(nbytes, disk))


def _once(way: tuple[str, str, Role], save: _Save, settings: Settings) -> Iterator[Cell]:
    import torch.distributed.checkpoint  # noqa: F401 (so that the import is not timed)

    path = settings.scratch / f"saved by {way[0]} {way[1]}"
    seconds = function_timer(partial(save, _state(settings), path))()
    _remove(path)
    yield Cell("save", *way, rates(settings.size(4 * GIB), [seconds]))


class _Training:
    """A transformer's training, which reads its loss after every round of steps."""

    def __init__(self) -> None:
        self.program = make_program("torch", "Transformer")
        self.round()

    def round(self) -> float:
        started = time.perf_counter()
        self.program.step(0)
        self.program.losses[-1].item()
        return time.perf_counter() - started

    def beside(self, start_save: Callable[[], Future[Any]]) -> _Round:
        alone = float(np.median([self.round() for _ in range(5)]))
        driver.drain()
        started = time.perf_counter()
        future = start_save()
        held = time.perf_counter() - started
        rounds = [self.round()]
        while not future.done():
            rounds.append(self.round())
        future.result()
        return _Round(held * 1e3, float(np.mean(rounds)) / alone)


def _cells(library: str, variant: str, role: Role, rounds: list[_Round]) -> Iterator[Cell]:
    first, *later = rounds
    yield Cell("save_async_first", library, variant, role, [first.held_ms])
    yield Cell("save_async", library, variant, role, [each.held_ms for each in later])
    yield Cell("save_async_steps", library, variant, role, [each.slowdown for each in later])


def _in_background(settings: Settings) -> Iterator[Cell]:
    import cudamem as cm
    import torch

    def measure(count: int) -> list[_Round]:
        rounds = []
        for turn in range(count):
            torch._foreach_neg_(list(state["model"].values()))  # so that an old snapshot is wrong
            rounds.append(training.beside(partial(cm.save_async, path, state)))
            if turn == count - 1:
                _check(path, state)
            _remove(path)
        return rounds

    state, training, path = _state(settings), _Training(), settings.scratch / "saved"
    cm.save(path, [1])  # which imports what saving needs
    yield from _cells(_OURS, "", "subject", measure(3))
    torch.cuda.empty_cache()
    training.round()
    free = torch.cuda.mem_get_info()[0]
    filler = torch.empty(free - settings.size(GIB), dtype=torch.uint8, device="cuda")
    yield Cell("save_async_no_room", _OURS, "", "subject", [each.held_ms for each in measure(3)])
    del filler
    cm.install("torch")
    training.round()
    yield from _cells(_OURS, "installed", "shown", measure(3))


def _tuned_dcp(settings: Settings) -> Iterator[Cell]:
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")
    state, training, path = _state(settings), _Training(), settings.scratch / "saved"
    writer = dcp.FileSystemWriter(path, thread_count=_DISK_THREADS, cache_staged_state_dict=True)
    rounds = []
    for _ in range(3):
        start = partial(dcp.async_save, state, storage_writer=writer, no_dist=True)
        rounds.append(training.beside(start))
        _remove(path)
    yield from _cells("torch", "DCP", "peer", rounds)
    yield Cell("save_async_no_room", "torch", "DCP", "peer", [each.held_ms for each in rounds[1:]])
