"""What the tests of the benchmark suite share."""

import contextlib
import os
import subprocess
import sys

from support import TESTS

BENCH = TESTS.parent / "bench"
MACHINE = {"gpu": "card", "driver": "1.0", "cpu": "chip", "cpus": 2, "python": "3"}


@contextlib.contextmanager
def importable():
    sys.path.insert(0, str(BENCH))
    try:
        yield
    finally:
        sys.path.remove(str(BENCH))


def python(*arguments, cwd):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "CUDAMEM_DRIVER": "sim"},
        capture_output=True,
        text=True,
    )
