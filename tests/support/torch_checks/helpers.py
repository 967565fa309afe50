"""What the checks share."""

import contextlib
import gc

import torch

import cudamem as cm
from support.torch_checks import INSTALLED


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def owned(pool=None):
    return (pool or cm.get_pool(0)).stats().by_owner.get("torch", 0)


def assert_pooled():
    """Without this, a run that fell back to PyTorch's allocator would pass for the same."""
    assert not INSTALLED or owned() >= torch.cuda.memory_allocated() > 0


def clean():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def room_for(nbytes):
    """Limit PyTorch to about `nbytes` more than it has."""
    clean()
    has = owned() if INSTALLED else torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction((has + nbytes) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def recording(**options):
    clean()
    torch.cuda.memory._record_memory_history(**{"stacks": "python", **options})
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def network(width=256):
    nn = torch.nn
    return nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 8)).cuda()


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = (model(batch.cuda()) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def capture(function, **options):
    """Return a graph of `function`, and the tensor that it fills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        return graph, function()


def assert_statistics_add_up():
    stats = torch.cuda.memory_stats()
    for name in {key.partition(".")[0] for key in stats if ".all." in key}:
        for figure in ("current", "allocated", "freed"):
            parts = (stats[f"{name}.{pool}_pool.{figure}"] for pool in ("small", "large"))
            assert stats[f"{name}.all.{figure}"] == sum(parts), (name, figure)
        assert stats[f"{name}.all.peak"] >= stats[f"{name}.all.current"] >= 0, name
    for figure in ("current", "peak"):
        names = "requested", "allocated", "active", "reserved"
        requested, allocated, active, reserved = (stats[f"{n}_bytes.all.{figure}"] for n in names)
        assert max(requested, allocated) <= active <= reserved, (figure, stats)
    segments = torch.cuda.memory_snapshot()
    for segment in segments:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved()
    assert sum(segment["allocated_size"] for segment in segments) == torch.cuda.memory_allocated()
    return stats
