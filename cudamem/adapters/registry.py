"""Installing cudamem as other libraries' allocator.

Each adapter is a module with `install(pool)` and `uninstall()`, both safe to repeat.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from cudamem.driver.errors import NotSupportedError
from cudamem.memory.pool import MemPool

# Each name, and the module whose import shows that a program uses that library.
LIBRARIES = {
    "cupy": "cupy",
    "numba": "numba.cuda",
    "torch": "torch",
    "cuda.core": "cuda.core",
    "rmm": "rmm",
}
_BY_DEFAULT = ("cupy", "numba")
_installed: dict[str, ModuleType] = {}


def check_names(names: tuple[str, ...]) -> None:
    """Raise unless each of `names` is a library that cudamem knows."""
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a library's name must be a str, not {type(name).__name__}")
        if name not in LIBRARIES:
            raise ValueError(f"unknown library {name!r}; choose from {', '.join(LIBRARIES)}")


def is_present(name: str) -> bool:
    """Return whether a library is installed, without importing it."""
    module = "numba" if name == "numba" else LIBRARIES[name]
    try:
        return sys.modules.get(module) is not None or find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def install(*names: str, pool: MemPool | None = None) -> tuple[str, ...]:
    """Make libraries allocate from cudamem, and return their names.

    `names` are of "cupy", "numba", "torch", "cuda.core" and "rmm"; with none, CuPy and Numba where
    they are installed. They use `pool` on its device, and else each device's default pool. Arrays
    that exist already stay valid. PyTorch must not have used the GPU yet.
    """
    check_names(names)
    if pool is not None:
        if not isinstance(pool, MemPool):
            raise TypeError(f"pool must be a MemPool, not {type(pool).__name__}")
        pool.stats()  # raises if it is closed
        if pool.backing == "driver":
            raise NotSupportedError("libraries cannot allocate from a DriverMemPool; use a MemPool")
    for name in names:
        if not is_present(name):
            raise ModuleNotFoundError(f"{name} is not installed", name=name)
    chosen = tuple(dict.fromkeys(names or filter(is_present, _BY_DEFAULT)))
    for name in chosen:
        adapter = import_module(f"cudamem.adapters.{name.replace('.', '_')}")
        adapter.install(pool)
        _installed[name] = adapter
    return chosen


def uninstall(*names: str) -> None:
    """Give libraries their own allocators back; with no names, all that allow it.

    Live arrays stay valid. Naming a library that cannot change back raises RuntimeError.
    """
    check_names(names)
    for name in names or tuple(_installed):
        if name in _installed:
            try:
                _installed[name].uninstall()
            except RuntimeError:
                if names:
                    raise
            else:
                del _installed[name]


def get_include() -> str:
    """Return the folder that holds cudamem.h."""
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")


def empty_caches() -> None:
    """Have the libraries that keep a cache of their own give it back to the driver."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    with suppress(Exception):  # our own shortage is the error to report
        if cupy is not None:
            cupy.get_default_memory_pool().free_all_blocks()
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
