"""Captured graphs and MemPools, whose segments come from cudamem's pool."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cudamem as cm
from support import MIB
from support.torch_checks import both, ours, run_checks
from support.torch_checks.helpers import (
    assert_pooled,
    assert_statistics_add_up,
    capture,
    clean,
    empty,
    network,
    owned,
    room_for,
    train,
)


@both
def captured_graph():
    model = network()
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
    assert_pooled()
    return losses


def private_bytes(pool_id):
    return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(pool_id))


@both
def graphs_that_share_a_pool():
    batch, handle = torch.randn(8 * MIB).cuda(), torch.cuda.graph_pool_handle()
    sizes = range(8 * MIB, 0, -MIB // 2)
    graphs = [capture(lambda n=n: (batch[:n].sin() * 2).abs().sum(), pool=handle) for n in sizes]
    totals = []
    for graph, total in graphs:
        graph.replay()
        totals.append(total.item())
    assert_statistics_add_up()
    assert_pooled()
    return totals, private_bytes(handle)


@both
def a_graphs_memory_is_returned():
    clean()
    before = torch.cuda.memory_reserved()
    graph, result = capture(lambda: torch.ones(64 * MIB, device="cuda"))
    assert torch.cuda.memory_reserved() >= before + result.nbytes
    del graph, result
    clean()
    assert torch.cuda.memory_reserved() <= before + 32 * MIB


@both
def a_tensor_that_is_dropped_during_a_capture():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        dropped, kept = [empty(MIB), empty(64 * MIB)], torch.ones(8, device="cuda")

    def function():
        dropped.clear()
        return kept + 1

    graph, result = capture(function, stream=side)
    graph.replay()
    return result.tolist()


@both
def graphed_callables():
    model = torch.cuda.make_graphed_callables(network(), (torch.randn(128, 64).cuda(),))
    return train(model, torch.randn(5, 128, 64))


@both
def mem_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        counts = [pool.use_count()]
        small, large = torch.ones(8, device="cuda"), empty(30 * MIB)
        first = empty(4 * MIB).data_ptr()
        assert empty(4 * MIB).data_ptr() == first
    outside = empty(50 * MIB)
    assert_statistics_add_up()
    assert_pooled()
    segments = sorted((each["total_size"], each["allocated_size"]) for each in pool.snapshot())
    counts.append(pool.use_count())
    values, before = small.tolist(), torch.cuda.memory_reserved()
    del small, large, pool
    assert torch.cuda.memory_reserved() < before - outside.nbytes // 4
    return counts, segments, values


@both
def record_stream_in_a_mem_pool():
    pool, side = torch.cuda.MemPool(), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool):
        tensor = empty(4 * MIB)
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
    tensor.record_stream(side)
    del tensor
    return [block["state"] for block in pool.snapshot()[0]["blocks"]]


@both
def a_mem_pool_as_the_last_resort():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = empty(200 * MIB).data_ptr()
    with room_for(20 * MIB):
        assert empty(150 * MIB).data_ptr() == address
        with pytest.raises(torch.OutOfMemoryError):
            empty(300 * MIB)
    return pool.use_count()


@both
def running_out_while_a_pool_is_open():
    def run_out(_):
        with pytest.raises(torch.OutOfMemoryError):
            empty(2**44)

    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool), ThreadPoolExecutor(4) as threads:
        list(threads.map(run_out, range(40)))


@both
def the_end_of_a_mem_pool_leaves_the_cache():
    clean()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        empty(40 * MIB)
    empty(400 * MIB)
    del pool
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() >= 300 * MIB


@ours
def a_sleeping_mem_pool_gives_out_nothing():
    with cm.MemPool() as sleeper:
        pool = torch.cuda.MemPool()
        with cm.use_pool(sleeper), torch.cuda.use_mem_pool(pool):
            empty(4 * MIB)
        sleeper.sleep()
        with torch.cuda.use_mem_pool(pool), pytest.raises(RuntimeError, match="asleep"):
            empty(4 * MIB)
        sleeper.wake()
        assert pool.snapshot()[0]["allocated_size"] == 0


@ours
def private_pools_count_toward_the_limit():
    with cm.MemPool(max_size="128MiB") as limited, cm.use_pool(limited):
        _, result = capture(lambda: torch.ones(20 * MIB, device="cuda"))
        assert owned(limited) >= result.nbytes
        with pytest.raises(torch.OutOfMemoryError, match="for graphs and MemPools"):
            empty(64 * MIB)
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError, match="max_size"):
            empty(64 * MIB)
        del _, result, pool
        clean()
        assert owned(limited) == 0


@ours
def weights_cache_and_graphs_sleep_separately():
    weights, cache, graphs = pools = [cm.MemPool() for _ in range(3)]
    batch, side = torch.randn(128, 64).cuda(), torch.cuda.Stream()
    with cm.use_pool(weights):
        model = network(4096)
    with cm.use_pool(cache):
        memory = torch.zeros(16 * MIB, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side), torch.no_grad():
        expected = model(batch)
    with cm.use_pool(graphs), torch.no_grad():
        graph, result = capture(lambda: model(batch) + memory.sum(), stream=side)
    assert all(owned(pool) for pool in pools)

    for _ in range(2):
        before = torch.cuda.memory_reserved()
        weights.sleep(pinned=True)
        cache.sleep(keep=False)
        graphs.sleep(keep=False)
        assert [pool.stats().reserved_current for pool in pools] == [0, 0, 0]
        assert torch.cuda.memory_reserved() <= before - memory.nbytes
        with cm.use_pool(cache), pytest.raises(RuntimeError, match="asleep"):
            empty(1)
        torch.full((64 * MIB,), 7, device="cuda")
        for pool in pools:
            pool.wake()
        memory.zero_()
        graph.replay()
        assert torch.equal(result, expected)


@ours
def a_graph_runs_while_the_first_to_use_its_generator_sleeps():
    clean()  # so that no graph keeps the default generator's state
    generator = torch.Generator("cuda")

    def draw(pool):
        graph = torch.cuda.CUDAGraph()
        with cm.use_pool(pool):
            graph.register_generator_state(generator)
            with torch.cuda.graph(graph):
                result = torch.rand(9, device="cuda", generator=generator)
                result += torch.rand(9, device="cuda")
        return graph, result

    first, second = cm.MemPool(), cm.MemPool()
    _sleeper, (graph, result) = draw(first), draw(second)
    first.sleep(keep=False)
    graph.replay()
    assert len(set(result.tolist())) == 9
    first.wake()


if __name__ == "__main__":
    run_checks()
