"""Numba-CUDA on cudamem's pool: temporaries on two streams, dropped while their kernels run."""

import numpy as np

import cudamem as cm

if not hasattr(np, "row_stack"):  # Numba-CUDA 0.30 needs it, and NumPy 2.5 dropped it
    np.row_stack = np.vstack

from numba import cuda

cm.install("numba")


@cuda.jit
def add_one(out, source):  # noqa: ANN001, ANN201
    """Write `source + 1` to `out`."""
    index = cuda.grid(1)
    if index < out.size:
        out[index] = source[index] + 1


results = []
for stream in (cuda.stream(), cuda.stream()):
    array = cuda.to_device(np.zeros(2**20, "float32"), stream=stream)
    for _ in range(10):
        out = cuda.device_array_like(array, stream=stream)
        add_one[4096, 256, stream](out, array)
        array = out
    results.append(array)

cuda.synchronize()
print([float(result[0]) for result in results])
print(cm.get_pool().report())
