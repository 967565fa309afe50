"""The adapter for numba-cuda-mlir. Its memory counts as Numba's."""

from functools import partial

from cudamem.adapters import numba_plugin
from cudamem.memory.pool import MemPool

route_copies = partial(numba_plugin.route_copies, "numba_cuda_mlir.cuda")
copy_obstacle = partial(numba_plugin.copy_obstacle, "numba_cuda_mlir.cuda")


def install(pool: MemPool | None) -> None:
    """Make it allocate from `pool`, or from the default pools, even if it is in use already."""
    numba_plugin.install("numba_cuda_mlir.cuda", pool)


def uninstall() -> None:
    """Give it back the manager that it had, or else its own."""
    numba_plugin.uninstall("numba_cuda_mlir.cuda")
