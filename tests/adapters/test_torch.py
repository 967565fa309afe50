"""PyTorch does the same under `cudamem run` as without: the programs of support/torch_checks."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from support import ROOT, TESTS, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

NEEDS = {"hugging_face": "transformers", "lightning_spawn": "lightning"}
# Read from the text, since importing the modules would import PyTorch.
CHECKS = [
    (path.stem, name, mark)
    for path in sorted((TESTS / "support" / "torch_checks").glob("*.py"))
    for mark, name in re.findall(r"^@(both|ours)\ndef (\w+)", path.read_text(), re.MULTILINE)
]
MODULES = sorted({module for module, _, _ in CHECKS})
WAYS = "plain", "cudamem"


@pytest.fixture(scope="module")
def finished():
    """Gives the process of a module, run one way. They all start at once."""
    run_python("-c", "import cudamem; cudamem.install('torch')")  # or each would compile the shim
    options = {"OMP_NUM_THREADS": 2, "timeout": 250}
    options["TORCHINDUCTOR_COMPILE_THREADS"] = 1  # its workers take longer to start than to help
    options["CUDA_DEVICE_MAX_CONNECTIONS"] = None  # so many contexts would run out of queues
    runs = {}

    def result(module, way):
        if (module, way) not in runs:
            pytest.skip(f"needs {NEEDS[module]}")
        return runs[module, way].result()

    with ThreadPoolExecutor(len(MODULES) * len(WAYS)) as threads:
        for module in filter(lambda module: find_spec(NEEDS.get(module, "torch")), MODULES):
            for way in WAYS:
                run = ["-m", "cudamem", "run"] if way == "cudamem" and module != "late" else []
                command = *run, "-m", f"support.torch_checks.{module}"
                runs[module, way] = threads.submit(run_python, *command, CHECKS_WAY=way, **options)
        yield result


def result_of(done, check):
    for line in done.stdout.splitlines():
        if line.startswith(f'check ["{check}"'):
            _, outcome, value = json.loads(line.removeprefix("check "))
            if outcome != "passed":
                (pytest.skip if outcome == "skipped" else pytest.fail)(value)
            return value
    pytest.fail(f"the process ended first, with status {done.returncode}:\n{done.stderr}")


def approximately(value, tolerance):
    if isinstance(value, list):
        return [approximately(each, tolerance) for each in value]
    return pytest.approx(value, rel=tolerance) if isinstance(value, float) else value


@pytest.mark.parametrize(("module", "check", "mark"), CHECKS)
def test_check(finished, module, check, mark):
    if mark == "both":
        theirs = result_of(finished(module, "plain"), check)
    ours = result_of(finished(module, "cudamem"), check)
    if mark == "both":
        # Sums by atomics vary, and cudnn.benchmark may choose other algorithms each time.
        assert ours == approximately(theirs, 1e-3 if check == "cudnn_benchmark" else 1e-4)


@pytest.mark.parametrize("module", MODULES)
def test_clean_exit(finished, module):
    done = finished(module, "cudamem")
    assert done.returncode == 0 and "cudamem:" not in done.stderr, done.stderr


def test_the_example():
    done = run_python(ROOT / "examples" / "torch_training.py")
    assert done.returncode == 0 and "torch" in done.stdout, done.stderr


@pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")
def test_a_moment_of_the_program_soak():
    command = "-m", "cudamem", "run", "-m", "support.program_soak", "--seconds", 2
    done = run_python(*command, timeout=250, TORCHINDUCTOR_COMPILE_THREADS=1)
    assert done.returncode == 0 and done.stdout.endswith("passed\n"), done.stdout + done.stderr
