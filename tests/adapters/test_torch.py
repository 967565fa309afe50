"""PyTorch on cudamem's pool: the processes of torch_checks.py and the example, side by side."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from support import ROOT, run_python, torch_checks
from support.torch_checks import PROCESSES

EXAMPLE = ROOT / "examples" / "torch_training.py"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    if find_spec("torch") is None:
        pytest.skip("needs PyTorch")
    scripts = {name: ["-m", torch_checks.__name__, name] for name in PROCESSES}
    scripts["example"] = [EXAMPLE]
    options = {"XDG_CACHE_HOME": tmp_path_factory.mktemp("cache"), "timeout": 240}
    options["TORCHINDUCTOR_COMPILE_THREADS"] = 1  # its workers take longer to start than to help
    with ThreadPoolExecutor(len(scripts)) as executor:
        done = executor.map(lambda script: run_python(*script, **options), scripts.values())
        return dict(zip(scripts, done, strict=True))


def result_of(done, check):
    for line in done.stdout.splitlines():
        if line.startswith(f'check ["{check}"'):
            _, outcome, value = json.loads(line.removeprefix("check "))
            if outcome != "passed":
                (pytest.skip if outcome == "skipped" else pytest.fail)(value)
            return value
    pytest.fail(f"the process ended first, with status {done.returncode}:\n{done.stderr}")


# cudnn.benchmark may choose other algorithms each time.
TOLERANCES = {"transformer": 1e-4, "cudnn_benchmark": 1e-3, "captured_graph": 1e-5}
CHECKS = {check.__name__: name for name, checks in PROCESSES.items() for check in checks}


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("check", [name for name in CHECKS if name not in TOLERANCES])
    def test_feature(self, finished, check):
        result_of(finished[CHECKS[check]], check)

    @pytest.mark.parametrize("check", TOLERANCES)
    def test_same_results(self, finished, check):
        result_of(finished["main"], "install_touches_no_driver")
        ours, theirs = (result_of(finished[name], check) for name in ("main", "native"))
        assert ours == pytest.approx(theirs, rel=TOLERANCES[check])

    @pytest.mark.parametrize("process", [*PROCESSES, "example"])
    def test_clean_exit(self, finished, process):
        result_of(finished["main"], "install_touches_no_driver")
        assert finished[process].returncode == 0, finished[process].stderr
