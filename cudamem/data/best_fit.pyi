from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Plan: TypeAlias = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]

def best_fit(lengths: NDArray[np.int64], length: int) -> _Plan: ...
