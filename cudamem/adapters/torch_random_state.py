"""Keeping the random state that all of PyTorch's graphs share out of any one graph's pool.

Older releases make two tensors for a generator when a first graph registers it. If they came from
the pool of a `use_pool` block, no other graph could run while that pool slept.
"""

import functools
from pathlib import Path
from typing import Any

from cudamem.adapters.client import Client
from cudamem.memory.pool_scope import current_scope
from cudamem.memory.use_pool import use_pool


def keep_out_of_scopes(torch: Any, client: Client) -> None:
    """Make generators take their tensors from the pool that `client` has outside `use_pool`."""
    header = Path(torch.__path__[0], "include/ATen/cuda/CUDAGeneratorImpl.h")
    if b"CUDAGeneratorCaptureState" in header.read_bytes():  # each graph has its own
        return
    graph_type = torch.cuda.CUDAGraph
    own_register, own_begin = graph_type.register_generator_state, graph_type.capture_begin

    @functools.wraps(own_register)
    def register_generator_state(graph: Any, generator: Any) -> Any:
        device = torch.cuda.current_device()
        if current_scope(device) is None:
            return own_register(graph, generator)
        with use_pool(client.bound_pool(device)):
            return own_register(graph, generator)

    @functools.wraps(own_begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        device = torch.cuda.current_device()
        if current_scope(device) is not None:  # the capture would, a moment later
            register_generator_state(graph, torch.cuda.default_generators[device])
        return own_begin(graph, *args, **kwargs)

    graph_type.register_generator_state = register_generator_state
    graph_type.capture_begin = capture_begin
