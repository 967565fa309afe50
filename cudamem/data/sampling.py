"""Which positions of an epoch each rank reads at each step."""

import os
import sys
from dataclasses import dataclass
from typing import NamedTuple, SupportsIndex

from cudamem.runtime.options import parse_integer

# What SLURM, Open MPI, MPICH and Intel MPI, MVAPICH, Flux, jsrun, PMIx and Cray's PALS set, and its
# value in a job of one task.
_LAUNCHERS = {
    "SLURM_NTASKS": 1, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0, "OMPI_COMM_WORLD_SIZE": 1,
    "PMI_SIZE": 1, "MV2_COMM_WORLD_SIZE": 1, "FLUX_JOB_SIZE": 1, "JSM_NAMESPACE_SIZE": 1,
    "PMIX_RANK": 0, "PALS_RANKID": 0,
}  # fmt: skip


class Step(NamedTuple):
    """One batch: `size` positions from `first`, when all ranks together have read `position`."""

    epoch: int
    position: int
    first: int
    size: int
    following: int
    """The position after it."""


@dataclass(frozen=True)
class Schedule:
    """At each step the ranks take consecutive batches of the epoch's one global order."""

    rows: int
    batch_size: int
    rank: int
    world_size: int
    even: bool
    drop_last: bool

    def step(self, epoch: int, position: int) -> Step | None:
        """Return this rank's step from `position`, or None if its epoch is over."""
        left, size = self.rows - position, self.batch_size
        if left >= size * self.world_size:
            following = position + size * self.world_size
            return Step(epoch, position, position + self.rank * size, size, following)
        if self.even:  # a short step for all, filled up from the epoch's start
            share = size = -(-left // self.world_size)
        else:
            share = min(size, left - self.rank * size)
        if share <= 0 or (self.drop_last and (self.even or share < size)):
            return None
        return Step(epoch, position, position + self.rank * size, share, self.rows)

    def after(self, step: Step) -> Step | None:
        """Return the step after `step` in its epoch."""
        return self.step(step.epoch, step.following)

    def steps(self) -> int:
        """Return how many steps this rank takes in a whole epoch."""
        whole, left = divmod(self.rows, self.batch_size * self.world_size)
        return whole + (self.step(0, self.rows - left) is not None)


def parse_count(value: SupportsIndex, name: str, least: int, limit: int = 2**62) -> int:
    """Return `value` as an int from `least` up to `limit`, which is excluded."""
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not bool")
    number = parse_integer(value, name)
    if not least <= number < limit:
        raise ValueError(f"{name} must be from {least} to {limit - 1}, not {number}")
    return number


def _launched_as() -> tuple[int, int] | None:
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not rank and world_size in ("", "1"):
        if not world_size:
            _require_single_task()
        return None
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ValueError(
            f"RANK and WORLD_SIZE must both be numbers, not {rank!r} and {world_size!r}; "
            "or pass rank and world_size"
        )
    return int(rank), int(world_size)


def _require_single_task() -> None:
    """A launcher's tasks may share one job or each run their own, and nothing here says which."""
    for name, alone in _LAUNCHERS.items():
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > alone:
            raise ValueError(
                f"this is one of several tasks ({name}={value}), and nothing says whether they "
                "share the rows. Initialise torch.distributed before the first loop, or pass "
                "rank= and world_size= to share them, or world_size=1 to read them all"
            )


def parse_place(
    rank: SupportsIndex | None, world_size: SupportsIndex | None
) -> tuple[int | None, int | None]:
    """Check a loader's `rank` and `world_size`, either of which may be left to `find_place`."""
    if world_size is None:
        return None if rank is None else parse_count(rank, "rank", 0), None
    world_size = parse_count(world_size, "world_size", 1)
    if rank is None:
        return 0 if world_size == 1 else None, world_size
    return parse_count(rank, f"rank (in a world of {world_size})", 0, world_size), world_size


def find_place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and world size: as given, else torch.distributed's, else torchrun's."""
    if rank is None or world_size is None:
        found = _launched_as()
        if found is None and world_size is not None:
            raise ValueError("world_size needs a rank, and no launcher has set one")
        found = found or (0, 1)
        rank = found[0] if rank is None else rank
        world_size = found[1] if world_size is None else world_size
    world_size = parse_count(world_size, "world_size", 1)
    return parse_count(rank, f"rank (in a world of {world_size})", 0, world_size), world_size
