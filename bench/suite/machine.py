"""Describes the machine that the figures come from."""

import contextlib
import ctypes
import os
import platform
import re
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from suite import driver
from suite.isolation import in_child
from suite.model import KIB


def _search(path: str, pattern: str) -> str:
    try:
        match = re.search(pattern, Path(path).read_text(encoding="utf-8"))
    except OSError:
        match = None
    return match[1] if match else "unknown"


def _describe() -> Iterator[dict[str, Any]]:
    driver.call("cuInit", 0)
    name = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), 0)
    gpu = name.value.decode()
    cuda = driver.fetch("cuDriverGetVersion")
    yield {
        "gpu": gpu,
        "simulated": "simulat" in gpu.lower() or driver.path().endswith("libcuda_sim.so"),
        "driver": _search("/proc/driver/nvidia/version", r"\s(\d{3,}\.[\d.]+)\s"),
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
        "cpu": _search("/proc/cpuinfo", r"model name\s*: (.*)"),
        "cpus": len(os.sched_getaffinity(0)),
        "huge_pages": _search("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
    signal.pause()


@contextlib.contextmanager
def held_open() -> Iterator[dict[str, Any]]:
    """Give the description, from a process that then keeps the driver open, with no context.

    Without persistence mode, the driver would otherwise bring the card up again for every child.
    """
    with contextlib.closing(in_child(_describe, timeout=60)) as items:
        yield next(items)


def one_cpu_per_core() -> list[int]:
    """Return one of the CPUs that this process may use on each physical core."""
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        path = f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        siblings = _search(path, r"(\S+)")
        cores.setdefault(cpu if siblings == "unknown" else siblings, cpu)
    return list(cores.values())


def hold_to_two_cpus() -> None:
    """Keep this thread, and those that it starts, on two physical cores."""
    os.sched_setaffinity(0, one_cpu_per_core()[-2:])


def move_to_last_cpu() -> None:
    """Move this thread to the last CPU that it may use, and leave it free to move on."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    os.sched_setaffinity(0, allowed)


def resident_bytes() -> int:
    """Return the RAM that this process occupies."""
    pages = int(Path("/proc/self/statm").read_text(encoding="ascii").split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def resident_bytes_outside(path: Path) -> int:
    """Return the RAM that this process occupies, pinned too, but for its mappings of a file."""
    maps = Path("/proc/self/smaps").read_text(encoding="utf-8", errors="replace")
    found = re.findall(r"^([0-9a-f]+-[^\n]*).*?^Rss: +(\d+) kB", maps, re.MULTILINE | re.DOTALL)
    return sum(int(kib) for line, kib in found if not line.endswith(f"/{path.name}")) * KIB
