from typing import Any, final

import numpy as np

MAX_BYTES: int

@final
class ItemType: ...

def is_native(dtype: np.dtype[Any]) -> bool: ...
