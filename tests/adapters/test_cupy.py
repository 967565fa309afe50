"""The real CuPy on cudamem's pool, alone and beside PyTorch and Numba."""

import gc
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import GIB, MIB, ROOT, run_python
from support.standins import write_files

import cudamem as cm
from cudamem.cli.trace_reader import read_trace

pytestmark = pytest.mark.gpu

EXAMPLES = [
    ROOT / "examples" / name
    for name in ("cuda_core_buffers.py", "cupy_analytics.py", "numba_streams.py", "rmm_buffers.py")
]
COUNT = MIB // 4


def require(*modules):
    for name in modules:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")


@pytest.fixture
def cp():
    """CuPy, left with its own allocators and nothing of ours."""
    cupy = pytest.importorskip("cupy")
    yield cupy
    cm.uninstall("cupy")
    cupy.cuda.Device().synchronize()
    cupy.fft.config.get_plan_cache().clear()
    cupy.cuda.alloc_pinned_memory(0)  # lets go of the staging buffers of finished copies
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def installed(cp, pool):
    cm.install("cupy", pool=pool)


def filled(cp, value, count=COUNT):
    array = cp.empty(count, "float32")
    array.fill(value)
    return array


def holds(array, value):
    return bool((array.get() == value).all())


def program(cp):
    cp.fft.config.get_plan_cache().clear()
    # Small whole numbers, whose products are exact in any order.
    host = np.random.default_rng(0).integers(-8, 8, (512, 512)).astype("float32")
    data = cp.asarray(host)
    cp.cuda.Device().synchronize()
    first, second = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    for _ in range(5):
        with first:
            ordered = cp.sort((data + data).ravel())
        with second:
            spectrum = cp.fft.rfft(data + data)
            product = data @ (data + data)
    with first:
        first.begin_capture()
        replayed = (ordered + ordered) + ordered
        graph = first.end_capture()
        graph.launch(first)
    cp.cuda.Device().synchronize()
    np.testing.assert_array_equal(product.get(), host @ (host + host))
    np.testing.assert_array_equal(replayed.get(), np.sort(6 * host.ravel()))
    return [array.get() for array in (ordered, spectrum, product, replayed)]


def test_a_program_gives_the_same_results(cp, pool):
    expected = program(cp)
    cm.install("cupy", pool=pool)
    for ours, theirs in zip(program(cp), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert pool.stats().total_allocations >= 30


def test_by_owner_tells_cupy_apart(cp, pool, installed):
    before = cp.get_default_memory_pool().used_bytes()
    array, empty = cp.empty(MIB, "uint8"), cp.empty(0)
    with pool.allocate(100, owner="mine"):
        owners = pool.stats().by_owner
    assert list(owners) == ["cupy", "mine"]
    assert MIB <= owners["cupy"] <= MIB + 512
    assert cp.get_default_memory_pool().used_bytes() == before + MIB
    del array, empty
    assert pool.stats().allocations == 0


def test_a_stream_may_die_before_its_arrays(cp, pool, installed):
    pool.max_size = 64 * MIB  # room for one array, so each round takes over the last one's
    for value in range(8):
        stream = cp.cuda.Stream(non_blocking=True)
        with stream:
            array = filled(cp, value, 48 * COUNT)
            assert holds(array, value)
            for _ in range(20):
                array.fill(-1)
        del stream
        del array
    assert pool.stats().allocations == 0


def test_an_array_dropped_on_another_stream_waits_for_it(cp, installed):
    home, other = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    with home:
        filled(cp, 0, 4 * COUNT)  # leaves the pool room, so that it need not grow below
        array = filled(cp, 1)
    array.fill(1)  # loads the kernel, which would wait for a held stream
    cp.cuda.Device().synchronize()
    with cm.testing.hold(other):
        with other:
            array.fill(2)
            del array
        with home:
            successor = filled(cp, 3)
    cp.cuda.Device().synchronize()
    assert holds(successor, 3)


def test_a_graph_keeps_its_temporaries(cp, pool, installed):
    stream = cp.cuda.Stream(non_blocking=True)
    with stream:
        source = filled(cp, 1)
        assert holds(source + source, 2)
        stream.begin_capture()
        result = (source + source) + (source + source)
        filled(cp, 5, 64 * COUNT)  # makes the pool grow
        graph = stream.end_capture()
        pool.trim_to(0)
        sentinels = [filled(cp, -1) for _ in range(16)]
    cp.cuda.Device().synchronize()
    sentinels += [filled(cp, -1) for _ in range(16)]
    cp.cuda.Device().synchronize()
    with stream:
        for value in (2, 3):
            source.fill(value)
            graph.launch(stream)
            assert holds(result, 4 * value)
    assert all(holds(sentinel, -1) for sentinel in sentinels)


def test_running_out_raises_cupys_error_and_the_pool_works_after(cp, pool, installed):
    pool.max_size = 64 * MIB
    kept = filled(cp, 1, 48 * COUNT)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError, match="limit set to: 67,108,864"):
        cp.empty(48 * MIB, "uint8")
    assert holds(kept, 1)
    del kept
    assert holds(filled(cp, 2, 48 * COUNT), 2)


