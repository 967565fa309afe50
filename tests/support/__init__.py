"""Helpers that test modules share, and the programs that they run in other processes.

Start a program with `-m support.NAME`. Running its file would put this folder on the path, where
names such as `kernels` could hide another library.
"""

import gc
import os
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path

import numpy as np

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
KIB, MIB, GIB = 2**10, 2**20, 2**30
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def finish_drops():
    """Without a GIL, what one thread drops may wait for the thread that made it, or for this."""
    if FREE_THREADED:
        gc.collect()


def random_bytes(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy()


def run_python(*arguments, timeout=120, **env):
    """Run Python outside the clone, with the tests' helpers importable. None unsets a variable."""
    inherited = os.environ.get("PYTHONPATH")
    paths = filter(None, [env.get("PYTHONPATH"), TESTS, inherited])
    env = {**os.environ, **env, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env={name: str(value) for name, value in env.items() if value is not None},
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )


def run_script(source, **options):
    """Run `source` with `cm` and `np` imported; it must succeed silently. Returns its output."""
    script = "import numpy as np\nimport cudamem as cm\n" + textwrap.dedent(source)
    done = run_python("-c", script, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def torchrun(*arguments, ranks=2):
    """Run a job of several processes, which talk only over the loopback interface."""
    options = [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch = ["-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1", *arguments]
    return run_python(*launch, timeout=250, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
