"""What the programs that turn one NumPy array into another share."""

import numpy as np

from suite.programs.base import Program


class Filter(Program):
    """Makes `output` from `image`. Both are square float32 arrays on the host."""

    def __init__(self, side: int) -> None:
        self.image = np.random.default_rng(0).random((side, side), np.float32)

    def reset(self) -> None:
        """Drop the last output, and change the image so that old bytes are wrong."""
        self.output = None
        self.image += 1

    def results(self) -> np.ndarray:
        """Return an exact sum of each row's bits."""
        return self.output.view(np.uint32).sum(axis=1, dtype=np.uint64)
