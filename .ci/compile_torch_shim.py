"""Compile the installed cudamem's PyTorch shim against the oldest and the newest PyTorch.

It also fails if one of PyTorch's allocators has a virtual function that the shim neither implements
nor forwards. Only headers are needed, so it needs no GPU and links nothing. With folders that hold
a `torch` package as arguments, it uses those instead of downloading the two releases.
"""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions, version
from pathlib import Path

from cudamem.adapters.torch_build import NEWEST, OLDEST, SOURCES, Target, run_compiler

# A CPU build lacks the header that CMake generates, whose one setting matters only on Windows.
_NO_GENERATED_HEADER = "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"


def download(release: tuple[int, int], folder: Path) -> Path:
    """Unpack a release's wheel, without the gigabytes that it depends on."""
    requirement = "torch=={}.{}.0".format(*release)
    options = ["--quiet", "--no-deps", "--no-cache", "--python", sys.executable]
    install = [sys.executable, "-m", "uv", "pip", "install", *options, "--target", str(folder)]
    subprocess.run([*install, requirement], check=True)
    return folder


def inherited_virtuals(class_dump: str, name: str) -> list[str]:
    """Return the entries of a class's table that are PyTorch's, from GCC's dump of classes."""
    table = class_dump.split(f"Vtable for cudamem::{name}\n")[1].split("\n\n")[0]
    entries = re.findall(r"\(int \(\*\)\(\.\.\.\)\)([A-Za-z_].*)", table)
    if not entries:
        sys.exit(f"the compiler's table has no functions:\n{table}")
    return [entry for entry in entries if not entry.startswith("cudamem::")]


def check(site: Path, scratch: Path) -> None:
    """Exit with a message unless the shim covers the PyTorch in `site`."""
    (torch,) = distributions(name="torch", path=[str(site)])
    cuda_major = int(version("nvidia-cuda-runtime").split(".")[0])
    target = Target(site / "torch", torch.version, cuda_major, cxx11_abi=True)
    for source, name in (("allocator.cpp", "Forwarder"), ("copies.cpp", "PinnedAllocator")):
        dump = scratch / name / "classes"
        options = "-fsyntax-only", f"-fdump-lang-class={dump}", _NO_GENERATED_HEADER
        try:
            run_compiler(target, dump.with_name("shim.o"), str(SOURCES / source), *options)
        except RuntimeError as error:
            sys.exit(str(error))
        if missing := inherited_virtuals(dump.read_text(), name):
            sys.exit(f"For PyTorch {target.version}, {name} lacks {', '.join(missing)}")
    print(f"The shim compiles against PyTorch {target.version}, and covers every virtual function")


def main() -> None:
    """Check each folder in the arguments, or else the oldest and the newest release."""
    for source in list(map(Path, sys.argv[1:])) or (OLDEST, NEWEST):
        with tempfile.TemporaryDirectory() as folder:
            site = source if isinstance(source, Path) else download(source, Path(folder, "site"))
            check(site, Path(folder))


if __name__ == "__main__":
    main()
