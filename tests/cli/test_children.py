"""The processes that a program starts inherit `cudamem run`, each with its own trace and report."""

import json
import os
import re
from functools import partial

import pytest
from support import MIB, run_python
from support.launching import cudamem_run, write_script
from support.standins import CUPY, write_files

from cudamem.cli.trace_reader import read_trace

TORCHRUN = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN.append("--local-addr=127.0.0.1")


@pytest.fixture
def script(tmp_path):
    return partial(write_script, tmp_path)


@pytest.fixture
def out(tmp_path_factory):
    """A folder for traces and temporary files, whose path leaves room for a socket's."""
    return tmp_path_factory.mktemp("out")


def observed(out, *command, name="run.csv", **env):
    done = cudamem_run("--record", out / name, "--report", *command, TMPDIR=out, **env)
    assert done.returncode == 0, done.stderr
    return done


def traces(out):
    """Each file's name, with N for the process, and the sizes that it has allocations of."""
    return sorted(
        (
            re.sub(r"pid\d+", "pidN", path.name),
            [row.nbytes for row in read_trace(path) if row.op == "alloc"],
        )
        for path in out.iterdir()
    )


def titles(done):
    lines = [line for line in done.stderr.splitlines() if not line.startswith(" ")]
    return sorted(re.sub(r"pid \d+", "pid N", line).split(" (")[0] for line in lines)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "subprocess"])
def test_each_child_has_its_own_limit_trace_and_report(script, out, method):
    source = """
        import multiprocessing, subprocess, sys, threading, cupy

        def work(mib):
            if not mib:
                assert "libcuda" not in open("/proc/self/maps").read()
                return
            kept = cupy.cuda.alloc(mib << 20)
            try:
                cupy.cuda.alloc(mib << 20)
            except MemoryError:
                print("limited", flush=True)
            def last():
                threading.main_thread().join()
                cupy.cuda.alloc(8)
            threading.Thread(target=last).start()

        if __name__ == "__main__" and sys.argv[1].isdigit():
            work(int(sys.argv[1]))
        elif __name__ == "__main__":
            for mib in (0, 40, 41):
                if sys.argv[1] == "subprocess":
                    subprocess.run([sys.executable, __file__, str(mib)], check=True)
                    continue
                child = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=[mib])
                child.start()
                child.join()
                assert child.exitcode == 0
            work(42)
    """
    done = observed(out, "--max-size", "64MiB", script(source), method, name="run.csv.gz")
    assert done.stdout == "limited\n" * 3
    assert traces(out) == [
        ("run.csv.gz", [42 * MIB, 8]),
        ("run.pidN.gpu0.csv.gz", [40 * MIB, 8]),
        ("run.pidN.gpu0.csv.gz", [41 * MIB, 8]),
    ]
    assert titles(done) == ["MemPool on device 0", *["[pid N] MemPool on device 0"] * 2]
    reporting = set(re.findall(r"pid (\d+)", done.stderr))
    assert reporting == set(re.findall(r"pid(\d+)", " ".join(os.listdir(out))))


@pytest.mark.parametrize("end", ["os._exit(0)", "sys.exit()"])
def test_a_fork_leaves_its_parents_trace_and_report_alone(script, out, end):
    source = f"""
        import os, sys, warnings, cupy
        warnings.simplefilter("ignore", DeprecationWarning)  # that the driver has threads
        kept = cupy.cuda.alloc(100)
        if not os.fork():
            {end}
        assert os.wait()[1] == 0
        cupy.cuda.alloc(200)
    """
    assert titles(observed(out, script(source), name="run.csv.gz")) == ["MemPool on device 0"]
    assert traces(out) == [("run.csv.gz", [100, 200])]


@pytest.mark.sim
def test_each_device_and_each_pool_after_a_reset_has_a_trace(script, out):
    source = """
        import cupy, cudamem as cm
        for device in (0, 2):
            cm.Device(device).make_current()
            cupy.cuda.alloc(100 + device)
        cm.Device(2).reset()
        cm.DeviceBuffer(300, device=2)
    """
    observed(out, script(source), CUDAMEM_SIM_DEVICES=4)
    assert traces(out) == [
        ("run.csv", [100]),
        ("run.pidN.gpu2.2.csv", [300]),
        ("run.pidN.gpu2.csv", [102]),
    ]


@pytest.mark.sim
def test_a_killed_child_leaves_only_the_trace_of_its_device(script, out):
    source = """
        import os, cupy, cudamem as cm
        if not os.fork():
            cm.Device(3).make_current()
            cupy.cuda.alloc(100)
            os.kill(os.getpid(), 9)
        os.wait()
    """
    assert observed(out, script(source), CUDAMEM_SIM_DEVICES=4).stderr == ""
    assert traces(out) == [("run.pidN.gpu3.csv", [100])]


