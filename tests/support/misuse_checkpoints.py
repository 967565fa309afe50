"""Misuses the calls that need PyTorch, as misuse.py does the others."""

import contextlib
import logging
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import cudamem as cm
from cudamem.adapters.dcp import Reader, Writer
from support import misuse
from support.api_calls import Call, N, World, function_call
from support.one_rank import one_rank

PACKAGE = os.path.dirname(cm.__file__)


def _through_pytorch(function: Callable[[], object]) -> None:
    """Only what is raised in or under our code is ours to judge."""
    try:
        with one_rank():
            function()
    except pickle.PicklingError:  # for a value that no checkpoint can hold
        raise misuse.Deliberate from None
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_code.co_filename.startswith(PACKAGE) for frame, _ in frames):
            raise
        raise misuse.Deliberate from None


def save(state: Any, folder: Any) -> None:
    _through_pytorch(lambda: dcp.save(state, storage_writer=Writer(folder)))


def async_save(state: Any, folder: Any) -> None:
    _through_pytorch(lambda: dcp.async_save(state, storage_writer=Writer(folder)).result(60))


def load(state: Any, folder: Any) -> None:
    _through_pytorch(lambda: dcp.load(state, storage_reader=Reader(folder)))


def _state(w: World, make: Callable[[], torch.Tensor] = lambda: torch.ones(N)) -> dict[str, Any]:
    """One tensor has a download queued, so that a call must wait for the driver."""
    pinned = w.own(cm.PinnedHostBuffer.zeros(N))
    w.buffer().copy_to_async(pinned)
    return {"x": make(), "more": {"y": torch.from_numpy(pinned.numpy()), "step": 1}}


def _freed() -> torch.Tensor:
    tensor = torch.ones(N)
    tensor.untyped_storage().resize_(0)  # as FSDP does
    return tensor


CALLS = [
    function_call(save, state=_state, folder="run"),
    function_call(async_save, state=_state, folder="run"),
    function_call(load, state=_state, folder="stock"),
    function_call(cm.load, path="nested.pt", out=_state, dtype="out"),
    function_call(cm.load, path="legacy.pt", dtype="bfloat16", out=None),
]
# Most have the good one's shape, so that they get past PyTorch's own checks.
ODD_TENSORS = {
    "broadcast": lambda: torch.ones(1).expand(N),
    "complex32": lambda: torch.ones(N, dtype=torch.complex32),
    "conjugated": lambda: torch.ones(N, dtype=torch.complex64).conj(),
    "empty": lambda: torch.ones(0),
    "float8": lambda: torch.ones(N).to(torch.float8_e4m3fn),
    "freed": _freed,
    "inference": torch.inference_mode()(lambda: torch.ones(N)),
    "meta": lambda: torch.ones(N, device="meta"),
    "negated": lambda: torch.ones(N, dtype=torch.complex64).conj().imag,
    "nested": lambda: torch.nested.nested_tensor([torch.ones(N)]),
    "non-leaf": lambda: torch.ones(N, requires_grad=True) * 2,
    "parameter": lambda: torch.nn.Parameter(torch.ones(N)),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(N), 1, 0, torch.qint8),
    "raw bits": lambda: torch.zeros(N, dtype=torch.uint8).view(torch.bits8),
    "sparse": lambda: torch.ones(N).to_sparse(),
    "strided": lambda: torch.ones(N, 2)[:, 0],
}


def _with_odd_tensors(call: Call) -> Iterator[tuple[str, Call]]:
    for name in (name for name, good in call.variant.items() if good is _state):
        for kind, make in ODD_TENSORS.items():
            yield kind, call._replace(variant={**call.variant, name: partial(_state, make=make)})


def _prepare(w: World) -> None:
    with one_rank():
        dcp.save(_state(w), checkpoint_id="stock")
    torch.save(_state(w), "nested.pt")
    torch.save({"x": torch.ones(N)}, "legacy.pt", _use_new_zipfile_serialization=False)
    w.buffer().ipc_handle()  # one of the bad values, whose server would count as a leak


def _everything(trial: misuse.Trial) -> None:
    _prepare(World(trial.fixed))
    with trial.watching_for_leaks(CALLS):
        misuse.spoil_arguments(trial, CALLS, misuse.bad_values())
        trial.share = 1  # the rest are few
        for call in CALLS:
            for kind, odd in _with_odd_tensors(call):
                trial.run(odd, *odd.receivers, f"with a tensor that is {kind}", everything=False)
        misuse.call_at_bad_moments(trial, CALLS)
    misuse.resets(trial, CALLS)


def main(seed: int | str, share: float | str, folder: Path) -> None:
    """Print what is found to stderr, which is what `in_a_child` returns."""
    logging.disable(logging.WARNING)  # PyTorch logs a folder that has no checkpoint
    warnings.resetwarnings()
    warnings.filterwarnings("ignore", category=UserWarning, module=f"torch|{__name__}")
    with contextlib.redirect_stdout(sys.stderr):
        misuse.run_part(_everything, seed, share, folder)
