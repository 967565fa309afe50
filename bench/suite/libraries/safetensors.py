"""The safetensors package, reading into PyTorch tensors."""

from suite.libraries.base import Guest, Way
from suite.libraries.torch import Torch

_IMPORT = "from safetensors.torch import load_file"


class Safetensors(Guest):
    """The format's own package."""

    name = module = "safetensors"
    host = Torch()
    ways = (
        Way("load_safetensors", "load_file(path, 'cuda:0')", setup=_IMPORT),
        Way(
            "load_safetensors",
            "load_file(path, 'cuda:0', backend='pread')",
            "pread",
            "extra",
            _IMPORT,
        ),
    )
