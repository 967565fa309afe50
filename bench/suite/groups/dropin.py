"""Other libraries' programs, under their own allocators and with cudamem installed.

The cases belong to the library that runs the program, and give cudamem's cells too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from suite.installed import under_cudamem
from suite.libraries import LIBRARIES
from suite.libraries.base import Library
from suite.model import MIB, Case, Cell, Role, Row, Settings, Target
from suite.programs.base import Program, make_program
from suite.turns import Variant, take_turns

_CALL_WINDOW, _PROGRAM_WINDOW = 0.7, 1.8  # seconds for a row


@dataclass(frozen=True)
class Work:
    """A class in suite/programs/`library`.py. With a `call` target it is one call, in ns."""

    name: str
    library: str
    program: str
    title: str
    call: Target | None = None

    def rows(self) -> list[Row]:
        """Return the row for its time, and for a whole program the one for its memory."""
        if self.call:
            return [Row(self.name, self.title, "ns", (self.call,))]
        return [
            Row(self.name, self.title, "ms", (Target("ratio", 1.02),)),
            Row(f"{self.name}_reserved", "its peak reserved", "MiB", (Target("ratio", None),)),
        ]

    def make(self) -> Program:
        """Set the program up."""
        return make_program(self.library, self.program)


WORKS = (
    Work("numba_device_array", "numba", "Empty", "device_array of 1 MiB", Target("speedup", 1)),
    Work("cupy_empty", "cupy", "Empty", "cupy.empty of 1 MiB", Target("ratio", 1)),
    Work("torch_empty", "torch", "Empty", "torch.empty of 1 MiB", Target("ratio", 1)),
    Work("cupy_program", "cupy", "Analytics", "sort, FFT, matrix product, two streams, a graph"),
    Work("numba_streams", "numba", "Diffusion", "stencils on four streams"),
    Work("torch_convnet", "torch", "ConvNet", "train a convolutional net with cudnn.benchmark"),
    Work("torch_graph", "torch", "Captured", "train by replaying a captured graph"),
)


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    return [row for work in WORKS for row in work.rows()]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield a case for each of the library's programs."""
    for work in WORKS:
        if work.library == library.name:
            names = tuple(row.name for row in work.rows())
            yield Case(names, partial(measure, work, settings), role="peer", forks=True)


def _install_rmm() -> None:
    import rmm
    from numba import cuda
    from rmm.allocators.numba import RMMNumbaManager

    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 256 * MIB)
    rmm.mr.set_current_device_resource(pool)
    cuda.set_memory_manager(RMMNumbaManager)


def measure(work: Work, settings: Settings) -> Iterator[Cell]:
    """Yield the cells of every allocator."""
    against_rmm = work.name == "numba_device_array"
    under = partial(Variant, work.make)
    variants: dict[tuple[str, str, Role], Variant] = {
        (work.library, "", "shown" if against_rmm else "peer"): under(),
        ("cudamem", "", "subject"): under_cudamem(work.make, work.library),
    }
    if against_rmm and LIBRARIES["rmm"].installed():
        variants["rmm", "pool", "peer"] = under(_install_rmm)
    window, scale = (_CALL_WINDOW, 1e9) if work.call else (_PROGRAM_WINDOW, 1e3)
    if against_rmm:  # Numba's own manager has no pool, and takes most of each round
        window *= 3
    outcomes = take_turns(list(variants.values()), settings, window)
    for label, outcome in zip(variants, outcomes, strict=True):
        figures = [seconds * scale for seconds in outcome.seconds], [outcome.reserved / MIB]
        for row, samples in zip(work.rows(), figures, strict=False):
            yield outcome.mark(Cell(row.name, *label, samples))
