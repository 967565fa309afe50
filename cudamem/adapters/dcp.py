"""Storage for torch.distributed.checkpoint. The classes are in `io`, whose parts they use."""

from cudamem.io.dcp_reader import Reader
from cudamem.io.dcp_writer import Writer

__all__ = ["Reader", "Writer"]
