"""A process group of one rank, with what NCCL and FSDP2 ask of the allocator."""

import ctypes
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory as symmetric
from torch.distributed.fsdp import fully_shard

import cudamem as cm
from cudamem.adapters.torch_build import Target, link_options, run_compiler
from support import MIB, TESTS
from support.torch_checks import SkipError, both, ours, run_checks
from support.torch_checks.helpers import (
    assert_pooled,
    assert_statistics_add_up,
    capture,
    clean,
    empty,
    network,
    train,
)


def in_a_mem_pool(nbytes, allocator=None):
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        return empty(nbytes), pool


@both
def collectives():
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0)
    )
    source, target = torch.arange(20 * MIB).cuda(), torch.zeros(20 * MIB).long().cuda()
    dist.all_reduce(source)
    dist.all_gather_into_tensor(target, source, async_op=True).wait()
    assert_pooled()
    graph, _ = capture(lambda: dist.all_gather_into_tensor(target, source * 2))
    graph.replay()
    return target.sum().item()


@both
def fsdp2():
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module)
    assert_pooled()
    return train(model, torch.randn(5, 128, 64))


@both
def a_pool_of_nccls_own_memory():
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    try:
        allocator = backend.mem_allocator
    except RuntimeError as error:  # as on a GPU without multicast
        raise SkipError(error) from None
    tensor, pool = in_a_mem_pool(4 * MIB, allocator)
    backend.register_mem_pool(pool)
    dist.all_reduce(tensor.fill_(3))
    total = tensor.sum().item()
    backend.deregister_mem_pool(pool)
    assert_statistics_add_up()
    del tensor
    return total


@both
def symmetric_memory():
    tensor = symmetric.empty(1024, device="cuda").fill_(2)
    handle = symmetric.rendezvous(tensor, dist.group.WORLD)
    return handle.get_buffer(0, (1024,), torch.float32).sum().item()


@ours
def a_programs_own_allocator_counts_toward_the_limit():
    allocator = symmetric.get_mempool_allocator("cuda:0")
    with cm.MemPool(max_size="128MiB") as limited, cm.use_pool(limited):
        tensor, pool = in_a_mem_pool(100 * MIB, allocator)
        with pytest.raises(torch.OutOfMemoryError):
            empty(64 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            in_a_mem_pool(64 * MIB, allocator)
        del tensor, pool
        clean()
        empty(120 * MIB)


@ours
def nccls_hook_registers_no_page_that_can_move():
    target = Target.of(torch)
    with tempfile.TemporaryDirectory() as folder:
        source = TESTS / "support" / "native" / "nccl_hook.cpp"
        run_compiler(target, Path(folder, "hook.so"), str(source), *link_options(target))
        hook = ctypes.CDLL(f"{folder}/hook.so")
    hook.is_registered.argtypes, hook.is_registered.restype = [ctypes.c_size_t], ctypes.c_bool
    allocator = symmetric.get_mempool_allocator("cuda:0")

    def allocate():
        pooled, theirs = in_a_mem_pool(30 * MIB), in_a_mem_pool(30 * MIB, allocator)
        return [empty(100 * MIB), pooled[0], theirs[0]], [pooled[1], theirs[1]]

    before, first_pools = allocate()
    hook.attach_hook()
    after, later_pools = allocate()
    assert [hook.is_registered(each.data_ptr()) for each in before + after] == [0, 0, 1] * 2
    del before, after, first_pools, later_pools
    clean()
    assert hook.count_mistakes() == 0


if __name__ == "__main__":
    run_checks()
    dist.destroy_process_group()
