"""Scenarios for PyTorch's files and distributed checkpoints. Importing this imports PyTorch."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

import cudamem as cm
from cudamem.adapters.dcp import Reader, Writer
from cudamem.io import dcp_reader, dcp_staging, dcp_writer
from support.buffers import Foreign
from support.faults.kit import SMALL, Kit, same, scenario
from support.one_rank import one_rank

VALUES = torch.from_numpy(SMALL.copy())


@contextlib.contextmanager
def as_tensor(buf: cm.DeviceBuffer, stream: cm.Stream) -> Iterator[torch.Tensor]:
    """Give a CPU tensor at a buffer's address, which cudamem takes for a GPU array on `stream`.

    PyTorch cannot use the simulator. If it touches the memory itself, the process crashes.
    """
    start, nbytes = buf.ptr, buf.nbytes

    def seeing_through(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(tensor: torch.Tensor, *args: Any) -> Any:
            if tensor.data_ptr() == start:
                tensor = cm.asbuffer(Foreign.over(buf), stream=stream)
            return function(tensor, *args)

        return call

    with (
        mock.patch.object(dcp_writer, "readable", seeing_through(dcp_writer.readable)),
        mock.patch.object(dcp_staging, "readable", seeing_through(dcp_staging.readable)),
        mock.patch.object(dcp_reader, "open_target", seeing_through(dcp_reader.open_target)),
    ):
        yield torch.frombuffer((ctypes.c_char * nbytes).from_address(start), dtype=torch.uint8)


def save_once(folder: str, values: torch.Tensor) -> None:
    if not os.path.exists(folder):
        with one_rank():
            dcp.save({"x": values}, checkpoint_id=folder)


def files_of(folder: str) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@scenario
def saving_a_distributed_checkpoint(kit: Kit) -> Iterator[None]:
    save_once("run", VALUES.flip(0))
    former = files_of("run")
    yield
    try:
        with as_tensor(kit.buf, kit.second) as tensor, one_rank():
            dcp.save({"x": tensor}, storage_writer=Writer("run"))
    except cm.CudaError:  # a failed save leaves the former checkpoint, and no other file
        assert files_of("run") == former
        raise
    (data,) = Path("run").glob("*.distcp")
    assert data.name not in former and SMALL.tobytes() in data.read_bytes()


@scenario
def staging_a_distributed_checkpoint(kit: Kit) -> None:
    with as_tensor(kit.buf, kit.second) as tensor:
        staged = Writer("run").stage({"x": tensor})
    same(staged["x"], SMALL)


@scenario
def loading_a_distributed_checkpoint(kit: Kit) -> Iterator[None]:
    save_once("reversed", VALUES.flip(0))
    yield
    with as_tensor(kit.buf, kit.first) as tensor, one_rank():
        dcp.load({"x": tensor}, storage_reader=Reader("reversed"))
    same(kit.buf, SMALL[::-1])


@scenario
def loading_what_torch_saved(kit: Kit) -> Iterator[None]:
    if not os.path.exists("model.pt"):
        torch.save({"whole": VALUES, "columns": VALUES.view(-1, 4).T}, "model.pt")
    yield
    model = cm.load("model.pt", stream=kit.second)
    same(model["whole"], SMALL)
    same(model["columns"], SMALL.reshape(-1, 4).T)
