"""What this process may use of the machine: CPUs, memory, descriptors, the node beside a GPU."""

import os
import resource

MAX_THREADS = 16


def _words(path: str) -> list[str]:
    try:
        with open(path, encoding="ascii") as file:
            return file.read().split()
    except OSError:
        return []


def _numbers(*paths: str) -> list[int]:
    return [int(word) for path in paths for word in _words(path) if word.isdigit()]


def usable_cpus() -> int:
    """Return the CPUs that the affinity mask and a container's quota leave."""
    cpus = len(os.sched_getaffinity(0))
    quota = _numbers("/sys/fs/cgroup/cpu.max") or _numbers(
        "/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2:
        cpus = min(cpus, quota[0] // quota[1])
    return max(cpus, 1)


def copy_threads() -> int:
    """Return how many threads, the caller included, may work on one copy."""
    text = os.environ.get("CUDAMEM_THREADS", "").strip()
    if not text:
        return min(usable_cpus(), MAX_THREADS)
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"CUDAMEM_THREADS must be a positive integer, not {text!r}")
    return min(int(text), MAX_THREADS)


def usable_memory() -> int:
    """Return the machine's RAM, or a container's limit where that is less."""
    limits = _numbers("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def descriptors_are_scarce(newest: int) -> bool:
    """Return whether a descriptor that was just opened is in the last quarter of those allowed."""
    return 0 <= 3 * resource.getrlimit(resource.RLIMIT_NOFILE)[0] <= 4 * newest


def numa_node(pci_bus_id: str) -> int:
    """Return the NUMA node of a PCI device, or -1 where it has none."""
    return next(iter(_numbers(f"/sys/bus/pci/devices/{pci_bus_id.lower()}/numa_node")), -1)
