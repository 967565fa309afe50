"""Numba-CUDA programs."""

from collections.abc import Callable

import numpy as np
from numba import cuda

from suite import driver
from suite.model import MIB
from suite.programs.arrays import Filter
from suite.programs.base import Call, Program

_SIDES = (6144, 4096, 5120, 4608)  # one grid for each stream
_STAGES, _SWEEPS = 3, 2
_BLOCK = (32, 8)


class Empty(Call):
    """Make and drop an array."""

    def __init__(self) -> None:
        super().__init__("empty(n, uint8)", 256, empty=cuda.device_array, n=MIB, uint8=np.uint8)


@cuda.jit
def _fill(grid, seed):
    x, y = cuda.grid(2)
    grid[y, x] = (x * 31 + y * 17 + x * y) % 251 + seed


@cuda.jit
def _sweep(old, new):
    x, y = cuda.grid(2)
    last = old.shape[0] - 1
    across = old[y, max(x - 1, 0)] + old[y, min(x + 1, last)]
    along = old[max(y - 1, 0), x] + old[min(y + 1, last), x]
    new[y, x] = (across + along) / 4


@cuda.jit
def _sum_columns(grid, sums):
    x = cuda.grid(1)
    total = 0.0
    for y in range(grid.shape[0]):
        total += grid[y, x]
    sums[x] = total


class Diffusion(Program):
    """Stencils on four streams. Each stage makes a grid, and drops one that kernels still read."""

    def __init__(self) -> None:
        self.streams = [cuda.stream() for _ in _SIDES]
        self.sums = [cuda.device_array(side, np.float64) for side in _SIDES]
        self.step(0)  # compiles the kernels

    def step(self, index: int, after_allocating: Callable[[], object] = tuple) -> None:
        grids = {}
        for stage in range(_STAGES + 1):
            for job, (side, stream) in enumerate(zip(_SIDES, self.streams, strict=True)):
                launch = (side // _BLOCK[0], side // _BLOCK[1]), _BLOCK, stream
                new = cuda.device_array((side, side), np.float32, stream=stream)
                after_allocating()
                if stage == 0:
                    _fill[launch](new, index + job)
                else:
                    for _ in range(_SWEEPS):
                        _sweep[launch](grids[job], new)
                        _sweep[launch](new, grids[job])
                    _sweep[launch](grids[job], new)
                grids[job] = new
                if stage == _STAGES:
                    _sum_columns[side // 32, 32, stream](new, self.sums[job])

    def results(self) -> np.ndarray:
        return np.concatenate([sums.copy_to_host() for sums in self.sums])

    def reserved(self) -> int:
        # Numba keeps no count, so watch the driver's over some untimed rounds.
        cuda.current_context().memory_manager.deallocations.clear()
        free = [driver.free_memory()]
        for index in range(3):
            self.step(index, lambda: free.append(driver.free_memory()))
        return free[0] - min(free)


class Smooth(Filter):
    """Upload a 206 MB grid, apply a stencil, and download the result."""

    def __init__(self) -> None:
        super().__init__(7168)
        self.reset()
        self.step(0)  # compiles the kernel

    def step(self, index: int) -> None:
        old, side = cuda.to_device(self.image), len(self.image)
        new = cuda.device_array_like(old)
        _sweep[(side // _BLOCK[0], side // _BLOCK[1]), _BLOCK](old, new)
        self.output = new.copy_to_host()
