"""Numba-CUDA, which takes part only in the drop-in group."""

import importlib
import os

import numpy as np

from suite.libraries.base import Library


class Numba(Library):
    """Numba-CUDA with its built-in memory manager."""

    name = "numba"
    module = "numba_cuda"  # looking for numba.cuda would import Numba

    def load(self) -> str:
        os.environ.pop("NUMBA_CUDA_MEMORY_MANAGER", None)
        if not hasattr(np, "row_stack"):
            np.row_stack = np.vstack  # gone from NumPy 2.5, and Numba-CUDA 0.30 compiles with it
        importlib.import_module("numba.cuda")
        return super().load()
