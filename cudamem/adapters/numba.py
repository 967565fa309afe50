"""The adapter for `numba.cuda`, which is Numba's built-in CUDA target or Numba-CUDA.

`NUMBA_CUDA_MEMORY_MANAGER=cudamem.adapters.numba` also serves numba-cuda-mlir, which can be
installed without Numba. So importing this module imports neither.
"""

from functools import partial

from cudamem.adapters import numba_plugin
from cudamem.adapters.numba_plugin import MemoryManager
from cudamem.memory.pool import MemPool

_numba_memory_manager = MemoryManager

route_copies = partial(numba_plugin.route_copies, "numba.cuda")
copy_obstacle = partial(numba_plugin.copy_obstacle, "numba.cuda")


def install(pool: MemPool | None) -> None:
    """Make Numba allocate from `pool`, or from the default pools, even if it is in use already."""
    numba_plugin.install("numba.cuda", pool)


def uninstall() -> None:
    """Give Numba back the manager that it had, or else its own."""
    numba_plugin.uninstall("numba.cuda")
