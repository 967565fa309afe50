"""Compiling the shim in torch_shim/ against the installed PyTorch, once for each version."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cudamem.adapters.registry import get_include

OLDEST, NEWEST = (2, 8), (2, 16)  # the releases that the shim is checked against

SOURCES = Path(__file__).with_name("torch_shim")
_CLASSES = {  # whose virtual functions the shim overrides
    "ATen/core/CachingHostAllocator.h": r"struct TORCH_API Host(?:Allocator|Stats) ",
    "c10/core/Allocator.h": r"struct C10_API Allocator ",
    "c10/cuda/CUDACachingAllocator.h": r"class CUDAAllocator ",
}
_FLAGS = ("-std=c++2a", "-O2", "-DNDEBUG", "-w", "-shared", "-fPIC", "-fvisibility=hidden")
_LIBRARIES = ("-lc10", "-lc10_cuda", "-ltorch_cpu")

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

    @classmethod
    def of(cls, torch: Any) -> "Target":
        """Describe an imported PyTorch that was built with CUDA."""
        return cls(
            folder=Path(torch.__path__[0]),
            version=f"{torch.__version__} ({torch.version.git_version})",
            cuda_major=int(torch.version.cuda.split(".")[0]),
            cxx11_abi=torch.compiled_with_cxx11_abi(),
        )

    @property
    def release(self) -> tuple[int, int]:
        """The major and minor version."""
        major, minor = re.findall(r"\d+", self.version)[:2]
        return int(major), int(minor)


def _dotted(release: tuple[int, int]) -> str:
    return "{}.{}".format(*release)


def cache_folder() -> Path:
    """Return the folder that keeps what has been compiled."""
    root = os.environ.get("XDG_CACHE_HOME", "")
    return Path(root if os.path.isabs(root) else os.path.expanduser("~/.cache"), "cudamem")


def _key(target: Target) -> str:
    # Machines that share a home folder may differ in processor or C library.
    machine = (platform.machine(), platform.libc_ver())
    paths = [*sorted(SOURCES.iterdir()), Path(get_include(), "cudamem.h")]
    sources = [path.read_bytes() for path in paths]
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


def _features(headers: Path) -> list[str]:
    """Define each HAS_<word> of the shim whose word the classes have. That suits nightlies too."""
    code = ""
    for name, start in _CLASSES.items():
        text = re.sub(r"//.*", "", (headers / name).read_text(errors="replace"))
        code += "".join(re.findall(start + r".*?\n};", text, re.DOTALL))
    shim = "".join(path.read_text() for path in SOURCES.iterdir())
    words = set(re.findall(r"\bHAS_(\w+)", shim)) & set(re.findall(r"\w+", code))
    return [f"-DHAS_{word}" for word in sorted(words)]


def _command(target: Target) -> list[str]:
    headers = target.folder / "include"
    if not all((headers / name).is_file() for name in _CLASSES):
        raise RuntimeError(
            f"cudamem needs PyTorch's C++ headers, which are not in {headers}. Install a PyTorch "
            "that has them, as the wheels from 'pip install torch' do."
        )
    return [
        *_compiler(),
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(target.cxx11_abi)}",
        "-DTORCH_RELEASE={}{:02}".format(*target.release),
        *_features(headers),
        *(f"-I{folder}" for folder in (get_include(), headers, _cuda_headers(target))),
    ]


def run_compiler(target: Target, output: Path, *arguments: str) -> None:
    """Make `output` from the files and options in `arguments`, or raise RuntimeError.

    Stand-in headers are written beside `output`, so give it a folder of its own.
    """
    command = [*_command(target), *arguments, f"-I{output.parent}", "-o", str(output)]
    stand_ins = output.parent / "crt"
    stand_ins.mkdir(parents=True)
    for name, text in _STAND_INS.items():
        (stand_ins / name).write_text(text)
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(
            f"cudamem could not compile its allocator for PyTorch {target.version}. It is written "
            f"for {_dotted(OLDEST)} to {_dotted(NEWEST)}.\n{shlex.join(command)}\n"
            f"{done.stderr[:4000]}"
        )


def link_options(target: Target) -> list[str]:
    """Return PyTorch's libraries. No search path is recorded, since PyTorch has loaded them."""
    return [f"-L{target.folder / 'lib'}", *_LIBRARIES]


def _compile(target: Target, folder: Path) -> list[str]:
    """Return the object files. A PyTorch that copies in another way still gets the allocator."""

    def compile_one(name: str) -> str:
        output = folder / name / f"{name}.o"
        run_compiler(target, output, "-c", str(SOURCES / f"{name}.cpp"))
        return str(output)

    with ThreadPoolExecutor() as threads:
        allocator, copies = (threads.submit(compile_one, name) for name in ("allocator", "copies"))
        return [allocator.result(), *([] if copies.exception() else [copies.result()])]


def build(target: Target) -> Path:
    """Return the allocator's shared library for `target`, compiling it unless it is cached."""
    if target.release < OLDEST:
        found = _dotted(target.release)
        raise RuntimeError(f"cudamem needs PyTorch {_dotted(OLDEST)} or newer, and this is {found}")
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
        run_compiler(target, output, *_compile(target, Path(folder)), *link_options(target))
        output.replace(library)
    return library
