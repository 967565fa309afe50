"""What `load`'s `dtype` means for each stored array."""

from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

from cudamem.buffers.items import dtype_name
from cudamem.io.arrays import native_dtype
from cudamem.io.formats.files import File, Stored, read_as, type_name
from cudamem.transfer.casts import FLOAT_NAMES

Cast: TypeAlias = np.dtype[Any] | Literal["out"] | None


def parse_cast(dtype: Any, has_out: bool) -> Cast:
    """Check a `dtype` argument, which may be PyTorch's."""
    if dtype is None:
        return None
    if isinstance(dtype, str) and dtype == "out":
        if not has_out:
            raise ValueError("dtype='out' casts to the types of the arrays in out, so it needs out")
        return "out"
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    wanted = native_dtype(dtype)
    if not can_cast(wanted):
        names = ", ".join(sorted(FLOAT_NAMES))
        raise TypeError(f"dtype must be 'out' or one of {names}, not {wanted}")
    return wanted


@cache
def _name(dtype: np.dtype[Any]) -> str:
    return dtype_name(dtype)  # NumPy takes microseconds to give one


def can_cast(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is one of the floating-point types that convert to each other."""
    return _name(dtype) in FLOAT_NAMES


def new_dtype(stored: np.dtype[Any], cast: Cast) -> np.dtype[Any]:
    """Return the dtype of a new array for a stored one."""
    if not isinstance(cast, np.dtype) or "float" not in _name(stored):
        return native_dtype(stored)
    if not can_cast(stored):
        raise TypeError(f"it is {_name(stored)}, which cannot be cast; load it without dtype")
    return cast


def for_target(file: File, stored: Stored, target: np.dtype[Any], cast: Cast) -> Stored:
    """Return `stored` as it is to be read into an array of dtype `target`, or raise TypeError."""
    castable = can_cast(stored.dtype) and can_cast(target)
    if castable and cast is not None:
        if isinstance(cast, np.dtype) and cast != native_dtype(target):
            raise TypeError(f"it is {target}, but dtype asks for {cast}; pass dtype='out'")
        return stored
    dtype = read_as(stored.dtype, target)
    if dtype is None:
        if cast is None:
            rule = "nothing is cast" + " without dtype='out'" * castable
        else:
            rule = "only floating-point arrays are cast"
        raise TypeError(f"it is {target}, but {file.path} has {type_name(stored.dtype)}; {rule}")
    return stored if dtype is stored.dtype else stored._replace(dtype=dtype)
