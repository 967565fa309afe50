"""Mix: sources of one form, drawn in given proportions."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike

from cudamem.data.base import Source
from cudamem.data.fields import as_source
from cudamem.data.ordering import parse_weights
from cudamem.data.readers import Interleaved, Reader
from cudamem.data.sampling import parse_count
from cudamem.data.storage import Storage


class Mix(Source):
    """`length` rows, shared out between `sources` in proportion to `weights`, and evenly spread.

    Each source is whatever a Loader takes. It gives its rows in order, and starts over if it runs
    out. By default the mix is just long enough to hold every row of each source that has a weight.
    """

    def __init__(
        self, sources: Sequence[Any], weights: ArrayLike, *, length: SupportsIndex | None = None
    ) -> None:
        if not isinstance(sources, (list, tuple)):
            raise TypeError(f"Mix takes a list of sources, not {type(sources).__name__}")
        if not sources:
            raise ValueError("Mix needs at least one source")
        # As decimals, so that 0.7 and 0.3 of 10 rows are exactly 7 and 3.
        exact = [
            Fraction(repr(w)) for w in parse_weights(weights, len(sources), "sources").tolist()
        ]
        total = sum(exact)
        shares = [weight / total for weight in exact]
        inner = [as_source(source) for source in sources]
        for number, (source, share) in enumerate(zip(inner, shares, strict=True)):
            if share and not source._rows:
                raise ValueError(f"source {number} has a weight, but no rows")
        if length is None:
            needs = zip(inner, shares, strict=True)
            length = max(math.ceil(source._rows / share) for source, share in needs if share)
        self._set_up(inner, _apportion(parse_count(length, "the mix's length", 0), shares))

    def _open(self, *arguments: Any) -> int:
        (self._counts,) = arguments
        first, *_ = forms = [repr(each._batch(iter(each._forms))) for each in self._inner]
        for number, (source, form) in enumerate(zip(self._inner, forms, strict=True)):
            if form != first or source._forms != self._inner[0]._forms:
                raise ValueError(
                    f"sources must be of one form to be mixed, but source 0 has {first} and "
                    f"source {number} has {form}"
                )
        rows, drawn = int(sum(self._counts)), zip(self._inner, self._counts, strict=True)
        self._forms = self._inner[0]._forms
        self._row_bytes = sum(source._row_bytes * count for source, count in drawn) // max(rows, 1)
        return rows

    def _readers(self, storage: Storage, scattered: bool) -> list[Reader]:
        rows = [source._rows for source in self._inner]
        readers = [source._readers(storage, scattered) for source in self._inner]
        return [Interleaved(alike, rows, self._counts) for alike in zip(*readers, strict=True)]

    def _batch(self, fields: Iterator[Any]) -> Any:
        return self._inner[0]._batch(fields)

    def _choices(self) -> tuple[Any, ...]:
        return *self._counts, *(source._rows for source in self._inner)


def _apportion(total: int, shares: list[Fraction]) -> list[int]:
    """Round each share of `total` down, and give what is left to the largest remainders."""
    counts = [math.floor(total * share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda n: counts[n] - total * shares[n])
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts
