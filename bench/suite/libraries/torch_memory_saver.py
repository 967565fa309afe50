"""torch-memory-saver, which pauses PyTorch's tensors."""

from typing import Any

from suite.libraries.base import Guest, Way
from suite.libraries.torch import Torch

_ALLOCATE = """
with saver.region(enable_cpu_backup=True, cpu_backup_backend="pinned"):
    buffers = [device(n) for _ in range(count)]
"""


class TorchMemorySaver(Guest):
    """torch-memory-saver at its fastest: it keeps its pinned backup between pauses."""

    name, module = "torch-memory-saver", "torch_memory_saver"
    host = Torch()
    ways = (Way("sleep_pinned", "saver.pause()", setup=_ALLOCATE, reset="saver.resume()"),)

    def start(self) -> None:
        super().start()
        saver = self.api.torch_memory_saver
        saver.hook_mode = "torch"  # the default needs LD_PRELOAD, which a fork cannot add
        saver.retain_cpu_backup = True

    def names(self) -> dict[str, Any]:
        return {"saver": self.api.torch_memory_saver, "device": self.host.device}
