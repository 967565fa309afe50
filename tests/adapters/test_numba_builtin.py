"""Numba's built-in CUDA target, without Numba-CUDA or cuda-python, runs under `cudamem run`."""

from importlib.util import find_spec

import pytest
from support import rawcuda, run_python

import cudamem as cm

PROGRAM = """
import sys
sys.meta_path[:] = [each for each in sys.meta_path if "NumbaCuda" not in type(each).__name__]
sys.modules["cuda"] = None

import numpy as np, pytest, cudamem as cm
from numba import cuda

assert "numba_cuda" not in cuda.__file__
array = cuda.to_device(np.arange(1000))
copy = cuda.device_array_like(array)
copy.copy_to_device(array.copy_to_host())
assert cm.get_pool().stats().allocations == 2
assert copy[10:13].copy_to_host().tolist() == cm.asbuffer(copy)[10:13].to_host().tolist()
with pytest.raises(cuda.cudadrv.driver.CudaAPIError):
    cuda.device_array(2**50, "u1")
print(copy.copy_to_host().sum())
"""


@pytest.mark.skipif(find_spec("numba") is None, reason="needs Numba")
def test_its_arrays_come_from_the_pool(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    driver = rawcuda.library_path() if cm.testing.is_simulated() else None
    done = run_python("-m", "cudamem", "run", tmp_path / "program.py", NUMBA_CUDA_DRIVER=driver)
    assert (done.returncode, done.stdout) == (0, "499500\n"), done.stderr
