"""A state dict as it is now, for torch.distributed.checkpoint's `async_save`."""

import copy
import threading
import time
import weakref
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from cudamem.driver.runtime_lock import fork_safe
from cudamem.io.arrays import await_downloads
from cudamem.io.contents import readable
from cudamem.io.gpu_views import Array
from cudamem.io.snapshots import Snapshot

_PYTORCHS_THREADS = ("AsyncCheckpointExecutor", "ThreadPoolExecutor")  # each ends with its save


class _Staged(UserDict[str, Any]):
    """A state dict of CPU tensors that are still being downloaded. Any use of it waits for them."""

    def __init__(self, state: dict[str, Any], arrays: list[Any]) -> None:
        self._state, self._arrays = state, arrays
        self.older_threads = set(threading.enumerate())
        self.user: threading.Thread | None = None

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        self.user = threading.current_thread()
        while self._arrays:
            await_downloads(self._arrays[-1])
            del self._arrays[-1:]
        return self._state

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)

    def is_being_saved(self) -> bool:
        user = self.user
        if user is None or user is threading.current_thread():
            return False
        return user.name.startswith(_PYTORCHS_THREADS) and user.is_alive()


# The latest of each thread that has staged one, by its identifier.
_in_flight: "weakref.WeakValueDictionary[int, _Staged]" = fork_safe(weakref.WeakValueDictionary())


def note_handover() -> None:
    """Find the thread that PyTorch has started for this thread's state dict.

    It may be long before that one uses it, since it may first have to start a process.
    """
    if (staged := _in_flight.get(threading.get_ident())) is not None:
        for thread in set(threading.enumerate()) - staged.older_threads:
            if staged.user is None and thread.name.startswith(_PYTORCHS_THREADS):
                staged.user = thread


def await_earlier_saves() -> None:
    """Wait until PyTorch has finished with the state dicts that were staged for other threads.

    That bounds the snapshots, and keeps the saves in order and their collectives apart.
    """
    while any(staged.is_being_saved() for staged in list(_in_flight.values())):
        time.sleep(0.001)


def _tensors(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, ShardedTensor):
        yield from (shard.tensor for shard in value.local_shards())
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, seen)


def _as_tensor(array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    carrier = f"i{array.itemsize}" if array.itemsize <= 8 else array.dtype  # NumPy lacks bfloat16
    return torch.from_numpy(array.view(carrier)).view(dtype)


def _with_staged_shards(tensor: ShardedTensor, memo: dict[int, Any]) -> torch.Tensor:
    """Its own deep copy ignores the memo, and so would clone the shards on the GPU."""
    staged = torch.Tensor._make_wrapper_subclass(type(tensor), tensor.size(), dtype=tensor.dtype)
    vars(staged).update(vars(tensor), _local_shards=copy.deepcopy(tensor.local_shards(), memo))
    return staged


def stage(state: dict[str, Any]) -> Any:
    """Return a deep copy of `state` whose tensors are on the CPU."""
    await_earlier_saves()
    tensors: list[torch.Tensor] = []
    arrays: list[Array] = []
    found = list(_tensors(state, set()))
    sharded = [tensor for tensor in found if isinstance(tensor, ShardedTensor)]
    for tensor in (tensor for tensor in found if not isinstance(tensor, ShardedTensor)):
        with suppress(TypeError, BufferError):  # a sparse or quantized one copies itself
            arrays.append(readable(tensor._local_tensor if isinstance(tensor, DTensor) else tensor))
            tensors.append(tensor)
    with Snapshot(arrays, libraries=(), may_stay=False) as snapshot:
        copies: list[Any] = snapshot.arrays.copy()
    memo: dict[int, Any] = {}
    for tensor, array in zip(tensors, copies, strict=True):
        staged = _as_tensor(array, tensor.dtype)
        if isinstance(tensor, DTensor):
            staged = DTensor(staged, tensor._spec, requires_grad=False)
        memo[id(tensor)] = staged
    memo |= {id(tensor): _with_staged_shards(tensor, memo) for tensor in sharded}
    result = _Staged(copy.deepcopy(state, memo), copies)
    _in_flight[threading.get_ident()] = result
    return result
