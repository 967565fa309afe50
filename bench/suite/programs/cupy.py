"""CuPy programs."""

import cupy
import numpy as np

from suite.model import MIB
from suite.programs.arrays import Filter
from suite.programs.base import Call, Program

_SIDE = 4096
_SORTED = (16_000_000, 5_300_000, 11_700_000, 2_900_000, 14_100_000, 8_200_000)


class Empty(Call):
    """Make and drop an array."""

    def __init__(self) -> None:
        super().__init__("empty(n, uint8)", 1024, empty=cupy.empty, n=MIB, uint8=np.uint8)


class Analytics(Program):
    """Sorts of varying size on one stream, and FFTs, matrix products and a graph on another."""

    tolerance = 1e-5

    def __init__(self) -> None:
        self.data = cupy.asarray(np.random.default_rng(0).random(_SIDE**2, np.float32))
        self.weights = self.data[: (_SIDE // 2 + 1) * 2048].reshape(-1, 2048)
        self.drive, self.state = (self.data[: 4 * MIB].copy() for _ in range(2))
        # CuPy's pool would hand a graph's temporaries to later work on the stream that captured it,
        # so that stream does nothing else.
        self.sorting, self.filtering, self.capturing = (
            cupy.cuda.Stream(non_blocking=True) for _ in range(3)
        )
        cupy.cuda.Device().synchronize()
        with self.capturing:
            self._relax()  # compiles the kernels
            self.capturing.synchronize()
            self.capturing.begin_capture()
            self._relax()
            self.graph = self.capturing.end_capture()
        self.step(0)

    def _relax(self) -> None:
        for _ in range(4):
            cupy.add(cupy.tanh(self.state) * 0.5, self.drive, out=self.state)

    def step(self, index: int) -> None:
        self.outputs = []
        for batch, count in enumerate(_SORTED):
            scale = 1 + (index + batch) % 7 / 8  # so that stale memory gives other results
            with self.filtering:
                spectrum = cupy.abs(cupy.fft.rfft((self.data * scale).reshape(_SIDE, _SIDE)))
                self.outputs.append(spectrum.dot(self.weights).sum())
                del spectrum
                cupy.multiply(self.data[: self.drive.size], scale, out=self.drive)
                self.graph.launch(self.filtering)
                self.outputs.append(self.state.sum())
            with self.sorting:
                ordered = cupy.sort(self.data[:count] * scale)
                self.outputs += [ordered[: count // 2].sum(), ordered[count // 2 :].sum()]
                del ordered

    def results(self) -> list[float]:
        return [float(output) for output in self.outputs]

    def reserved(self) -> int:
        # The pool shrinks only when memory runs out, so its size is its peak.
        return cupy.get_default_memory_pool().total_bytes()


class Blur(Filter):
    """Upload a 256 MiB image, apply a Gaussian filter, and download the result."""

    def __init__(self) -> None:
        from cupyx.scipy.ndimage import gaussian_filter  # slow, and only this program needs it

        super().__init__(8192)
        self.filter = gaussian_filter
        self.reset()
        self.step(0)  # compiles the kernels

    def step(self, index: int) -> None:
        self.output = cupy.asnumpy(self.filter(cupy.asarray(self.image), sigma=2))
