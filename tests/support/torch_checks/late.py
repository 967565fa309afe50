"""Installing after CUDA has started, and uninstalling. This module is never under `cudamem run`."""

from types import SimpleNamespace

import pytest
import torch

import cudamem as cm
from support import MIB
from support.torch_checks import INSTALLED, both, ours, run_checks
from support.torch_checks.helpers import (
    assert_statistics_add_up,
    capture,
    empty,
    network,
    owned,
    train,
)

early = SimpleNamespace(shortages=[])


def step(value):
    torch.compiler.cudagraph_mark_step_begin()
    return early.compiled(torch.full((1000,), float(value), device="cuda"))


@both
def before_installing():
    torch.cuda.memory._record_memory_history(stacks="python")
    torch._C._cuda_attach_out_of_memory_observer(lambda *facts: early.shortages.append(facts[1]))
    torch.cuda.set_per_process_memory_fraction(4096 * MIB / torch.cuda.mem_get_info()[1])
    early.large, early.model = empty(1024 * MIB), network()
    early.storage = empty(512 * MIB).untyped_storage().resize_(0)
    early.holder = empty(0).set_(early.storage)
    early.graph, early.result = capture(lambda: early.large[:8].fill_(3) + 1)
    early.compiled = torch.compile(lambda x: x.sin() + 1, mode="reduce-overhead")
    early.output = step(0)
    early.pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(early.pool):
        if INSTALLED:
            cm.install("torch")
        early.inside = empty(30 * MIB)


@both
def the_block_around_it_keeps_its_mem_pool():
    before = owned()
    outside = empty(30 * MIB)
    assert not INSTALLED or owned() == before + outside.nbytes
    (segment,) = early.pool.snapshot()
    assert (segment["address"], segment["allocated_size"]) == (early.inside.data_ptr(), 30 * MIB)


@both
def graph_trees_go_on():
    return [step(value).sum().item() for value in range(4)]


@both
def graphs_and_tensors_go_on():
    early.graph.replay()
    early.large.record_stream(torch.cuda.Stream())
    losses = train(early.model, torch.randn(4, 128, 64))
    assert not INSTALLED or owned() > 0
    assert_statistics_add_up()
    return early.result.tolist(), losses


@ours
def an_older_storage_grows_in_the_pool():
    before = owned()
    early.storage.resize_(8 * MIB)
    assert owned() == before + 8 * MIB
    early.storage.resize_(0)


@both
def history_goes_on():
    empty(3 * MIB)
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    sizes = [event["size"] for event in trace if event["action"] == "alloc" and event["frames"]]
    assert 1024 * MIB in sizes and sizes[-1] == 3 * MIB


@both
def the_limit_and_the_observer_go_on():
    with pytest.raises(torch.OutOfMemoryError):
        empty(5000 * MIB)
    return early.shortages


@both
def the_peak_is_of_the_sum():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    empty(64 * MIB)
    del early.large
    early.later = torch.ones(200 * MIB, device="cuda")
    return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before


@ours
def uninstalling():
    cm.uninstall("torch")
    before = owned()
    native = empty(64 * MIB)
    assert owned() == before and early.later.sum().item() == 200 * MIB
    assert_statistics_add_up()
    del early.later
    assert owned() == before - 800 * MIB

    cm.install("torch")
    again = empty(64 * MIB)
    assert owned() == before - 736 * MIB
    del native, again
    cm.uninstall()


@both
def graph_trees_outlive_it():
    return [step(value).sum().item() for value in range(4)]


if __name__ == "__main__":
    run_checks()
