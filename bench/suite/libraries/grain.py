"""Grain's packers, whose batches PyTorch uploads."""

import os
from collections.abc import Iterator
from typing import Any

from suite import corpus
from suite.libraries.base import Guest, Way
from suite.libraries.torch import Torch

_SPLIT = "packed(source, n, length, experimental.ConcatThenSplitIterDataset)"
_WHOLE = (
    "packed(source, n, length, experimental.FirstFitPackIterDataset, length, num_packing_bins=8)"
)
_CLOSE = "batches.close()"


class Grain(Guest):
    """A worker process for each spare CPU, and no reading threads, which slow a cached file."""

    name = module = "grain"
    host = Torch()
    ways = (
        Way("packed", "batches", "concat then split", None, f"batches = {_SPLIT}", _CLOSE),
        Way("packed_whole", "batches", "first fit", None, f"batches = {_WHOLE}", _CLOSE),
    )

    def names(self) -> dict[str, Any]:
        return {"packed": self._packed, "experimental": self.api.experimental}

    def _packed(
        self,
        prefix: str,
        rows: int,
        length: int,
        packer: Any,
        most: int | None = None,
        **options: int,
    ) -> Iterator[dict[str, Any]]:
        """Yield batches for ever. First fit refuses long documents, so they are cut to `most`."""
        grain, torch = self.api, self.host.api
        documents = grain.MapDataset.source(corpus.Mapped(prefix, most)).shuffle(0).repeat()
        stream = documents.to_iter_dataset(grain.ReadOptions(0, 0))
        packed = packer(stream, length_struct={"input_ids": length}, **options).batch(rows)
        workers = max(len(os.sched_getaffinity(0)) - 2, 1)
        batches = iter(packed.mp_prefetch(grain.MultiprocessingOptions(workers, 2)))
        try:
            for batch in batches:
                yield {name: torch.from_numpy(array).cuda() for name, array in batch.items()}
        finally:
            batches.close()
