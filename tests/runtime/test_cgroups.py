"""The limits of a job or container, read from made-up cgroup trees."""

import os

import pytest
from support import MIB

from cudamem.runtime import cgroups, host

V2 = [("/", "cg", "cgroup2 cgroup2 rw,nsdelegate")]
SLURM_V1 = "/slurm/uid_7/job_1"
LIMITS = {"memory.max": 64 * MIB, "cpu.max": "250000 100000"}
V1_CPU = {"cpu.cfs_quota_us": 200_000, "cpu.cfs_period_us": 100_000}


def v1(top):
    return [
        (top, "cpuset", "cgroup cgroup rw,cpuset"),
        (top, "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"),
        (top, "memory", "cgroup cgroup rw,memory"),
        ("/", "unified", "cgroup2 cgroup2 rw"),
    ]


# What /proc/self/cgroup says, the mounts, and the folders' files. Each leaves 2 CPUs and 64 MiB.
LAYOUTS = {
    "slurm-v2": (
        "0::/system.slice/slurmstepd.scope/job_1/step_0/user/task_0",
        V2,
        {
            "cg/system.slice/slurmstepd.scope/job_1": LIMITS,
            "cg/system.slice/slurmstepd.scope/job_1/step_0": {"memory.max": 128 * MIB},
            "cg/system.slice/slurmstepd.scope/job_1/step_0/user/task_0": {
                "memory.max": "max",
                "cpu.max": "max 100000",
            },
            "cg/system.slice/slurmstepd.scope/job_2": {"memory.max": MIB},
        },
    ),
    "slurm-v1": (
        f"5:cpuset:/other\n4:memory:{SLURM_V1}/step_0\n3:cpu,cpuacct:{SLURM_V1}/step_0\n0::/",
        v1("/"),
        {
            f"memory{SLURM_V1}": {"memory.limit_in_bytes": 64 * MIB},
            f"memory{SLURM_V1}/step_0": {"memory.limit_in_bytes": 2**63 - 4096},
            f"cpu,cpuacct{SLURM_V1}": V1_CPU,
            f"cpu,cpuacct{SLURM_V1}/step_0": {**V1_CPU, "cpu.cfs_quota_us": -1},
            "cpu,cpuacct/other": {**V1_CPU, "cpu.cfs_quota_us": 1000},
        },
    ),
    "systemd-high": (
        "0::/user.slice/run\\x2d1:a b.scope",
        [("/", "c g", "cgroup2 none rw")],
        {
            "c g/user.slice": {**LIMITS, "memory.max": 128 * MIB},
            "c g/user.slice/run\\x2d1:a b.scope": {"memory.high": 64 * MIB},
        },
    ),
    "docker-v2": ("0::/", V2, {"cg": LIMITS}),
    "docker-v2-with-init": ("0::/init.scope", V2, {"cg": LIMITS}),
    "docker-v1-under-a-hidden-limit": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        v1("/docker/abc"),
        {
            "memory": {"memory.stat": f"cache 5\nhierarchical_memory_limit {64 * MIB}"},
            "cpu,cpuacct": V1_CPU,
        },
    ),
    "a-namespace-over-the-hosts-mount": (
        "0::/",
        [("/../..", *V2[0][1:])],
        {
            "cg/jobs/ours": {**LIMITS, "cgroup.procs": "{pid}"},
            "cg/jobs/theirs": {"memory.max": MIB, "cgroup.procs": 0},
        },
    ),
    "another-groups-mount": (
        "0::/ours",
        [("/theirs", "theirs", "cgroup2 cgroup2 rw"), *V2],
        {"cg/ours": LIMITS, "theirs": {"memory.max": MIB}},
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def write(groups, mounts, folders):
        (tmp_path / "cgroup").write_text(groups + "\n")
        lines = ["20 1 8:1 / / rw - ext4 /dev/sda1 rw"]
        for top, folder, system in mounts:
            escaped = str(tmp_path / folder).replace(" ", "\\040")
            lines.append(f"30 20 0:30 {top} {escaped} rw shared:4 - {system}")
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        for folder, files in folders.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (tmp_path / folder / name).write_text(f"{value}\n".format(pid=os.getpid()))

    return write


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_least_limit_of_the_group_and_its_ancestors_counts(lay_out, layout):
    lay_out(*layout)
    assert (host.usable_cpus(), host.usable_memory()) == (2, 64 * MIB)


def test_a_fraction_of_a_cpu_is_one(lay_out):
    lay_out("0::/job", V2, {"cg/job": {"cpu.max": "50000 100000"}})
    assert host.usable_cpus() == 1


def test_with_no_limit_in_sight_the_machine_counts(lay_out):
    machine = 8, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (host.usable_cpus(), host.usable_memory()) == machine
    lay_out("0::/../moved", V2, {"cg": LIMITS})
    assert (host.usable_cpus(), host.usable_memory()) == machine
