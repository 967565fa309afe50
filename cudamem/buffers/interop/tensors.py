"""PyTorch tensors, which export their bytes even where those are not their values."""

import sys
from typing import Any


def is_tensor(source: object) -> bool:
    """Return whether `source` is a PyTorch tensor, without importing PyTorch."""
    return isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dense(tensor: Any) -> bool:
    """Return whether a tensor keeps its values as one strided array."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not special


def untracked(source: Any) -> Any:
    """Return `source` outside autograd, since PyTorch exports no tensor that requires grad."""
    return source.detach() if getattr(source, "requires_grad", False) is True else source


def resolved(source: Any) -> Any:
    """Like `untracked`, for a reader: a lazy negation or conjugation is carried out, in a copy."""
    if is_tensor(source) and (source.is_conj() or source.is_neg()) and is_dense(source):
        require_storage(source)
        return source.detach().resolve_conj().resolve_neg()
    return untracked(source)


def require_storage(tensor: Any) -> None:
    """Raise ValueError unless a dense tensor's storage holds all its items."""
    if not tensor.numel():
        return
    try:
        storage = tensor.untyped_storage()
        stored = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:  # as inside vmap
        stored = 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    items = tensor.storage_offset() + sum((length - 1) * step for length, step in steps) + 1
    if stored < (needed := items * tensor.element_size()):
        raise ValueError(
            f"this tensor needs {needed} bytes of storage, but has {stored}: its memory has been "
            "freed, as FSDP does between uses, or was never allocated"
        )


def plain(source: Any) -> Any:
    """Return `source`, ready to export, or raise if it is a tensor whose bytes are not its values.

    A tensor is returned as a new view, which keeps its storage even if `source` is given another.
    """
    if not is_tensor(source):
        return source
    if not is_dense(source):
        raise TypeError(
            f"this {type(source).__name__} has no dense array of values: it is sparse, nested, "
            "quantized or meta, or a subclass that stores them in its own way"
        )
    if source.is_conj() or source.is_neg():
        raise ValueError(
            "this tensor is a lazily conjugated or negated view, so its bytes are not its values; "
            "call resolve_conj().resolve_neg() on it first"
        )
    require_storage(source)
    return source if source.requires_grad else source.detach()


def current_stream(ordinal: int) -> int:
    """Return the handle of PyTorch's current stream on a device, once it has been imported."""
    cuda = sys.modules["torch.cuda"]
    started = hasattr(cuda, "current_stream") and cuda.is_initialized()  # it may be half imported
    return int(cuda.current_stream(ordinal).cuda_stream) if started else 0
