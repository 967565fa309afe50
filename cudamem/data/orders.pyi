from typing import final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

@disjoint_base
class Order:
    def __new__(cls, length: int) -> Order: ...
    @property
    def length(self) -> int: ...
    def rows(self, first: int, count: int) -> list[int]: ...

@final
class Sliced(Order):
    def __new__(cls, length: int, start: int, step: int) -> Sliced: ...

@final
class Listed(Order):
    def __new__(cls, length: int, indices: NDArray[np.int64]) -> Listed: ...

@final
class Shuffled(Order):
    def __new__(cls, length: int, seed: int, epoch: int) -> Shuffled: ...

@final
class Drawn(Order):
    def __new__(cls, length: int, seed: int, epoch: int, totals: NDArray[np.float64]) -> Drawn: ...

@final
class Blocks(Order):
    def __new__(
        cls, length: int, seed: int, epoch: int, lanes: int, block: int, mixed: bool
    ) -> Blocks: ...
