"""Installing cudamem as other libraries' allocator.

Each adapter is a module with `install(pool)` and `uninstall()`, both safe to repeat. One whose
library copies host memory also has `route_copies(routing)` and `copy_obstacle()`.
`_cudamem_startup.libraries` lists them, and waits for their libraries to be imported.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from _cudamem_startup.libraries import BY_DEFAULT, LIBRARIES, Adapter, check_names
from cudamem.driver.errors import CudaError
from cudamem.memory.pool import MemPool
from cudamem.memory.use_pool import check_pool_for_libraries
from cudamem.runtime.options import env_flag

_installed: set[Adapter] = set()
# For an adapter that is yet to be installed: the pool that it was given for each device.
_chosen_pools: dict[Adapter, dict[int, MemPool]] = {}
_own_copies: set[Adapter] = set()  # those that were installed with `copies=False`


def copies_are_allowed() -> bool:
    """Return whether the environment lets host copies be routed."""
    return not env_flag("CUDAMEM_NO_COPIES")


def _route_copies(module: ModuleType, routing: bool) -> None:
    if hasattr(module, "route_copies"):
        module.route_copies(routing)


def _is_imported(adapter: Adapter) -> bool:
    return sys.modules.get(adapter.trigger) is not None


def _is_present(adapter: Adapter) -> bool:
    try:
        return (
            _is_imported(adapter)
            or sys.modules.get(adapter.package) is not None
            or find_spec(adapter.package) is not None
        )
    except ModuleNotFoundError:
        return False


def check_present(name: str) -> None:
    """Raise unless a library is installed. It is not imported."""
    if not any(map(_is_present, LIBRARIES[name])):
        raise ModuleNotFoundError(f"{name} is not installed", name=name)


def _in_service(pool: MemPool) -> bool:
    try:
        pool.stats()
    except (ValueError, CudaError):
        return False
    return True


def install_adapter(adapter: Adapter) -> None:
    """Install one adapter now, with the pools that were chosen for it and are still open."""
    adapter.stop_waiting()
    pools = list(filter(_in_service, _chosen_pools.pop(adapter, {}).values()))
    module = import_module(adapter.module)
    routing = adapter not in _own_copies and copies_are_allowed()
    for pool in pools or (None,):
        module.install(pool)
    _installed.add(adapter)
    _route_copies(module, routing)


def install(*names: str, pool: MemPool | None = None, copies: bool = True) -> tuple[str, ...]:
    """Make libraries allocate from cudamem, and return their names.

    `names` are of "cupy", "numba", "torch", "cuda.core" and "rmm", which are imported now. With
    none, it takes CuPy, Numba and PyTorch, each as it is imported, and prints a line for one that
    must keep its allocator. They use `pool` on its device, and else each device's default pool.
    Arrays that exist already stay valid. With `copies`, their large copies of pageable memory go
    through cudamem's copy engine.
    """
    check_names(names)
    if pool is not None:
        check_pool_for_libraries(pool)
    if not isinstance(copies, bool):
        raise TypeError(f"copies must be True or False, not {type(copies).__name__}")
    for name in names:
        check_present(name)
    covered = []
    for name in dict.fromkeys(names or BY_DEFAULT):
        adapters = LIBRARIES[name]
        present = list(filter(_is_present, adapters))
        at_once = (list(filter(_is_imported, present)) or present[:1]) if names else []
        for adapter in adapters:
            (_own_copies.discard if copies else _own_copies.add)(adapter)
            if pool is None:
                _chosen_pools.pop(adapter, None)
            else:
                _chosen_pools.setdefault(adapter, {})[pool.device.ordinal] = pool
            if adapter in at_once:
                install_adapter(adapter)
            else:
                adapter.install_on_import()
        if any(adapter in _installed or not _is_imported(adapter) for adapter in present):
            covered.append(name)
    return tuple(covered)


def uninstall(*names: str) -> None:
    """Give libraries their own allocators back; with no names, all of them.

    Live arrays stay valid. A library that has not been imported yet will keep its allocator.
    """
    check_names(names)
    for name in names or LIBRARIES:
        for adapter in LIBRARIES[name]:
            adapter.stop_waiting()
            _chosen_pools.pop(adapter, None)
            if adapter in _installed:
                module = import_module(adapter.module)
                _route_copies(module, routing=False)
                module.uninstall()
                _installed.discard(adapter)


def is_installed(name: str) -> bool:
    """Return whether a library allocates from cudamem now."""
    return any(adapter in _installed for adapter in LIBRARIES.get(name, ()))


def copy_obstacles() -> dict[str, str | None]:
    """Import each library that is present, and say why its copies cannot be routed, if so."""
    found: dict[str, str | None] = {}
    for name in BY_DEFAULT:
        for adapter in filter(_is_present, LIBRARIES[name]):
            try:
                found[adapter.trigger] = import_module(adapter.module).copy_obstacle()
            except Exception as error:  # it cannot be imported, or cannot take cudamem at all
                found[adapter.trigger] = str(error).strip().partition("\n")[0]
    return found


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
