"""The memory that PyTorch programs need, under PyTorch's allocator and under cudamem.

The cases belong to PyTorch, and give cudamem's cells too.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from suite import driver
from suite.installed import peak_reserved, under_cudamem
from suite.libraries.base import Library
from suite.model import GIB, MIB, Case, Cell, Role, Row, Settings, Target
from suite.programs.base import Program, make_program
from suite.turns import Variant, one_by_one

_GRAPHS = Row(
    "shared_graph_pool", "reserved by 16 graphs in one pool", "MiB", (Target("ratio", 1.1),)
)
_TRAINING = Row(
    "large_training",
    "card in use by a 1B model, on varying lengths",
    "GiB",
    (Target("ratio", 1), Target("ratio", None, "baseline")),
)
_POLL = 0.002  # seconds between readings of the free memory

_Variants = dict[tuple[str, str, Role], Variant]


def rows(settings: Settings) -> list[Row]:
    """Return the rows."""
    return [_GRAPHS, _TRAINING]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield PyTorch's cases."""
    if library.name == "torch":
        for row, measure in ((_GRAPHS, _graphs), (_TRAINING, _training)):
            yield Case((row.name,), partial(measure, library, settings), role="peer", forks=True)


def card_in_use(variant: Variant) -> Variant:
    """Return a variant whose figure is the greatest fall in the driver's free memory."""
    free: list[int] = []

    def watch() -> None:
        driver.start()
        while True:
            time.sleep(_POLL)
            free.append(driver.free_memory())

    def make() -> Program:
        driver.start()  # so that the context itself does not count
        free.append(driver.free_memory())
        threading.Thread(target=watch, daemon=True).start()
        return variant.make()

    def fall() -> int:
        if variant.reserved:
            variant.reserved()  # raises if another allocator served the program
        return free[0] - min(driver.free_memory(), *free)

    return replace(variant, make=make, reserved=fall)


def _expandable(torch: Library, make: Callable[[], Program]) -> Variant:
    pools = []

    def install() -> None:
        torch.start()
        pools.append(torch.pool("expandable", None))

    return Variant(make, install, lambda: pools[0].reserved_high())


def _cells(row: Row, variants: _Variants, unit: int, settings: Settings) -> Iterator[Cell]:
    outcomes = one_by_one(list(variants.values()), settings)
    for label, outcome in zip(variants, outcomes, strict=True):
        yield outcome.mark(Cell(row.name, *label, [outcome.reserved / unit]))


def _graphs(torch: Library, settings: Settings) -> Iterator[Cell]:
    def reserved() -> int:
        # PyTorch's count includes what its own allocator still holds beside cudamem's pool.
        return max(peak_reserved(), torch.api.cuda.max_memory_reserved())

    make = partial(make_program, "torch", "SharedGraphPool")
    variants: _Variants = {
        ("torch", "", "peer"): Variant(make),
        ("cudamem", "", "subject"): replace(under_cudamem(make, "torch"), reserved=reserved),
    }
    return _cells(_GRAPHS, variants, MIB, settings)


def _training(torch: Library, settings: Settings) -> Iterator[Cell]:
    make = partial(make_program, "torch", "LargeTransformer")
    variants: _Variants = {
        ("torch", "default", "baseline"): card_in_use(Variant(make)),
        ("torch", "expandable", "peer"): card_in_use(_expandable(torch, make)),
        ("cudamem", "", "subject"): card_in_use(under_cudamem(make, "torch")),
    }
    return _cells(_TRAINING, variants, GIB, settings)
