"""torch.compile, with and without graph trees."""

import torch

from support.torch_checks import both, run_checks
from support.torch_checks.helpers import assert_pooled, assert_statistics_add_up, network, train


@both
def torch_compile():
    def function(x):
        return (x.sin() * x).sum()

    x = torch.randn(1000, device="cuda", requires_grad=True)
    results = [torch.compile(function)(x), function(x)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))


def graph_count():
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    return manager.new_graph_id().id


@both
def reduce_overhead():
    losses = train(torch.compile(network(), mode="reduce-overhead"), torch.randn(6, 128, 64))
    assert_statistics_add_up()
    assert_pooled()
    assert graph_count() > 0
    return losses


@both
def a_tree_that_branches():
    """A new branch after a replay is what restores the pool from a checkpoint."""

    @torch.compile(mode="reduce-overhead")
    def function(x):
        y, z = x.sin() + 1, x.cos()
        if x.sum() > 0:
            return y * 2 + z
        return y * z

    before, results = graph_count(), []
    for sign in (1, 1, 1, 1, -1, -1, -1, 1, -1):
        torch.compiler.cudagraph_mark_step_begin()
        results.append(function(torch.full((1000,), float(sign), device="cuda")).sum().item())
    return results, graph_count() - before


@both
def max_autotune():
    function = torch.compile(lambda x: (x.tanh() * x).sum(1), mode="max-autotune")
    return [function(torch.randn(8, 500).cuda()).tolist() for _ in range(4)]


if __name__ == "__main__":
    run_checks()
