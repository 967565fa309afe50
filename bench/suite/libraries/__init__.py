"""The libraries that are measured. Each module imports its library only when asked to."""

from suite.libraries.base import Library
from suite.libraries.cuda_bindings import CudaBindings
from suite.libraries.cuda_core import CudaCore
from suite.libraries.cudamem import Cudamem, CudamemTorch
from suite.libraries.cupy import Cupy
from suite.libraries.grain import Grain
from suite.libraries.kvikio import Kvikio
from suite.libraries.numba import Numba
from suite.libraries.raw import RawDriver
from suite.libraries.rmm import Rmm
from suite.libraries.safetensors import Safetensors
from suite.libraries.torch import Torch
from suite.libraries.torch_memory_saver import TorchMemorySaver
from suite.libraries.transformers import Transformers

LIBRARIES: dict[str, Library] = {
    library.name: library
    for library in (
        Cudamem(),
        RawDriver(),
        Cupy(),
        Torch(),
        Numba(),
        Rmm(),
        CudaCore(),
        CudaBindings(),
        CudamemTorch(),
        Kvikio(),
        Safetensors(),
        TorchMemorySaver(),
        Grain(),
        Transformers(),
    )
}