def test_pinned_memory_comes_from_the_pinned_pool(cp, installed):
    import cupyx

    before = cm.pinned_pool().stats().total_allocations
    host = cupyx.empty_pinned(COUNT, "float32")
    assert cm.pinned_pool().stats().total_allocations == before + 1
    assert cp.cuda.pinned_memory.is_memory_pinned(host.ctypes.data)
    filled(cp, 7).get(out=host)
    assert (host == 7).all()
    assert holds(cp.asarray(np.full(COUNT, 8, "float32")), 8)


def test_arrays_outlive_install_and_uninstall(cp, pool):
    allocator, before = cp.cuda.get_allocator(), filled(cp, 1)
    cm.install("cupy", pool=pool)
    cm.install("cupy", pool=pool)
    during = before + before
    del before
    cm.uninstall("cupy")
    assert cp.cuda.get_allocator() == allocator
    after = during + during
    gc.collect()
    assert pool.stats().allocations == 1
    assert holds(during, 2)
    del during
    assert pool.stats().allocations == 0
    assert holds(after, 4)


def test_textures_can_be_made_over_arrays(cp, installed):
    runtime, texture = cp.cuda.runtime, cp.cuda.texture
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    reading = texture.TextureDescriptor(readMode=runtime.cudaReadModeElementType)
    for array in [cp.empty(64, "float32") for _ in range(4)]:
        resource = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=array, chDesc=channel, sizeInBytes=array.nbytes
        )
        assert texture.TextureObject(resource, reading).ptr


TAKING_TURNS = """
    import numpy, cudamem as cm
    numpy.row_stack = numpy.vstack  # Numba-CUDA still uses it
    cm.install("cupy", "numba", "torch")
    import cupy, torch
    from numba import cuda

    size = 8 << 30
    makers = {
        "cupy": lambda: cupy.empty(size, "uint8"),
        "torch": lambda: torch.empty(size, dtype=torch.uint8, device="cuda"),
        "numba": lambda: cuda.device_array(size, "uint8"),
    }
    for name in [*makers, "cupy"]:
        array = makers[name]()
        cupy.cuda.runtime.memset(array.__cuda_array_interface__["data"][0], 1, size)
        print(name, cm.get_pool().stats().by_owner[name] >> 30)
        del array
    cupy.cuda.Device().synchronize()
    print(cm.get_pool().stats().reserved_high)
"""
UNTOUCHED = """
    import sys, cupy, torch
    array = cupy.empty(1 << 20, "float32")
    array.fill(2)
    tensor = torch.ones(1 << 20, device="cuda") + torch.from_dlpack(array)
    print(sys.argv[1:], tensor.sum().item())
    sys.exit(3)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("programs")
    write_files(made, {"turns.py": TAKING_TURNS, "untouched.py": UNTOUCHED})
    return made


@pytest.fixture(scope="module")
def processes(folder):
    """Every program, started together because most of their time goes on imports."""
    require("cupy")
    options = ["--with", "cupy,torch", "--max-size", "1GiB", "--report"]
    options += ["--record", folder / "trace.csv", folder / "untouched.py", "-x"]
    with ThreadPoolExecutor(4) as threads:
        yield {
            "turns": threads.submit(run_python, folder / "turns.py", CUDAMEM_MAX_SIZE="10GiB"),
            "run": threads.submit(run_python, "-m", "cudamem", "run", *options),
            **{path: threads.submit(run_python, path) for path in EXAMPLES},
        }


def test_three_libraries_take_turns_with_8_gib_of_10(processes):
    require("torch", "numba")
    if cm.Device().total_memory < 16 * GIB:
        pytest.skip("needs 16 GiB of GPU memory")
    done = processes["turns"].result()
    assert done.returncode == 0, done.stderr
    *turns, peak = done.stdout.splitlines()
    assert turns == ["cupy 8", "torch 8", "numba 8", "cupy 8"]
    assert int(peak) <= 10 * GIB


def test_cudamem_run_puts_an_untouched_script_on_the_pool(processes, folder):
    require("torch")
    done = processes["run"].result()
    assert (done.returncode, done.stdout) == (3, f"['-x'] {3.0 * 2**20}\n"), done.stderr
    assert ["limit", "1.00", "GiB"] in map(str.split, done.stderr.splitlines())
    assert {row.owner for row in read_trace(folder / "trace.csv")} == {"cupy", "torch"}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(processes, path):
    library = path.stem.partition("_")[0]
    require("cuda.core" if library == "cuda" else library)
    done = processes[path].result()
    assert done.returncode == 0, done.stderr
    assert done.stdout
