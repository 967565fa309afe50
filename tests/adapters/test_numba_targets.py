"""`numba.cuda` and numba-cuda-mlir, alone and together, give the same results on cudamem's pool."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from support import rawcuda, run_python, run_script

BY_VARIABLE = {"NUMBA_CUDA_MEMORY_MANAGER": "cudamem.adapters.numba"}
PROGRAM = ["-m", "support.numba_checks"]
WAYS = {
    "plain": (PROGRAM, {}),
    "run": (["-m", "cudamem", "run", *PROGRAM], {}),
    "variable": (PROGRAM, BY_VARIABLE),
    "install": ([*PROGRAM, "--install"], {}),
}
PACKAGES = ["numba.cuda", "numba_cuda_mlir.cuda", "numba.cuda numba_cuda_mlir.cuda"]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return rawcuda.driver_variables(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module", params=PACKAGES)
def results(request, driver):
    packages = request.param.split()
    for package in packages:
        if find_spec(package.partition(".")[0]) is None:
            pytest.skip(f"needs {package}")

    def run(arguments, env):
        done = run_python(*arguments, *packages, timeout=250, **env, **driver)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor(4) as threads:
        yield {name: threads.submit(run, *way) for name, way in WAYS.items()}


@pytest.mark.parametrize("way", ["run", "variable", "install"])
def test_it_is_the_same_both_ways(results, way):
    plain, ours = results["plain"].result(), results[way].result()
    assert ours["values"] == plain["values"]
    assert not any(plain["used"])
    assert ours["used"] == [*[8000, 16000][: len(ours["values"])], 0]


def test_the_variables_module_needs_no_numba():
    output = run_script("""
        import sys
        sys.modules["numba"] = None
        from cudamem.adapters.numba import _numba_memory_manager
        print(_numba_memory_manager(context=None).interface_version)
    """)
    assert output == "1\n"
