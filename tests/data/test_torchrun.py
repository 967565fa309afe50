"""The loader in real torchrun processes, and the examples that train from it.

They need PyTorch; on the simulator, a CPU build will do. Without scikit-learn, the example reads
the .npz file that CUDAMEM_TEST_DIGITS names.
"""

import importlib.util
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import ROOT, run_python, torchrun
from support.loaders import joined, numbered, order
from support.standins import write_files

from cudamem.data import Loader

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs PyTorch")

EXAMPLE = ROOT / "examples" / "train_digits.py"
DIGITS = os.environ.get("CUDAMEM_TEST_DIGITS")
HAS_DIGITS = bool(DIGITS or importlib.util.find_spec("sklearn"))

RANKS = """
    import datetime, json, os
    import numpy as np, torch.distributed as dist
    import cudamem as cm

    def make(**options):
        return cm.data.Loader(np.arange(101), 8, shuffle=True, seed=3, **options)

    early = make(even=False)  # from the variables
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    loader = make()
    found = {"uneven": [batch.to_host().tolist() for batch in early], "even": [], "states": []}
    for batch in loader:
        dist.barrier()  # which fails unless both take the same steps
        found["even"].append(batch.to_host().tolist())
        found["states"].append(loader.state_dict())
    ranks = [None, None]
    dist.all_gather_object(ranks, found)
    if dist.get_rank() == 0:
        print(json.dumps(ranks))
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """Every program, started together because most of their time goes on imports."""
    folder = tmp_path_factory.mktemp("torchrun")
    write_files(folder, {"ranks.py": RANKS})
    example = [EXAMPLE, *(["--data", os.path.abspath(DIGITS)] if DIGITS else [])]
    with ThreadPoolExecutor(3) as threads:
        started = {"ranks": threads.submit(torchrun, folder / "ranks.py")}
        if HAS_DIGITS:
            started[1] = threads.submit(run_python, *example, timeout=250, OMP_NUM_THREADS=1)
            started[2] = threads.submit(torchrun, *example)
        yield started


def test_two_processes_share_an_epoch_and_one_can_finish_it(processes):
    done = processes["ranks"].result()
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout.splitlines()[-1])
    expected = order(101, 3)
    batches = [expected[start : start + 8] for start in range(0, 101, 8)]
    assert (first["uneven"], second["uneven"]) == (batches[::2], batches[1::2])
    assert first["even"] == [*batches[:12:2], expected[96:99]]
    assert second["even"] == [*batches[1::2], expected[99:] + expected[:1]]
    assert first["states"] == second["states"]
    with Loader(numbered(101), 10, shuffle=True) as alone:
        alone.load_state_dict(second["states"][2])
        assert joined(alone).tolist() == expected[48:]


@pytest.mark.skipif(not HAS_DIGITS, reason="needs scikit-learn, or CUDAMEM_TEST_DIGITS")
@pytest.mark.parametrize("world_size", [1, 2])
def test_the_example_learns_and_resumes_exactly(processes, world_size):
    done = processes[world_size].result()
    assert done.returncode == 0, done.stderr
    pattern = rf"rank (\d) of {world_size} .* same weights .* accuracy ([\d.]+)%"
    accuracy = dict(re.findall(pattern, done.stdout))
    assert sorted(map(int, accuracy)) == list(range(world_size))
    assert len(set(accuracy.values())) == 1 and float(accuracy["0"]) > 90


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["datasets", "transformers"])),
    reason="needs datasets and transformers",
)
def test_fine_tuning_stops_on_two_ranks_and_ends_on_one_as_an_unbroken_run_does(tmp_path):
    alone = partial(run_python, timeout=250, OMP_NUM_THREADS=1)

    def run(folder, *options, launch=alone):
        done = launch(ROOT / "examples" / "fine_tune.py", "--out", tmp_path / folder, *options)
        assert done.returncode == 0, done.stderr
        pattern = r"(\d+) steps to row (\d+) of epoch (\d+); validation loss ([\d.]+)"
        return [float(each) for each in re.search(pattern, done.stdout).groups()]

    with ThreadPoolExecutor(1) as threads:
        unbroken = threads.submit(run, "unbroken")
        steps, row, epoch, halfway = run("resumed", "--steps", 9, launch=torchrun)
        rest, *end, loss = run("resumed")
        all_steps, *same_end, same_loss = unbroken.result()
    assert (steps, row, epoch) == (9, 72, 0)
    assert (steps + rest, end) == (all_steps, same_end)
    assert loss == pytest.approx(same_loss, rel=1e-3) and loss < 0.8 * halfway
