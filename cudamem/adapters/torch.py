"""PyTorch's CUDA allocator. PyTorch itself is imported only by `install`."""

import contextlib
import functools
import gc
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from types import GeneratorType
from typing import Any

from cudamem.adapters import torch_random_state, torch_sharing
from cudamem.adapters.client import LASTING_STREAMS, client
from cudamem.adapters.torch_build import Target, build
from cudamem.adapters.torch_holders import largest_holders
from cudamem.adapters.torch_library import Reply, Shim, has_copy_hook
from cudamem.memory.pool import MemPool

# For history that was on before installing, since PyTorch does not tell its settings.
_INHERITED_HISTORY = {"stacks": "python", "max_entries": 1_000_000}

_client = client("torch", LASTING_STREAMS)
_client.fence_frees_over_context()
_lock = threading.RLock()
_shim: Shim | None = None
# PyTorch says which devices need each other's memory, once for each pair.
_client.peers = _peers = set[tuple[int, int]]()


def _bind() -> None:
    _client.bind()
    if _shim is not None:
        _shim.start()


def _prepare(device: int, peer: int) -> Reply:
    if peer >= 0:
        _peers.add((device, peer))
    _bind()
    return b"", None


def _name_holders(device: int) -> Reply:
    torch = import_module("torch")
    text = largest_holders(torch.cuda.memory_snapshot(), device, torch.__path__[0])
    return text.encode(errors="replace"), None


def _require_native_allocator(torch: Any) -> None:
    if torch.version.cuda is None:
        raise RuntimeError(f"PyTorch {torch.__version__} was built without CUDA")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise RuntimeError(f"the program has chosen PyTorch's {backend} allocator")
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        raise RuntimeError("PYTORCH_NO_CUDA_MEMORY_CACHING asks for no pool")


def _adopting(shim: Shim, function: Callable[[int], Any]) -> Callable[[int], Any]:
    @functools.wraps(function)
    def call(storage: int) -> Any:
        shim.adopt(storage)
        return function(storage)

    return call


def _continue_from_native(torch: Any, shim: Shim) -> None:
    """Carry on with what a program set up before the shim was there."""
    # Graph trees check that each of their storages has the current allocator's deleter.
    for name in ("_has_Standard_Deleter", "_free_And_Remove_DeleterFn"):
        setattr(torch._C, name, _adopting(shim, getattr(torch._C, name)))
    # A storage grows through the allocator that made it, as FSDP's do at every step.
    with torch._C.DisableTorchFunction():
        for item in gc.get_objects():
            if issubclass(type(item), torch.Tensor) and item.is_cuda:
                with contextlib.suppress(RuntimeError):  # it has no storage of its own
                    shim.adopt(item.untyped_storage()._cdata)
    if torch._C._cuda_isHistoryEnabled():
        torch.cuda.memory._record_memory_history(**_INHERITED_HISTORY)


def _open_mem_pools(torch: Any) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield the device and pool of each `use_mem_pool` block that any thread is in.

    PyTorch does not tell them, but each is a suspended generator.
    """
    code = inspect.unwrap(torch.cuda.use_mem_pool).__code__
    for item in gc.get_objects():
        if type(item) is GeneratorType and item.gi_code is code:
            names = inspect.getgeneratorlocals(item)
            if "device_index" in names:
                yield names["device_index"], names["pool"].id


def wrap_allocator() -> Shim:
    """Put the shim in front of PyTorch's allocator, unless it is. At first it only forwards."""
    global _shim
    torch = import_module("torch")
    with _lock:
        if _shim is None:
            _require_native_allocator(torch)
            _shim = Shim(
                build(Target.of(torch)),
                _client,
                has_listeners=torch.distributed.is_available()
                and torch.distributed.is_initialized(),
                prepare=_prepare,
                lend=torch_sharing.lend,
                borrow=torch_sharing.borrow,
                name_holders=_name_holders,
            )
            torch_sharing.mark_handles(torch)
            torch_random_state.keep_out_of_scopes(torch, _client)
            if torch.cuda.is_initialized():
                _continue_from_native(torch, _shim)
        return _shim


def install(pool: MemPool | None) -> None:
    """Make PyTorch allocate from `pool`, or from the default pools."""
    torch = import_module("torch")
    shim = wrap_allocator()
    _require_native_allocator(torch)
    _client.use(pool)
    if not torch.cuda.is_initialized():
        torch.cuda._lazy_call(_bind)  # not now, so that the program can still fork or choose GPUs
    else:
        # PyTorch may have enabled peer access between any two devices that it has used.
        used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        pairs = itertools.permutations(used, 2)
        _peers.update(pair for pair in pairs if torch.cuda.can_device_access_peer(*pair[::-1]))
        _bind()
        for device, identity in _open_mem_pools(torch):
            shim.inherit_pool(device, identity)
    shim.serve(True)


def uninstall() -> None:
    """Make PyTorch allocate from its own cache again."""
    if _shim is not None:
        _shim.serve(False)
        torch = import_module("torch")
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()  # which PyTorch's own allocator could not reach


def route_copies(routing: bool) -> None:
    """Start or stop routing PyTorch's host copies, and serving its pinned memory."""
    if _shim is not None:
        _shim.route_copies(routing)


def copy_obstacle() -> str | None:
    """Return why PyTorch's copies cannot be routed, if so. It may compile the shim."""
    torch = import_module("torch")
    _require_native_allocator(torch)
    if has_copy_hook(build(Target.of(torch))):
        return None
    return f"PyTorch {torch.__version__} lacks the hook that cudamem uses"
