"""One rank of a job that saves a sharded state, or loads it. It takes a verb, folder and device."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from cudamem.adapters.dcp import Reader, Writer

WHOLE = {
    "rows": torch.arange(7 * 500.0).reshape(7, 500),
    "columns": torch.arange(64 * 5.0).reshape(64, 5).bfloat16(),
    "bias": torch.arange(3),
}
PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "bias": Replicate()}


def sharded(mesh, scale):
    model = {
        name: distribute_tensor(whole * scale, mesh, [PLACEMENTS[name]], src_data_rank=None)
        for name, whole in WHOLE.items()
    }
    return {"model": model, "step": scale}


def main(verb, folder, device):
    if device == "cuda":
        torch.cuda.set_device(0)  # which the ranks share
        torch.cuda.init()
    dist.init_process_group("gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    if verb == "save":
        dcp.save(sharded(mesh, 3), storage_writer=Writer(folder))
        for scale in (2, 1):
            state = sharded(mesh, scale)
            future = dcp.async_save(state, storage_writer=Writer(folder))
            for tensor in state["model"].values():
                tensor.to_local().zero_()
        future.result()
    else:
        for reader in (Reader, dcp.FileSystemReader):
            state, expected = sharded(mesh, 0), sharded(mesh, 1)
            dcp.load(state, storage_reader=reader(folder))
            assert state["step"] == 1
            for name, tensor in state["model"].items():
                assert torch.equal(tensor.to_local(), expected["model"][name].to_local()), name
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
