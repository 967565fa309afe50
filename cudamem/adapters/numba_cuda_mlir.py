"""The adapter for numba-cuda-mlir. Its memory counts as Numba's."""

from cudamem.adapters import numba_plugin
from cudamem.memory.pool import MemPool


def install(pool: MemPool | None) -> None:
    """Make it allocate from `pool`, or from the default pools, even if it is in use already."""
    numba_plugin.install("numba_cuda_mlir.cuda", pool)


def uninstall() -> None:
    """Give it back the manager that it had, or else its own."""
    numba_plugin.uninstall("numba_cuda_mlir.cuda")
