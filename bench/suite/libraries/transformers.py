"""PyTorch's DataLoader with transformers' collators."""

import os
from collections.abc import Callable
from typing import Any

from suite import corpus
from suite.libraries.base import Guest, Way
from suite.libraries.torch import Torch

_UPLOAD = "({k: v.cuda(non_blocking=True) for k, v in b.items() if is_tensor(v)} for b in loader)"
_RESET = "loader = None"


class Transformers(Guest):
    """A persistent worker for each spare CPU, and pinned batches."""

    name = module = "transformers"
    host = Torch()
    ways = (
        Way("packed", _UPLOAD, "flattening", "extra", "loader = flat(source, n * length)", _RESET),
        Way("padded", _UPLOAD, "padding", None, "loader = padded(source, n, length)", _RESET),
    )

    def names(self) -> dict[str, Any]:
        return {"flat": self._flat, "padded": self._padded, "is_tensor": self.host.api.is_tensor}

    def _flat(self, prefix: str, tokens: int) -> Any:
        """Return a loader of about `tokens` in one row, with the same arrays as cudamem's."""
        collator = self.api.DataCollatorWithFlattening("np", return_flash_attn_kwargs=True)
        documents = corpus.Mapped(prefix, as_lists=True)
        return self._loader(documents, int(tokens / corpus.lengths(10_000).mean()), collator)

    def _padded(self, prefix: str, rows: int, length: int) -> Any:
        import tokenizers

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
        tokenizer = self.api.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
        collator = self.api.DataCollatorWithPadding(
            tokenizer, pad_to_multiple_of=8, return_tensors="np"
        )
        return self._loader(corpus.Mapped(prefix, length, as_lists=True), rows, collator)

    def _loader(self, documents: corpus.Mapped, size: int, collator: Callable[[Any], Any]) -> Any:
        data = self.host.api.utils.data
        return data.DataLoader(
            documents,
            size,
            shuffle=True,
            # The collators make NumPy arrays sooner than they make tensors.
            collate_fn=lambda rows: data.default_convert(dict(collator(rows))),
            num_workers=max(len(os.sched_getaffinity(0)) - 2, 1),
            persistent_workers=True,
            pin_memory=True,
            multiprocessing_context="fork",
        )
