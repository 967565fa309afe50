from collections.abc import Sequence
from typing import final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from cudamem.data.best_fit import _Plan
from cudamem.data.orders import Order
from cudamem.data.storage import OpenColumn

@disjoint_base
class Reader:
    @property
    def most_spans(self) -> int: ...
    def lengths(self, rows: int) -> NDArray[np.int64]: ...

@final
class Regular(Reader):
    def __new__(cls, stored: OpenColumn, width: int) -> Regular: ...

@final
class Ragged(Reader):
    def __new__(cls, stored: OpenColumn, offsets: NDArray[np.int64]) -> Ragged: ...

@final
class Ordered(Reader):
    def __new__(cls, inner: Reader, order: Order) -> Ordered: ...

@final
class Interleaved(Reader):
    def __new__(
        cls, readers: Sequence[Reader], rows: Sequence[int], counts: Sequence[int]
    ) -> Interleaved: ...

@final
class Joined(Reader):
    def __new__(
        cls, documents: Reader, ends: NDArray[np.int64], length: int, most_spans: int
    ) -> Joined: ...

@final
class Fitted(Reader):
    def __new__(cls, documents: Reader, plan: _Plan, length: int, most_spans: int) -> Fitted: ...
