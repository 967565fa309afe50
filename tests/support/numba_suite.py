"""Run the memory tests that ship with Numba-CUDA, under the manager that the environment names.

A script as well as a plugin, so that the children that the IPC tests spawn import it first too.
"""

import sys
from importlib.util import find_spec

import numpy as np
import pytest

if not hasattr(np, "row_stack"):  # Numba-CUDA 0.30 needs it, and NumPy 2.5 dropped it
    np.row_stack = np.vstack

MODULES = [
    "cudadrv.test_array_attr",
    "cudadrv.test_cuda_array_slicing",
    "cudadrv.test_cuda_devicerecord",
    "cudadrv.test_cuda_driver",
    "cudadrv.test_cuda_memory",
    "cudadrv.test_cuda_ndarray",
    "cudadrv.test_deallocations",
    "cudadrv.test_events",
    "cudadrv.test_host_alloc",
    "cudadrv.test_pinned",
    "cudadrv.test_streams",
    "cudapy.test_cuda_array_interface",
    "cudapy.test_ipc",
]


@pytest.fixture(scope="class")
def initialize_from_pytest_config(request):
    """Stands in for the fixture of Numba's conftest.py, which its wheel lacks."""
    request.cls._dump_failed_filechecks = False


if __name__ == "__main__":
    names = [f"numba.cuda.tests.{module}" for module in MODULES]
    options = ["-q", "-o", "consider_namespace_packages=true", "-p", "no:cacheprovider"]
    # Outside the root folder, a test's id would not name its module.
    options.append(f"--rootdir={find_spec('numba_cuda').submodule_search_locations[0]}")
    sys.exit(pytest.main([*options, *sys.argv[1:], "--pyargs", *names], [sys.modules[__name__]]))
