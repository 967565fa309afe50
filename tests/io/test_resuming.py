"""A training run that is killed between saves ends as one that was not."""

import signal

import pytest
from support import run_python
from support.files import torch_on_gpu


@pytest.mark.gpu
def test_it_ends_bit_for_bit_the_same(tmp_path, others):
    torch_on_gpu()

    def train(name, last_step, *launcher):
        arguments = (*launcher, "-m", "support.resuming", tmp_path / name, last_step)
        return run_python(*arguments, CUBLAS_WORKSPACE_CONFIG=":4096:8")

    unbroken = others.submit(train, "unbroken", 0)
    # The third save returns only after the first has landed.
    killed = train("broken", 13)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed, unbroken = train("broken", 0, "-m", "cudamem", "run"), unbroken.result()
    assert resumed.returncode == unbroken.returncode == 0, resumed.stderr + unbroken.stderr
    start, digest = resumed.stdout.split()
    assert int(start) in (4, 8, 12) and unbroken.stdout.split() == ["0", digest]
