"""Checks of PyTorch on cudamem's pool, which test_torch.py runs as a script.

PyTorch imports slowly and takes an allocator only before it uses CUDA, so the checks share a few
processes. Each runs those registered under its argument, and reports every one by name.
"""

import ctypes
import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import cudamem as cm
from support import MIB

PROCESSES = {"native": [], "main": [], "compiled": []}
torch = None  # imported by those processes only


def runs_in(*processes):
    def register(check):
        for name in processes:
            PROCESSES[name].append(check)
        return check

    return register


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def owned(pool=None):
    return (pool or cm.get_pool(0)).stats().by_owner.get("torch", 0)


def refused(feature):
    return pytest.raises(RuntimeError, match=f"cudamem does not support .*{feature}")


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for batch in batches:
        loss = (model(batch.cuda()) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@runs_in("main", "compiled")
def install_touches_no_driver():
    def status():
        return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))

    before = status()
    assert cm.install("torch") == ("torch",)
    assert status() == before
    assert not torch.cuda.is_initialized()
    assert torch.cuda.get_allocator_backend() == "cudamem"


@runs_in("main")
def by_owner():
    tensor = empty(MIB)
    assert owned() == MIB
    del tensor
    assert owned() == 0
    assert empty(0).data_ptr() == 0


@runs_in("main")
def install_twice():
    tensor = torch.ones(4, device="cuda")
    cm.install("torch")
    assert (tensor + tensor).tolist() == [2] * 4


@runs_in("main")
def no_uninstall():
    with pytest.raises(RuntimeError, match="cannot change back"):
        cm.uninstall("torch")
    cm.uninstall()
    before, tensor = owned(), empty(MIB)
    assert owned() == before + tensor.nbytes


@runs_in("main")
def statistics():
    cuda = torch.cuda
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    cuda.reset_accumulated_memory_stats()
    before = cuda.memory_allocated()
    kept = empty(MIB)
    empty(64 * MIB)
    assert cuda.memory_allocated() == before + kept.nbytes == owned()
    assert cuda.max_memory_allocated() == before + 65 * MIB
    assert cuda.max_memory_reserved() >= cuda.memory_reserved() >= 65 * MIB
    assert cuda.memory_reserved() == cm.get_pool(0).stats().reserved_current
    assert torch.accelerator.memory_allocated() == cuda.memory_allocated()
    stats = cuda.memory_stats()
    assert [stats[f"allocation.all.{name}"] for name in ("allocated", "freed")] == [2, 1]
    assert stats["allocated_bytes.all.allocated"] == 65 * MIB
    assert stats["allocated_bytes.all.freed"] == 64 * MIB
    assert "Allocated memory" in cuda.memory_summary()

    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    cuda.reset_accumulated_memory_stats()
    assert cuda.max_memory_allocated() == cuda.memory_allocated()
    assert cuda.max_memory_reserved() == cuda.memory_reserved()
    assert cuda.memory_stats()["allocation.all.allocated"] == 0


@runs_in("main")
def empty_cache():
    empty(256 * MIB)
    torch.cuda.synchronize()
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before - 224 * MIB


@runs_in("main")
def memory_fraction():
    assert torch.cuda.get_per_process_memory_fraction() == 1
    fraction = (torch.cuda.memory_allocated() + 64 * MIB) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == fraction
        empty(63 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
            empty(65 * MIB)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    empty(65 * MIB)


@runs_in("main")
def out_of_memory():
    failures = torch.cuda.memory_stats()["num_ooms"]
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. .* 16384.00 GiB"):
        empty(2**44)
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 1
    assert torch.ones(4, device="cuda").sum().item() == 4


@runs_in("main")
def chosen_pool():
    pool = cm.MemPool(max_size="64MiB")
    cm.install("torch", pool=pool)
    try:
        tensor = empty(32 * MIB)
        text = r"(?s)48.00 MiB.*32.00 MiB in use and .* reserved; its limit is 64.00 MiB.*max_size"
        with pytest.raises(torch.OutOfMemoryError, match=text):
            empty(48 * MIB)
    finally:
        cm.install("torch")
    assert owned(pool) == tensor.nbytes
    del tensor
    assert owned(pool) == 0


@runs_in("main")
def raw_alloc():
    before = owned()
    address = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
    assert owned() == before + MIB
    torch.cuda.caching_allocator_delete(address)
    assert owned() == before
    with pytest.raises(RuntimeError, match="pointer"):
        torch.cuda.caching_allocator_delete(address)


@runs_in("main")
def record_stream():
    side = torch.cuda.Stream()
    for _ in range(2):  # loading a kernel for the first time may wait for the side stream
        source = torch.ones(4 * MIB, device="cuda")
        view = source[MIB:]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            copy = view.clone()
        view.record_stream(side)
        del source, view
        others = [torch.full((4 * MIB,), 2.0, device="cuda") for _ in range(4)]
        torch.cuda.synchronize()
        assert (copy == 1).all() and all((other == 2).all() for other in others)


@runs_in("main")
def record_stream_of_foreign_memory():
    torch.from_dlpack(cm.DeviceBuffer.full(4, 1, "int32")).record_stream(torch.cuda.Stream())
    empty(0).record_stream(torch.cuda.Stream())


@runs_in("main")
def pinned_copies():
    source = torch.arange(MIB).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        back = (source.cuda(non_blocking=True) * 2).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert back.is_pinned() and torch.equal(back, source * 2)


@runs_in("main")
def threads():
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            sums = [torch.full((1000 * n,), value, device="cuda").sum() for n in range(1, 101)]
            return torch.stack(sums).sum().item()

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(work, range(4))) == [5_050_000 * value for value in range(4)]


