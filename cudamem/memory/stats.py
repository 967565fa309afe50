"""What a pool says about itself: its statistics, its report, and why it ran out."""

import resource
from dataclasses import dataclass

from cudamem.runtime.options import format_size

_PROCESS_LIMITS = (
    (resource.RLIMIT_AS, "address space", "-v"),
    (resource.RLIMIT_DATA, "host memory", "-d"),
)


@dataclass(frozen=True)
class PoolStats:
    """A pool at one moment. *Used* bytes are those asked for; *reserved* ones are held for them."""

    used_current: int
    used_high: int
    reserved_current: int
    reserved_high: int
    allocations: int
    """Blocks that are live now."""
    total_allocations: int
    """Blocks handed out since the pool was made."""
    address_space: int
    """Bytes of virtual addresses held, which cost no memory."""
    by_owner: dict[str, int]
    """Used bytes by owner, largest first."""

    @property
    def cached(self) -> int:
        """Reserved bytes that no live block uses."""
        return max(self.reserved_current - self.used_current, 0)


def _limit(size: int | None) -> str:
    return "none" if size is None else format_size(size)


def report(title: str, stats: PoolStats, max_size: int | None, threshold: int | None) -> str:
    """Return the table that `MemPool.report` gives."""
    rows = [
        ("", "now", "peak"),
        ("used", format_size(stats.used_current), format_size(stats.used_high)),
        *((f"  {owner}", format_size(size), "") for owner, size in stats.by_owner.items()),
        ("cached", format_size(stats.cached), ""),
        ("reserved", format_size(stats.reserved_current), format_size(stats.reserved_high)),
        ("live blocks", f"{stats.allocations:,}", ""),
        ("limit", _limit(max_size), ""),
        ("release threshold", _limit(threshold), ""),
    ]
    width = max(len(name) for name, _, _ in rows)
    lines = (f"  {name:<{width}} {now:>12} {peak:>12}".rstrip() for name, now, peak in rows)
    return "\n".join([title, *lines])


def out_of_memory(
    nbytes: int, place: str, stats: PoolStats, max_size: int | None, memory: tuple[int, int] | None
) -> str:
    """Explain a failed allocation. `memory` is the device's (free, total), if it is a device."""
    lines = [
        f"Out of memory: cannot allocate {format_size(nbytes)} ({nbytes} bytes) of {place}.",
        f"  The pool has {format_size(stats.used_current)} in use in {stats.allocations:,} blocks "
        f"and {format_size(stats.cached)} cached; its limit is {_limit(max_size)}.",
    ]
    advice = ["free buffers that you no longer need", "work in smaller pieces"]
    if memory is not None:
        free, total = memory
        outside = max(total - free - stats.reserved_current, 0)
        lines.append(
            f"  The device has {format_size(free)} free of {format_size(total)}; "
            f"{format_size(outside)} is held outside the pool, by the driver, other pools, "
            "libraries or processes."
        )
        if outside >= nbytes > free:
            advice.insert(0, "look for other processes with nvidia-smi")
    if stats.by_owner:
        largest = list(stats.by_owner.items())[:3]
        owners = ", ".join(f"{owner} {format_size(size)}" for owner, size in largest)
        lines.append(f"  Largest owners: {owners}.")
    if stats.cached >= nbytes:
        lines.append(
            "  The cached bytes share pages or slabs with live blocks, or belong to a captured "
            "graph that still exists."
        )
        advice.insert(0, "keep long-lived small buffers in a pool of their own")
    if max_size is not None and stats.reserved_current + nbytes > max_size:
        knob = "cudamem.pinned_pool().max_size" if "pinned" in place else "the pool's max_size"
        advice.insert(0, f"raise {knob}")
    elif memory is None or memory[0] >= nbytes:
        for which, what, flag in _PROCESS_LIMITS:
            if (most := resource.getrlimit(which)[0]) != resource.RLIM_INFINITY:
                lines.append(f"  The process's {what} is limited to {format_size(most)}.")
                advice.insert(0, f"raise ulimit {flag}")
    lines.append(f"  What to try: {'; '.join(advice)}.")
    return "\n".join(lines)
