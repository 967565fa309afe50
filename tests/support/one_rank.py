"""Calling torch.distributed.checkpoint with no process group."""

import contextlib
import warnings
from collections.abc import Iterator

from torch.distributed.checkpoint import CheckpointException


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    """Raise the rank's own exception, in place of the one that PyTorch wraps it in."""
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    try:
        yield
    except CheckpointException as error:
        ((cause, _),) = error.failures.values()
        raise cause from None
