"""Compile the installed cudamem's PyTorch allocator against the installed PyTorch's headers.

This needs no GPU, and a CPU build of PyTorch will do. Such a build has the CUDA headers but not the
libraries behind them, so nothing is linked.
"""

import sys
import tempfile
from importlib.metadata import distribution, version
from pathlib import Path

from cudamem.adapters.torch_build import Target, compile_shim

# A CPU build lacks the header that CMake generates, whose one setting matters only on Windows.
_NO_GENERATED_HEADER = "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"


def main() -> None:
    """Exit with the compiler's messages if the allocator does not compile."""
    torch = distribution("torch")
    target = Target(
        folder=Path(str(torch.locate_file("torch"))),
        version=torch.version,
        cuda_major=int(version("nvidia-cuda-runtime").split(".")[0]),
        cxx11_abi=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        try:
            compile_shim(target, Path(folder, "shim.o"), "-c", _NO_GENERATED_HEADER)
        except RuntimeError as error:
            sys.exit(str(error))
    print(f"The allocator compiles against PyTorch {target.version}")


if __name__ == "__main__":
    main()
