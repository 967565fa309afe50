from typing import Any, final

import numpy as np

MAX_BYTES: int
PACKED_FP4: np.dtype[Any]

@final
class ItemType: ...

def dtype_name(dtype: np.dtype[Any]) -> str: ...
def is_native(dtype: np.dtype[Any]) -> bool: ...
