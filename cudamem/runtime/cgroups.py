"""The limits of this process's control group and of those above it, in cgroup v1 and v2."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    """Return the files' numbers. "max" and -1, which mean no limit, are left out."""
    words = [word for path in paths for line in _lines(path) for word in line.split()]
    return [int(word) for word in words if word.isdecimal()]


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _mounts(controller: str) -> Iterator[tuple[PurePosixPath, Path]]:
    """Yield the group at the top of each mount of a hierarchy, and its folder. "" means v2."""
    for line in _lines(PROC / "mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, options = system.split(" ")[0], system.split(" ")[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            top, folder = map(_unescape, mount.split(" ")[3:5])
            yield PurePosixPath(top), Path(folder)


def _locate(group: PurePosixPath, top: PurePosixPath, folder: Path) -> Path | None:
    """Return a group's path below a mount, or None if the mount does not show it."""
    if group.is_relative_to(top):
        below = Path(group.relative_to(top))
        return None if ".." in below.parts else below
    if top.name == "..":
        # The mount is from outside our cgroup namespace, which hides the names in between.
        for outer in folder.glob("/".join("*" * top.parts.count(".."))):
            own = outer / group.relative_to("/")
            if os.getpid() in _numbers(own / "cgroup.procs"):
                return own.relative_to(folder)
    return None


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of every ancestor that can be seen."""
    for line in _lines(PROC / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for top, folder in _mounts(controller if controllers else ""):
            if (own := _locate(PurePosixPath(group), top, folder)) is not None:
                yield from (folder / level for level in (own, *own.parents))


def cpu_limits() -> Iterator[int]:
    """Yield each CPU quota, in whole CPUs."""
    for folder in _folders("cpu"):
        quota = _numbers(folder / "cpu.max") or _numbers(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            yield quota[0] // quota[1]


def memory_limits() -> Iterator[int]:
    """Yield each limit, in bytes, above which the process would be throttled or killed."""
    for folder in _folders("memory"):
        yield from _numbers(
            folder / "memory.max", folder / "memory.high", folder / "memory.limit_in_bytes"
        )
        for line in _lines(folder / "memory.stat"):  # v1 tells of ancestors that are hidden too
            if line.startswith("hierarchical_memory_limit "):
                yield int(line.split()[1])
