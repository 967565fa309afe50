"""Programs for `cudamem run` and `CUDAMEM_INSTALL`, with stand-ins for their libraries."""

import os

from support import run_python
from support.standins import CUPY, write_files

LIBRARIES = {
    "torch/__init__.py": "from torch import version\nfinished = True",
    "torch/version.py": "cuda = '13.0'",
    "numba/__init__.py": "",
    "numba/cuda/__init__.py": "finished = True",
    "numba_cuda_mlir/__init__.py": "finished = True",
    "rmm/__init__.py": "finished = True",
}
# Replaces the adapters with ones that say when they are called.
ADAPTERS = {
    "adapters/torch.py": """
        import torch
        def install(pool):
            print("installed torch", torch.finished)
        def uninstall():
            print("uninstalled torch")
    """,
    "adapters/numba.py": """
        import numba.cuda
        def install(pool):
            print("installed numba", numba.cuda.finished)
    """,
    "adapters/numba_cuda_mlir.py": """
        import numba_cuda_mlir
        def install(pool):
            print("installed mlir", numba_cuda_mlir.finished)
    """,
    "adapters/rmm.py": """
        import rmm
        def install(pool):
            print("installed rmm", rmm.finished)
    """,
    "spy.py": """
        import os, sys, cudamem.adapters
        # A real Numba-CUDA would put itself in the place of the stand-in.
        sys.meta_path[:] = [f for f in sys.meta_path if "numba" not in type(f).__module__]
        cudamem.adapters.__path__.insert(0, os.path.join(os.path.dirname(__file__), "adapters"))
    """,
}


def cudamem_run(*arguments, **env):
    return run_python("-m", "cudamem", "run", *arguments, **env)


def outcome(done):
    return done.returncode, done.stdout, done.stderr


def write_script(folder, source, files=()):
    """Write a script, with the stand-in libraries and any other files beside it."""
    write_files(folder, {**CUPY, **LIBRARIES, **ADAPTERS, **dict(files), "script.py": source})
    return folder / "script.py"


def path_with(folder):
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
