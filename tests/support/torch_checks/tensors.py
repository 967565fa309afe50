"""Ordinary tensors: statistics, limits and streams."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cudamem as cm
from support import MIB
from support.torch_checks import SkipError, both, ours, run_checks
from support.torch_checks.helpers import (
    assert_pooled,
    assert_statistics_add_up,
    capture,
    clean,
    empty,
    owned,
    train,
)


@ours
def installing_touches_no_driver():
    not_initialised = 3
    count = ctypes.byref(ctypes.c_int())
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) == not_initialised
    assert not torch.cuda.is_initialized()


@ours
def allocation_ahead_of_lazy_init():
    tensor = torch.ops.aten.empty([MIB], dtype=torch.uint8, device=torch.device("cuda"))
    assert owned() == tensor.nbytes


@ours
def by_owner():
    tensor = empty(MIB)
    assert owned() == MIB
    del tensor
    assert owned() == 0
    assert empty(0).data_ptr() == 0


@ours
def install_twice():
    tensor = torch.ones(4, device="cuda")
    cm.install("torch")
    assert (tensor + tensor).tolist() == [2] * 4


@ours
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


@ours
def empty_cache():
    empty(256 * MIB)
    torch.cuda.synchronize()
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before - 224 * MIB


@both
def the_backend():
    return torch.cuda.get_allocator_backend()


@both
def the_summary():
    clean()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    tensors = [empty(size) for size in (1, 513, 100_000, MIB, 4 * MIB, 40 * MIB)]
    del tensors[1::2]
    stats = assert_statistics_add_up()
    assert "Allocated memory" in torch.cuda.memory_summary()
    counted = "allocation.", "allocated_bytes.", "requested_bytes.", "active.", "active_bytes."
    return {name: value for name, value in stats.items() if name.startswith(counted)}


@both
def caching_turned_off():
    before = empty(MIB)
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        during = empty(MIB)
        allocated = torch.cuda.memory_allocated()
        del before
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    del during
    return allocated - torch.cuda.memory_allocated()


@ours
def memory_fraction():
    assert torch.cuda.get_per_process_memory_fraction() == 1
    fraction = (torch.cuda.memory_allocated() + 64 * MIB) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
        empty(63 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
            empty(65 * MIB)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    empty(65 * MIB)


@both
def out_of_memory():
    failures = torch.cuda.memory_stats()["num_ooms"]
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. .* 16384.00 GiB"):
        empty(2**44)
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 1
    assert torch.ones(4, device="cuda").sum().item() == 4
    with pytest.raises(torch.OutOfMemoryError, match="more than 1EB"):
        empty(2**61)


@ours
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


@ours
def raw_alloc():
    before = owned()
    address = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
    assert owned() == before + MIB
    torch.cuda.caching_allocator_delete(address)
    assert owned() == before
    with pytest.raises(RuntimeError, match="pointer"):
        torch.cuda.caching_allocator_delete(address)


@both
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


@both
def dropping_before_the_first_stream_waits():
    """PyTorch reuses the block only on the stream that made it, so no `record_stream` is needed."""
    reader, other, results = torch.cuda.Stream(), torch.cuda.Stream(), []
    for maker in [torch.cuda.default_stream(), torch.cuda.Stream()] * 2:
        clean()
        with torch.cuda.stream(maker):
            source = torch.ones(64 * MIB, device="cuda")
        reader.wait_stream(maker)
        with torch.cuda.stream(reader):
            torch.cuda._sleep(200_000_000)
            total = source.sum()
        del source
        with torch.cuda.stream(maker):
            torch.ones(MIB).cuda()  # which waits for that stream alone
        with torch.cuda.stream(other):
            kept = [torch.full((16 * MIB,), 2.0, device="cuda") for _ in range(4)]
        maker.wait_stream(reader)
        torch.cuda.synchronize()
        results.append([total.item(), len(kept)])
    return results


@both
def empty_cache_waits_for_the_device():
    clean()
    before, tensor = torch.cuda.memory_reserved(), empty(400 * MIB)
    torch.cuda._sleep(1_000_000_000)
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before + 32 * MIB


@both
def record_stream_of_foreign_memory():
    torch.from_dlpack(cm.DeviceBuffer.full(4, 1, "int32")).record_stream(torch.cuda.Stream())
    empty(0).record_stream(torch.cuda.Stream())


@both
def pinned_copies():
    source = torch.arange(MIB).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        back = (source.cuda(non_blocking=True) * 2).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert back.is_pinned() and torch.equal(back, source * 2)


def pinned(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)


@ours
def pinned_memory_is_exact_and_returnable():
    pool, size = cm.pinned_pool(), 65 * MIB
    torch._C._host_emptyCache()
    before, tensor = pool.stats(), pinned(size)
    assert tensor.is_pinned()
    assert pool.stats().by_owner["torch"] == before.by_owner.get("torch", 0) + size
    assert pool.stats().reserved_current <= before.reserved_current + size + 2 * MIB
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] >= size
    del tensor
    torch._C._host_emptyCache()
    assert pool.stats().reserved_current <= before.reserved_current


@both
def pinned_memory_outlasts_its_copy():
    results = []
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            source = pinned(4 * MIB).fill_(1)
            torch.cuda._sleep(200_000_000)
            copy = source[MIB:].cuda(non_blocking=True)
            del source
            others = [pinned(4 * MIB).fill_(2) for _ in range(4)]
            results.append([copy.cpu().unique().tolist(), len(others)])
    return results


@both
def pinned_memory_in_a_capture():
    source = pinned(MIB).fill_(1)
    graph, result = capture(lambda: source.cuda(non_blocking=True).to("cpu", non_blocking=True))
    source.fill_(5)
    graph.replay()
    torch.cuda.synchronize()
    return result.unique().tolist()


@both
def pinned_memory_across_a_fork():
    """It is shared, or each of a DataLoader's workers would start by copying all of it."""
    tensor = pinned(8 * MIB).fill_(1)
    if (child := os.fork()) == 0:
        tensor.numpy()[-1] += 1
        os._exit(0)
    os.waitpid(child, 0)
    tensor[0] = 3
    return tensor.cuda().cpu().unique().tolist()


@both
def threads():
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            sums = [torch.full((1000 * n,), value, device="cuda").sum() for n in range(1, 101)]
            return torch.stack(sums).sum().item()

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(work, range(4))) == [5_050_000 * value for value in range(4)]


@both
def peer_copies():
    if torch.cuda.device_count() < 2:
        raise SkipError("needs two GPUs")
    source = torch.arange(MIB).view(1024, -1)
    for here, there in ((0, 1), (1, 0)):
        tensor = source.cuda(here)
        assert torch.equal(tensor.cuda(there).cpu(), source)
        strided = torch.empty_like(source, device=f"cuda:{there}").copy_(tensor.t())  # a kernel
        assert torch.equal(strided.cpu(), source.t())
        tensor.record_stream(torch.cuda.Stream(there))


@both
def transformer():
    layers = [torch.nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 8)).cuda()
    assert_pooled()
    return train(model, [torch.randn(8, length, 64) for length in (17, 200, 64, 333, 5, 128)])


@both
def cudnn_benchmark():
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 8, 3))
    torch.backends.cudnn.benchmark = True
    return train(model.cuda(), torch.randn(5, 8, 3, 32, 32))


if __name__ == "__main__":
    run_checks()
