"""PyTorch programs that only move tensors between the host and the GPU."""

from collections.abc import Iterable

import torch
from torch import Tensor

from suite.model import KIB, MIB
from suite.programs.base import Program

_PRIME = 2**31 - 1


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Return a number for each tensor, which depends on its bytes and on each 4 KiB's place."""
    sums = []
    for tensor in tensors:
        pages = tensor.detach().flatten().view(torch.int64).view(-1, 4 * KIB // 8).sum(1)
        places = torch.arange(1, 2 * len(pages), 2, device=pages.device)
        sums.append((pages * places).sum() % _PRIME)
    return torch.stack(sums).tolist()


def _distinct_tensors(count: int, nbytes: int, device: str) -> list[Tensor]:
    # A random MiB plus a number for each repeat, since gigabytes of random numbers take seconds.
    torch.manual_seed(0)
    block = torch.randint(2**62, (MIB // 8,), device=device)
    repeats = torch.randint(2**62, (count, nbytes // count // MIB, 1), device=device)
    return [block + numbers for numbers in repeats]


class Upload(Program):
    """`.cuda()` on `count` ordinary tensors, of `nbytes` in all."""

    def __init__(self, count: int, nbytes: int) -> None:
        self.sources, self.copies = _distinct_tensors(count, nbytes, "cpu"), []

    def reset(self) -> None:
        while self.copies:
            self.copies.pop().zero_()  # the next round gets the same memory

    def step(self, index: int) -> None:
        self.copies = [tensor.cuda() for tensor in self.sources]

    def results(self) -> list[int]:
        return checksums(self.copies)


class Download(Program):
    """`.cpu()` on `count` tensors, of `nbytes` in all."""

    def __init__(self, count: int, nbytes: int) -> None:
        self.sources = _distinct_tensors(count, nbytes, "cuda")

    def reset(self) -> None:
        self.copies = []
        for tensor in self.sources:
            tensor.add_(1)  # so that the last round's bytes are wrong

    def step(self, index: int) -> None:
        self.copies = [tensor.cpu() for tensor in self.sources]

    def results(self) -> list[int]:
        return checksums(self.copies)
