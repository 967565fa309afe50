"""PyTorch's CUDA allocator. PyTorch itself is imported only by `install`."""

import ctypes
import threading
from importlib import import_module
from pathlib import Path

from cudamem.adapters.client import API_ADDRESS, LASTING_STREAMS, client
from cudamem.adapters.torch_build import Target, build
from cudamem.memory.pool import MemPool

_TOO_LATE = (
    "it is too late to install cudamem in PyTorch, which has used CUDA or been given another "
    "allocator already; call cudamem.install('torch') first, or start with 'cudamem run'"
)
_Prepare = ctypes.CFUNCTYPE(
    ctypes.c_bool, ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
)

_client = client("torch", LASTING_STREAMS)
_lock = threading.Lock()
_library: ctypes.CDLL | None = None
# PyTorch says which devices need each other's memory, once for each pair.
_client.peers = _peers = set[tuple[int, int]]()


def _bind() -> None:
    _client.bind()
    if _library is not None:
        _library.cudamem_torch_mark_bound()


def _prepare(device: int, peer: int, message: int, capacity: int) -> bool:
    try:
        _bind()
        if peer >= 0:
            _client.pool(device).set_access(peer, "read_write")
            _peers.add((device, peer))
    except BaseException as error:  # nothing can be raised through C++
        text = f"cudamem: {type(error).__name__}: {error}".encode()[: capacity - 1] + b"\0"
        ctypes.memmove(message, text, len(text))
        return False
    return True


_callback = _Prepare(_prepare)


def _replace_allocator() -> None:
    global _library
    torch = import_module("torch")
    if torch.version.cuda is None:
        raise RuntimeError(f"PyTorch {torch.__version__} was built without CUDA")
    if torch.cuda.is_initialized():
        raise RuntimeError(_TOO_LATE)
    target = Target(
        folder=Path(torch.__path__[0]),
        version=f"{torch.__version__} ({torch.version.git_version})",
        cuda_major=int(torch.version.cuda.split(".")[0]),
        cxx11_abi=torch.compiled_with_cxx11_abi(),
    )
    library = ctypes.CDLL(str(build(target)))
    library.cudamem_torch_install.argtypes = [ctypes.c_void_p, ctypes.c_void_p, _Prepare]
    library.cudamem_torch_install.restype = ctypes.c_bool
    if not library.cudamem_torch_install(API_ADDRESS, _client.address, _callback):
        raise RuntimeError(_TOO_LATE)
    _library = library
    torch.cuda._lazy_call(_bind)  # not now, so that the program can still fork or choose its GPUs


def install(pool: MemPool | None) -> None:
    """Make PyTorch allocate from `pool`, or from the default pools.

    The first call must come before PyTorch uses CUDA. Later ones only change the pool.
    """
    with _lock:
        if _library is None:
            _replace_allocator()
        _client.use(pool)


def uninstall() -> None:
    """Raise RuntimeError, since PyTorch keeps an allocator until the process ends."""
    raise RuntimeError("PyTorch cannot change back to its own allocator")
