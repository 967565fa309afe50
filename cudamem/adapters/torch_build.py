"""Compiling torch_allocator.cpp against the installed PyTorch, once for each version."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cudamem.adapters.registry import get_include

_SOURCE = Path(__file__).with_name("torch_allocator.cpp")
_FLAGS = ("-std=c++2a", "-O2", "-DNDEBUG", "-w", "-shared", "-fPIC")
_LIBRARIES = ("-lc10", "-lc10_cuda", "-ltorch_cuda")

# NVIDIA's runtime wheel, which PyTorch depends on, includes two headers that come only with nvcc.
# Host code needs nothing of them but these annotations.
_STAND_INS = {
    "host_config.h": "",
    "host_defines.h": """
        #pragma once
        #define __host__
        #define __device__
        #define __device_builtin__
        #define __cudart_builtin__
        #define CUDARTAPI
        #define CUDARTAPI_CDECL
        #define __align__(n) __attribute__((aligned(n)))
        #define __builtin_align__(n) __align__(n)
    """,
}


@dataclass(frozen=True)
class Target:
    """An installation of PyTorch."""

    folder: Path
    version: str
    cuda_major: int
    cxx11_abi: bool


def cache_folder() -> Path:
    """Return the folder that keeps what has been compiled."""
    root = os.environ.get("XDG_CACHE_HOME", "")
    return Path(root if os.path.isabs(root) else os.path.expanduser("~/.cache"), "cudamem")


def _key(target: Target) -> str:
    # Machines that share a home folder may differ in processor or C library.
    machine = (platform.machine(), platform.libc_ver())
    sources = [path.read_bytes() for path in (_SOURCE, Path(get_include(), "cudamem.h"))]
    recipe = (_FLAGS, _LIBRARIES, _STAND_INS)
    facts = (target.version, target.cuda_major, target.cxx11_abi, machine, sources, recipe)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise RuntimeError(
        f"cudamem needs a C++ compiler once for each version of PyTorch, and {missing}. Install "
        "one ('apt install g++', 'dnf install gcc-c++' or 'conda install cxx-compiler'), or name "
        "one in CXX."
    )


def _cuda_headers(target: Target) -> Path:
    major = target.cuda_major
    sites = [target.folder.parent, *map(Path, sys.path)]
    roots = [site / "nvidia" / name for site in sites for name in (f"cu{major}", "cuda_runtime")]
    roots += [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    roots += Path(sys.prefix).glob("targets/*")
    roots += map(Path, (sys.prefix, "/usr/local/cuda", "/usr"))
    for root in roots:
        try:
            header = (root / "include" / "cuda_runtime_api.h").read_bytes()
        except OSError:
            continue
        version = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", header)
        if version and int(version[1]) // 1000 == major:
            return root / "include"
    wheel = f"nvidia-cuda-runtime=={major}.*" if major >= 13 else f"nvidia-cuda-runtime-cu{major}"
    raise RuntimeError(
        f"cudamem needs the CUDA {major} runtime's headers once for each version of PyTorch. "
        f"Run \"pip install '{wheel}'\", or set CUDA_HOME to a CUDA {major} toolkit."
    )


def _command(target: Target) -> list[str]:
    headers = target.folder / "include"
    if not (headers / "torch/csrc/cuda/CUDAPluggableAllocator.h").is_file():
        raise RuntimeError(
            f"cudamem needs PyTorch's C++ headers, which are not in {headers}. Install a PyTorch "
            "that has them, as the wheels from 'pip install torch' do."
        )
    return [
        *_compiler(),
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(target.cxx11_abi)}",
        *(f"-I{folder}" for folder in (get_include(), headers, _cuda_headers(target))),
        str(_SOURCE),
    ]


def compile_shim(target: Target, output: Path, *options: str) -> None:
    """Compile the allocator to `output`, with further compiler `options`, or raise RuntimeError.

    Stand-in headers are written beside `output`, so give it a folder of its own.
    """
    command = [*_command(target), *options, f"-I{output.parent}", "-o", str(output)]
    stand_ins = output.parent / "crt"
    stand_ins.mkdir()
    for name, text in _STAND_INS.items():
        (stand_ins / name).write_text(text)
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(
            f"cudamem could not compile its allocator for PyTorch {target.version}. It is "
            f"written for PyTorch 2.11.\n{shlex.join(command)}\n{done.stderr[:4000]}"
        )


def build(target: Target) -> Path:
    """Return the allocator's shared library for `target`, compiling it unless it is cached."""
    library = cache_folder() / f"torch-{_key(target)}.so"
    if os.path.isfile(library):
        return library
    try:
        library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=library.parent)
    except OSError as error:
        raise RuntimeError(
            f"cudamem cannot write to {library.parent}; set XDG_CACHE_HOME to a folder of yours"
        ) from error
    # Each process builds apart and then renames, so none waits for a lock or loads half a file.
    with scratch as folder:
        output = Path(folder, library.name)
        # No search path is recorded: PyTorch has loaded these, and the CUDA runtime, already.
        compile_shim(target, output, f"-L{target.folder / 'lib'}", *_LIBRARIES)
        output.replace(library)
    return library