@runs_in("main")
def peer_copies():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    source = torch.arange(MIB).view(1024, -1)
    for here, there in ((0, 1), (1, 0)):
        tensor = source.cuda(here)
        assert torch.equal(tensor.cuda(there).cpu(), source)
        strided = torch.empty_like(source, device=f"cuda:{there}").copy_(tensor.t())  # a kernel
        assert torch.equal(strided.cpu(), source.t())
        with refused("another device's stream"):
            tensor.record_stream(torch.cuda.Stream(there))


@runs_in("native", "main")
def transformer():
    layers = [torch.nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 8)).cuda()
    return train(model, [torch.randn(8, length, 64) for length in (17, 200, 64, 333, 5, 128)])


@runs_in("native", "main")
def cudnn_benchmark():
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 8, 3))
    torch.backends.cudnn.benchmark = True
    return train(model.cuda(), torch.randn(5, 8, 3, 32, 32))


@runs_in("native", "main")
def captured_graph():
    nn = torch.nn
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(128, 64).cuda()

    def step():
        optimizer.zero_grad()
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        loss = step()
    losses = []
    for _ in range(5):
        # If the graph's temporaries had been given away, a replay would overwrite these.
        torch.cuda.empty_cache()
        with torch.cuda.stream(side):
            others = [torch.full((128 * n,), 7.0, device="cuda") for n in (1, 8, 256) * 8]
        torch.cuda.synchronize()
        batch.copy_(torch.randn(128, 64))
        graph.replay()
        losses.append(loss.item())
        assert all((other == 7).all() for other in others)
    return losses


@runs_in("main")
def no_snapshots():
    with refused("snapshots"):
        torch.cuda.memory_snapshot()
    with refused("history"):
        torch.cuda.memory._record_memory_history()


@runs_in("main")
def no_sharing_between_processes():
    with refused("between processes"):
        torch.multiprocessing.reductions.reduce_tensor(empty(MIB))


@runs_in("main")
def no_mem_pool():
    with refused("MemPool"):
        torch.cuda.MemPool()


@runs_in("native")
def install_too_late():
    empty(1)
    with pytest.raises(RuntimeError, match="too late"):
        cm.install("torch")
    assert torch.cuda.get_allocator_backend() != "cudamem"


@runs_in("compiled")
def allocation_ahead_of_lazy_init():
    tensor = torch.ops.aten.empty([MIB], dtype=torch.uint8, device=torch.device("cuda"))
    assert owned() == tensor.nbytes


@runs_in("compiled")
def torch_compile():
    def function(x):
        return (x.sin() * x).sum()

    x = torch.randn(1000, device="cuda", requires_grad=True)
    results = [torch.compile(function)(x), function(x)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))


@runs_in("compiled")
def no_reduce_overhead():
    function = torch.compile(lambda x: x * 2, mode="reduce-overhead")
    with refused("reduce-overhead"):
        for _ in range(3):  # the first call only warms up
            function(torch.ones(8, device="cuda"))


def run_checks(process):
    global torch
    import torch

    torch.backends.cudnn.allow_tf32 = False
    for check in PROCESSES[process]:
        if torch.version.cuda is None:
            outcome = ["skipped", "this PyTorch was built without CUDA"]
        else:
            torch.manual_seed(0)
            try:
                outcome = ["passed", check()]
            except pytest.skip.Exception as skipped:
                outcome = ["skipped", str(skipped)]
            except (Exception, pytest.fail.Exception):
                outcome = ["failed", traceback.format_exc()]
        print(f"\ncheck {json.dumps([check.__name__, *outcome])}", flush=True)


if __name__ == "__main__":
    run_checks(sys.argv[1])
