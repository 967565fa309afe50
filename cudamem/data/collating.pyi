from typing import Any, final

import numpy as np
from typing_extensions import disjoint_base

from cudamem.data.readers import Reader

@disjoint_base
class Collator: ...

@final
class Stacking(Collator):
    def __new__(
        cls, reader: Reader, dtype: np.dtype[Any], shape: tuple[int, ...], scattered: bool
    ) -> Stacking: ...

@final
class Padding(Collator):
    def __new__(cls, reader: Reader, max_length: int, pad: int, multiple: int) -> Padding: ...

@final
class Packing(Collator):
    def __new__(cls, reader: Reader, length: int, pad: int, most_rows: int) -> Packing: ...

@final
class Requesting(Collator):
    def __new__(cls, reader: Reader, block: int) -> Requesting: ...