def test_threads_that_start_together_are_all_recorded(script, out):
    source = """
        import threading, cudamem as cm
        together = threading.Barrier(4)
        def work():
            together.wait()
            cm.DeviceBuffer(8)
        for _ in range(4):
            threading.Thread(target=work).start()
    """
    observed(out, script(source))
    assert traces(out) == [("run.csv", [8] * 4)]


def test_two_runs_do_not_share_a_file(script, out):
    source = """
        import os, subprocess, sys, cupy
        cupy.cuda.alloc(100 * len(sys.argv))
        if sys.argv[1:]:
            run = [sys.executable, "-m", "cudamem", "run", "--record", sys.argv[1], __file__]
            subprocess.run(run, check=True)
    """
    observed(out, script(source), out / "run.csv")
    assert traces(out) == [("run.csv", [200]), ("run.pidN.gpu0.csv", [100])]


def test_a_trace_that_cannot_be_written_does_not_stop_the_program(script, out):
    source = """
        import os, sys, cupy
        os.rmdir(sys.argv[1])
        if not os.fork():
            print(cupy.cuda.alloc(512).mem.size)
        else:
            os.wait()
    """
    done = cudamem_run("--record", out / "run.csv", script(source), out)
    assert (done.returncode, done.stdout) == (0, "512\n")
    assert done.stderr.startswith("cudamem: device 0 is not recorded: [Errno 2]")


def test_only_the_main_process_records_to_a_pipe(script):
    source = """
        import os, cupy
        child = os.fork()
        cupy.cuda.alloc(100 if child else 200)
        if child:
            os.wait()
    """
    done = cudamem_run("--record", "/dev/stdout", script(source))
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"alloc,0,(\d+)", done.stdout) == ["100"]


@pytest.mark.sim
def test_torchruns_ranks_are_told_apart(out, tmp_path):
    pytest.importorskip("torch")
    source = """
        import os, cupy, cudamem as cm
        rank = int(os.environ["RANK"])
        cm.Device(3 * rank).make_current()
        cupy.cuda.alloc(100 + rank)
    """
    write_files(tmp_path, {**CUPY, "train.py": source})
    command = "-m", "torch.distributed.run", *TORCHRUN, tmp_path / "train.py"
    env = {"CUDAMEM_SIM_DEVICES": 4, "OMP_NUM_THREADS": 1}
    done = observed(out, *command, **env)
    for folder in filter(os.path.isdir, out.iterdir()):  # torchrun's own, in TMPDIR
        folder.rename(tmp_path / folder.name)
    assert traces(out) == [("run.rank0.pidN.gpu0.csv", [100]), ("run.rank1.pidN.gpu3.csv", [101])]
    assert [title for title in titles(done) if "pool" in title.lower()] == [
        "[rank 0, pid N] MemPool on device 0",
        "[rank 1, pid N] MemPool on device 3",
    ]


TRAIN = """
    import json, os, sys, torch

    def work(rank):
        total = torch.arange(1 << 20, device="cuda").add(rank).sum().item()
        cm = sys.modules.get("cudamem")
        pool = cm and cm.get_pool(0)
        found = [total, pool and pool.max_size, pool and pool.stats().used_high >= 8 << 20]
        with open(os.path.join(sys.argv[1], f"{rank}.json"), "w") as file:
            json.dump(found, file)

    if __name__ == "__main__":
        if "RANK" in os.environ:
            work(int(os.environ["RANK"]))
        elif sys.argv[2:]:
            torch.multiprocessing.spawn(work, nprocs=2)
        else:
            work(0)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("package", "launcher", "arguments", "ranks"),
    [
        pytest.param("torch", ["torch.distributed.run", *TORCHRUN], [], 2, id="torchrun"),
        pytest.param(
            "accelerate",
            ["accelerate.commands.accelerate_cli", "launch", "--num_processes=1"],
            [],
            1,
            id="accelerate",
        ),
        pytest.param("torch", [], ["spawn"], 2, id="spawn"),
    ],
)
def test_pytorchs_workers_use_the_pool(tmp_path, out, package, launcher, arguments, ranks):
    pytest.importorskip(package)
    write_files(tmp_path, {"train.py": TRAIN})
    command = [*(["-m", *launcher] if launcher else []), tmp_path / "train.py", tmp_path]

    def results(done):
        assert done.returncode == 0, done.stderr
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]

    plain = results(run_python(*command, *arguments, timeout=140))
    options = "--max-size", "256MiB", "--record", out / "run.csv", "--report"
    done = cudamem_run(*options, *command, *arguments, timeout=140)
    assert results(done) == [[total, 256 * MIB, True] for total, _, _ in plain]
    assert [8 * MIB in sizes for name, sizes in traces(out) if "pidN" in name] == [True] * ranks
    assert len(set(re.findall(r"pid (\d+)\] MemPool on device 0", done.stderr))) == ranks
