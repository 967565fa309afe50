"""CuPy's, Numba's and PyTorch's copies are the same with routing as without."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from support import run_python, run_script

pytestmark = pytest.mark.gpu

LIBRARIES = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(name), reason=f"needs {name}"))
    for name in ("torch", "cupy", "numba")
]
SETTINGS = {"CUDAMEM_THREADS": 4, "OMP_NUM_THREADS": 2, "CUDA_DEVICE_MAX_CONNECTIONS": None}


@pytest.fixture(scope="module")
def finished():
    def run(name):
        return run_python("-m", "support.copy_cases", name, timeout=280, **SETTINGS)

    with ThreadPoolExecutor(len(LIBRARIES)) as threads:
        yield {each.values[0]: threads.submit(run, each.values[0]) for each in LIBRARIES}


@pytest.mark.parametrize("name", LIBRARIES)
def test_random_copies(finished, name):
    done = finished[name].result()
    assert done.returncode == 0, done.stderr
    assert min(map(int, done.stdout.split())) >= 10, "too few were routed to show anything"


@pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")
def test_cupy_uploads_do_not_wait_for_a_busy_stream():
    script = """
        import cupy
        from cudamem.adapters.routing import routed
        cm.install("cupy")
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            cupy.empty(600 << 20, "uint8")  # growing the pool might wait
            with cm.testing.hold(stream.ptr):
                arrays = [cupy.asarray(np.full(n << 20, n, "uint8")) for n in (2, 30, 30, 30, 100)]
            print([np.unique(array.get()).item() for array in arrays], routed()[0][0])
    """
    assert run_script(script, **SETTINGS) == "[2, 30, 30, 30, 100] 5\n"


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_pytorchs_rules_for_captures_and_debugging_hold():
    script = """
        import contextlib, torch
        from cudamem.adapters.routing import routed
        cm.install("torch")
        host, gpu = torch.ones(2, 1 << 20), torch.zeros(1 << 20, 2, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        with contextlib.suppress(RuntimeError):
            print(host.cuda().shape)
        torch.cuda.set_sync_debug_mode("default")
        for source in (host.view(-1, 2), host.t()):
            with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
                gpu += 1
                print(gpu.copy_(source).shape)
        print(routed()[0][0], host.cuda().shape, routed()[0][0])
    """
    done = run_python("-c", f"import cudamem as cm\nif True:{script}", **SETTINGS)
    assert done.stdout == "0 torch.Size([2, 1048576]) 1\n", done.stderr
