"""What this process may use of the machine: CPUs, memory, descriptors, the node beside a GPU."""

import os
import re
import resource

from cudamem.runtime import cgroups

MAX_THREADS = 16
# How torchrun, Open MPI, MPICH and Slurm say how many tasks a machine has. Slurm adds more text.
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def usable_cpus() -> int:
    """Return the CPUs that the affinity mask and the quota of a container or job leave."""
    return max(min([len(os.sched_getaffinity(0)), *cgroups.cpu_limits()]), 1)


def copy_threads() -> int:
    """Return how many threads, the caller included, may work on one copy."""
    text = os.environ.get("CUDAMEM_THREADS", "").strip()
    if not text:
        return min(usable_cpus(), MAX_THREADS)
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"CUDAMEM_THREADS must be a positive integer, not {text!r}")
    return min(int(text), MAX_THREADS)


def has_local_peers() -> bool:
    """Return whether a launcher has started other ranks of this job on this machine."""
    counts = (re.match("[0-9]{1,9}", os.environ.get(name, "")) for name in _LOCAL_SIZES)
    return any(count and int(count[0]) > 1 for count in counts)


def usable_memory() -> int:
    """Return the machine's RAM, or the limit of a container or job where that is less."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroups.memory_limits()])


def descriptors_are_scarce(newest: int) -> bool:
    """Return whether a descriptor that was just opened is in the last quarter of those allowed."""
    return 0 <= 3 * resource.getrlimit(resource.RLIMIT_NOFILE)[0] <= 4 * newest


def numa_node(pci_bus_id: str) -> int:
    """Return the NUMA node of a PCI device, or -1 where it has none."""
    try:
        with open(f"/sys/bus/pci/devices/{pci_bus_id.lower()}/numa_node", "rb") as file:
            return int(file.read())
    except (OSError, ValueError):
        return -1
