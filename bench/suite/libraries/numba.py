"""Numba-CUDA, which takes part only where cudamem is installed into it."""

import importlib
import os
from typing import Any

import numpy as np

from suite.libraries.base import Library, Way


class Numba(Library):
    """Numba-CUDA with its built-in memory manager."""

    name = "numba"
    module = "numba_cuda"  # looking for numba.cuda would import Numba
    ways = (
        Way("own_upload", "cuda.to_device(a)", "to_device"),
        Way("own_download", "buf.copy_to_host()", "to_host"),
    )

    def load(self) -> str:
        os.environ.pop("NUMBA_CUDA_MEMORY_MANAGER", None)
        if not hasattr(np, "row_stack"):
            np.row_stack = np.vstack  # gone from NumPy 2.5, and Numba-CUDA 0.30 compiles with it
        self._cuda = importlib.import_module("numba.cuda")
        return super().load()

    def start(self) -> None:
        self._cuda.current_context()  # first, as in a program of Numba's own
        super().start()

    def names(self) -> dict[str, Any]:
        return {"cuda": self._cuda}

    def device(self, nbytes: int) -> Any:
        return self._cuda.device_array(nbytes, np.uint8)

    def address(self, memory: Any) -> int:
        return int(memory.__cuda_array_interface__["data"][0])
