"""Whether a NumPy array's memory is still there, which NumPy does not always see to."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.interop.tensors import is_tensor
from cudamem.io.arrays import byte_bounds

# An array holds no export of these, unless it was made by np.frombuffer.
_CLOSABLE = (mmap.mmap, bytearray)


def _root_of(array: NDArray[Any]) -> NDArray[Any]:
    """Return the first array over this memory. Stride tricks put an object between two."""
    base = array.base
    if not isinstance(base, np.ndarray):
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return _root_of(base) if isinstance(base, np.ndarray) else array


def owning_tensor(array: NDArray[Any]) -> Any:
    """Return the tensor whose `numpy()` the array views, or None."""
    owner = _root_of(array).base
    return owner if is_tensor(owner) else None


def hold_memory(array: NDArray[Any], name: str) -> object:
    """Return what keeps the array's owner from being closed or resized, or raise if it has been."""
    whole = _root_of(array)
    owner: Any = whole.base
    gone = ValueError(f"{name}: its memory has been closed, freed or moved since it was made")
    if is_tensor(owner):
        storage = owner.untyped_storage()
        held, low, high = storage, storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    else:
        try:
            held = np.frombuffer(owner, np.uint8) if isinstance(owner, _CLOSABLE) else whole
        except ValueError:
            raise gone from None
        low, high = byte_bounds(held)
    first, last = byte_bounds(array)
    if array.size and not low <= first <= last <= high:
        raise gone
    # Reading does not show every cut, since what is lost from the last page reads as zeros.
    mapped = isinstance(whole, np.memmap) and isinstance(owner, mmap.mmap)
    if mapped and owner.size() < whole.offset + whole.nbytes:  # type: ignore[attr-defined]
        raise ValueError(f"{name}: the file was cut short while it was being read")
    return held
