"""With the manual's settings, JAX and cudamem get memory back from each other."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from support import GIB, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")]

SETTINGS = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
PROGRAM = ["-m", "support.jax_turns"]
WAYS = {
    "plain": PROGRAM,
    "run": ["-m", "cudamem", "run", *PROGRAM],
    "cache": [*PROGRAM, "--cache"],
}
COUNT = 2 * GIB // 4


@pytest.fixture(scope="module")
def processes():
    with ThreadPoolExecutor(3) as threads:
        yield {way: threads.submit(run_python, *WAYS[way], **SETTINGS) for way in WAYS}


@pytest.mark.parametrize("way", WAYS)
def test_they_take_turns_with_two_gib(processes, way):
    done = processes[way].result()
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    if seen is None:
        pytest.skip("this JAX has no CUDA plugin")
    turn = [["JAX computes", 2, 0], ["cudamem fills", 0, 2], ["both are done", 0, 0]]
    if way == "cache":
        turn.insert(1, ["JAX caches", 2, 0])
    assert seen["held"] == turn * 2
    assert seen["values"] == [
        *([COUNT - 1, COUNT], [-1, -1], [COUNT, COUNT + 1], [-2, -2]),
        sum(range(1024)),
    ]
