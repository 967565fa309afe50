"""Programs that know nothing of cudamem, alone and as `cudamem run` would run them.

The cases belong to the library that runs the program, and give cudamem's cells too.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from suite import files
from suite.groups.data import link
from suite.installed import under_cudamem
from suite.libraries.base import Library
from suite.libraries.raw import RawDriver
from suite.model import GIB, MIB, Case, Cell, Row, Settings, Target
from suite.programs.base import Program, make_program
from suite.timing import rates, scaled
from suite.turns import Variant, take_turns

_WINDOW = 1.5  # seconds for a row
_WARM_UP, _LEAST = 1, 3  # rounds, some of which take seconds


@dataclass(frozen=True)
class Work:
    """A class under suite/programs/, and how many times as fast it should be under cudamem."""

    name: str
    title: str
    library: str
    program: str  # module.Class
    speedup: float | None
    tensors: tuple[int, int] | tuple[()] = ()  # how many it copies, and their bytes in all
    more: tuple[Target, ...] = ()
    needs: tuple[str, ...] = ()  # modules beside the library
    folder: Callable[[Settings], AbstractContextManager[Any]] | None = None  # what it reads
    memory: bool = False  # whether its peak memory gets a row too

    def rows(self) -> list[Row]:
        """Return the row for its speed, and any for its memory."""
        targets = (*self.more, Target("speedup", self.speedup))
        speed = Row(self.name, self.title, "GB/s" if self.tensors else "ms", targets)
        peak = Row(f"{self.name}_reserved", "its peak reserved", "MiB", (Target("ratio", None),))
        return [speed, peak] if self.memory else [speed]

    def make(self, *arguments: Any) -> Program:
        """Set the program up."""
        program = make_program(*self.program.split("."), *arguments)
        program.one_cpu = False  # cudamem copies with helper threads
        return program


def _checkpoint(settings: Settings) -> AbstractContextManager[Any]:
    return files.llama_checkpoint(settings.scratch / "llama", 1 if settings.smoke else 24)


def _of_link(share: float | None) -> tuple[Target]:
    return (Target("speedup", share, "limit"),)


_UPLOAD, _DOWNLOAD = "torch_tensors.Upload", "torch_tensors.Download"
_ONE, _MANY = (1, GIB), (128, 4 * GIB)

WORKS = (
    Work("run_cuda", "x.cuda() on 1 GiB", "torch", _UPLOAD, None, _ONE, _of_link(0.85)),
    Work("run_cpu", "x.cpu() on 1 GiB", "torch", _DOWNLOAD, 18, _ONE),
    Work("run_cuda_many", ".cuda() on 128 x 32 MiB", "torch", _UPLOAD, 3.5, _MANY, _of_link(None)),
    Work("run_cpu_many", ".cpu() on 128 x 32 MiB", "torch", _DOWNLOAD, 12, _MANY),
    Work("run_cupy_filter", "asarray 256 MiB, a Gaussian filter, asnumpy", "cupy", "cupy.Blur", 5),
    Work(
        "run_numba_stencil", "to_device 206 MB, a stencil, copy_to_host", "numba", "numba.Smooth", 5
    ),
    Work(
        "run_round_trip",
        "a 2.4 GB model to the GPU, a forward pass, and back",
        "torch",
        "torch_models.RoundTrip",
        5,
    ),
    Work(
        "run_from_pretrained",
        "transformers loads a cached 3.4 GB checkpoint",
        "torch",
        "torch_models.Pretrained",
        3.8,
        needs=("transformers", "accelerate"),
        folder=_checkpoint,
    ),
    Work(
        "run_cpu_offload",
        "a forward pass of a 2.4 GB model under cpu_offload",
        "torch",
        "torch_models.Offload",
        1.6,
        needs=("accelerate",),
    ),
    Work(
        "run_resnet", "ResNet-50 on four batches from RAM", "torch", "torch_resnet.Inference", 1.4
    ),
    Work("run_training", "train a transformer", "torch", "torch.Transformer", 0.98, memory=True),
)


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    return [row for work in WORKS for row in work.rows()]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield a case for each of the library's programs that has what it needs."""
    for work in WORKS:
        if work.library == library.name and all(map(find_spec, work.needs)):
            names = tuple(row.name for row in work.rows())
            yield Case(names, partial(_measure, work, settings), role="peer", forks=True)


def _measure(work: Work, settings: Settings) -> Iterator[Cell]:
    link_bytes = settings.size(GIB)
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(work.folder(settings))] if work.folder else []
        make = partial(work.make, *work.tensors, *folders)
        variants = [Variant(make), under_cudamem(make)]
        if any(target.against == "limit" for target in work.more):
            variants.append(Variant(partial(link.Link, link_bytes), compared=False))
        theirs, ours, *links = take_turns(variants, settings, _WINDOW, _WARM_UP, _LEAST)
    for outcome, library, role in ((theirs, work.library, "peer"), (ours, "cudamem", "subject")):
        seconds = outcome.seconds
        speed = rates(work.tensors[1], seconds) if work.tensors else scaled(seconds, 1e3)
        for row, samples in zip(work.rows(), (speed, [outcome.reserved / MIB]), strict=False):
            yield outcome.mark(Cell(row.name, library, "", role, samples))
    for outcome in links:
        yield outcome.mark(
            RawDriver().cell(work.name, link.WAY, rates(link_bytes, outcome.seconds))
        )
