"""Forms: what a source's rows are, and so what a batch of them looks like."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudamem.data.collating import Collator, Packing, Padding, Stacking
from cudamem.data.readers import Reader

INT64 = np.dtype(np.int64)


class Form:
    """Sources can be mixed if their forms are equal."""

    dtype: np.dtype[Any] = INT64

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of one row, with None for a length that varies."""
        return (None,)

    def collator(self, reader: Reader, most_rows: int, scattered: bool) -> Collator:
        """Return what makes batches of up to `most_rows` of a reader's rows."""
        raise NotImplementedError

    def batch(self, arrays: Iterator[Any], value: int | None) -> Any:
        """Return what the user gets, from the collator's arrays and its host value."""
        return next(arrays)


@dataclass(frozen=True, repr=False)
class FixedRows(Form):
    """Rows of one dtype and shape, which are stacked."""

    dtype: np.dtype[Any]
    row: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self.row

    def collator(self, reader: Reader, most_rows: int, scattered: bool) -> Collator:
        """Return what stacks the rows."""
        return Stacking(reader, self.dtype, self.row, scattered)

    def __repr__(self) -> str:
        return f"{self.row} {self.dtype}"


@dataclass(frozen=True, repr=False)
class RaggedRows(Form):
    """Documents as they are stored."""

    def collator(self, reader: Reader, most_rows: int, scattered: bool) -> Collator:
        """Refuse, since they make no array."""
        raise TypeError(
            "documents differ in length, so they do not make a batch as they are; "
            "give the loader Packed(docs, length) or Padded(docs)"
        )

    def __repr__(self) -> str:
        return "documents"


@dataclass(frozen=True, repr=False)
class PackedRows(Form):
    """Rows of `length` tokens, each made of pieces of documents."""

    length: int
    pad: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return (self.length,)

    def collator(self, reader: Reader, most_rows: int, scattered: bool) -> Collator:
        """Return what lays the pieces end to end and marks their bounds."""
        return Packing(reader, self.length, self.pad, most_rows)

    def batch(self, arrays: Iterator[Any], value: int | None) -> Any:
        """Return the dict of a packed batch."""
        return {
            "input_ids": next(arrays),
            "labels": next(arrays),
            "position_ids": next(arrays),
            "cu_seqlens": next(arrays),
            "max_seqlen": value,
        }

    def __repr__(self) -> str:
        return f"rows of {self.length} packed tokens (pad={self.pad})"


@dataclass(frozen=True, repr=False)
class PaddedRows(Form):
    """One document to a row."""

    max_length: int | None
    pad: int
    multiple: int

    def collator(self, reader: Reader, most_rows: int, scattered: bool) -> Collator:
        """Return what pads the documents to their batch's longest."""
        return Padding(reader, self.max_length or 2**63, self.pad, self.multiple)

    def batch(self, arrays: Iterator[Any], value: int | None) -> Any:
        """Return the dict of a padded batch."""
        return {"input_ids": next(arrays), "attention_mask": next(arrays)}

    def __repr__(self) -> str:
        options = f"max_length={self.max_length}, pad={self.pad}, multiple={self.multiple}"
        return f"padded documents ({options})"
