from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.buffers.device import DeviceBuffer

def read_file(
    path: str,
    descriptor: int,
    extents: Sequence[tuple[int, DeviceBuffer | NDArray[Any]]],
    *,
    stored: np.dtype[Any] | None = None,
    cast: np.dtype[Any] | None = None,
    direct: bool = False,
    progress: Callable[[int], object] | None = None,
) -> None: ...
def read_mapped(
    path: str,
    array: NDArray[Any],
    target: DeviceBuffer | NDArray[Any],
    *,
    cast: np.dtype[Any] | None = None,
    progress: Callable[[int], object] | None = None,
) -> None: ...
