"""Checking that NumPy has stored a value as it was given. It wraps and cuts in silence."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


def is_complex(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is complex. Those of ml_dtypes do not all say so by their kind."""
    return "complex" in dtype.name


def _same_real(stored: NDArray[Any], given: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    same = (np.isnan(stored) == np.isnan(given)) & (np.isinf(stored) == np.isinf(given))
    if dtype.itemsize > 1:
        return same
    # A type with neither infinity nor NaN gives its largest value for anything larger.
    limits = import_module("ml_dtypes").finfo(dtype)
    half_step = 2.0 ** (limits.maxexp - 2) * float(limits.eps)
    return same & (~np.isfinite(given) | (abs(given) <= float(limits.max) + half_step))


def _same_number(stored: NDArray[Any], given: NDArray[Any]) -> Any:
    wide, wanted = (
        each.astype(complex if each.dtype.kind in "OV" or each.itemsize < 16 else np.clongdouble)
        for each in (stored, given)
    )
    same = _same_real(wide.real, wanted.real, stored.dtype)
    if is_complex(stored.dtype):
        return same & _same_real(wide.imag, wanted.imag, stored.dtype)
    return same & (wanted.imag == 0)


def _same_time(stored: NDArray[Any], value: Any) -> Any:
    # pandas' times have nanoseconds, which NumPy drops when it takes them for Python's.
    given = np.asarray(value.to_numpy() if hasattr(value, "to_numpy") else value)
    if given.dtype.kind in "biuf":  # a count of the stored unit
        return stored.astype(np.int64).astype(object) == given.astype(object)
    if given.dtype.kind != stored.dtype.kind:
        given = given.astype(stored.dtype.kind + "8")  # in the unit that it has itself
    return (stored.astype(given.dtype) == given) | (np.isnat(stored) & np.isnat(given))


def _check_records(stored: NDArray[Any], value: Any) -> None:
    if stored.ndim:
        rows = np.broadcast_to(np.array(value, _as_objects(stored.dtype)), stored.shape)
        for index in np.ndindex(stored.shape):
            _check_records(stored[(*index, ...)], rows[index])
        return
    if isinstance(value, np.void | np.ndarray) and value.dtype.names and value.ndim == 0:
        value = tuple(value[name] for name in value.dtype.names)
    for place, name in enumerate(stored.dtype.names or ()):
        check_fit(stored[name], value[place] if isinstance(value, tuple) else value)


def _as_objects(record: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([(name, object) for name in record.names or ()])


def check_fit(stored: NDArray[Any], value: Any) -> None:
    """Raise unless the array `stored` holds `value`, but for the rounding of floats."""
    dtype = stored.dtype
    if dtype.names is not None:
        return _check_records(stored, value)
    given = np.asarray(value)
    if dtype.kind in "SU":
        same = stored == given.astype(dtype.kind)
    elif dtype.kind in "mM":
        same = _same_time(stored, value)
    elif dtype.type is np.void:
        same = (len(value) if isinstance(value, bytes) else given.itemsize) <= dtype.itemsize
    elif given.dtype.kind in "SU" or value is None:
        raise TypeError(f"cannot fill a buffer of {dtype} with {value!r}")
    elif "float" in dtype.name or is_complex(dtype):
        same = _same_number(stored, given)
    else:
        same = stored.astype(object) == given.astype(object)
    if not np.all(same):
        raise ValueError(f"{value!r} does not fit in {dtype}")
