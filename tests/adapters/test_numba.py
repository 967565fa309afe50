"""Numba-CUDA allocates from cudamem, through the EMM plugin."""

import gc
import pickle
from importlib.util import find_spec
from xml.etree import ElementTree

import numpy as np
import pytest
from support import MIB, numba_suite, run_python, run_script
from support.buffers import assert_same, settle

import cudamem as cm

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*Grid size")]

DATA = np.arange(2**18, dtype="float32")
BY_VARIABLE = {"NUMBA_CUDA_MEMORY_MANAGER": "cudamem.adapters.numba"}


@pytest.fixture(scope="module")
def cuda():
    if find_spec("numba_cuda") is None:
        pytest.skip("needs Numba-CUDA")
    return pytest.importorskip("numba.cuda")


@pytest.fixture(scope="module")
def step(cuda):
    """Launches `out = 2 * source + 1`. It is loaded already, since loading waits for the device."""

    @cuda.jit
    def kernel(out, source):
        index = cuda.grid(1)
        if index < out.size:
            out[index] = 2 * source[index] + 1

    def launch(out, source, stream=0):
        kernel[DATA.size // 256, 256, stream](out, source)

    launch(cuda.device_array_like(DATA), cuda.to_device(DATA))
    settle()
    return launch


@pytest.fixture
def installed(cuda, pool):
    cm.install("numba", pool=pool)
    yield
    cm.uninstall("numba")
    gc.collect()


def used(pool):
    return pool.stats().by_owner.get("numba", 0)


def address(array):
    return array.__cuda_array_interface__["data"][0]


@pytest.fixture(scope="module")
def suite(cuda, tmp_path_factory):
    """Each case of Numba's own suite, as (module and class, name, problems, skipped)."""
    for needed in ("filecheck", "cffi"):
        pytest.importorskip(needed)
    path = tmp_path_factory.mktemp("numba") / "results.xml"
    done = run_python("-m", numba_suite.__name__, f"--junitxml={path}", timeout=280, **BY_VARIABLE)
    assert done.returncode in (0, 1) and path.exists(), done.stdout[-6000:] + done.stderr[-6000:]
    return [
        (
            case.get("classname"),
            case.get("name"),
            [part.text or "" for part in case if part.tag in ("failure", "error")],
            case.find("skipped") is not None,
        )
        for case in ElementTree.parse(path).iter("testcase")
    ]


class TestNumbasOwnSuite:
    @pytest.mark.parametrize("module", numba_suite.MODULES)
    def test_module_passes(self, suite, module):
        cases = [case for case in suite if module.split(".")[1] in case[0].split(".")]
        failures = [f"{name}: {text[-1500:]}" for _, name, texts, _ in cases for text in texts]
        assert cases
        assert not failures, "\n\n".join(failures)

    def test_as_many_pass_as_under_rmm(self, suite):
        assert sum(not problems and not skipped for _, _, problems, skipped in suite) >= 198


def test_a_program_on_several_streams_gives_the_same_results(cuda, step, pool):
    def program():
        streams = [cuda.stream() for _ in range(4)]
        arrays = [cuda.to_device(DATA + n, stream=stream) for n, stream in enumerate(streams)]
        for _ in range(20):
            for n, stream in enumerate(streams):
                out = cuda.device_array_like(DATA, stream=stream)
                step(out, arrays[n], stream)
                arrays[n] = out  # drops the source under its kernel
        cuda.synchronize()
        return np.stack([array.copy_to_host() for array in arrays])

    expected = program()
    cm.install("numba", pool=pool)
    try:
        assert_same(program(), expected)
    finally:
        cm.uninstall("numba")
        gc.collect()
    assert pool.stats().total_allocations == 84


@pytest.mark.parametrize("foreign", [False, True], ids=["own stream", "non-blocking stream"])
def test_an_array_dropped_under_a_kernel_is_not_reused_early(cuda, step, pool, installed, foreign):
    held = cm.Stream() if foreign else cuda.stream()
    stream = cuda.external_stream(held.handle) if foreign else held
    source, out = cuda.to_device(DATA), cuda.device_array_like(DATA)
    dropped = address(source)
    settle()
    with cuda.defer_cleanup(), cm.testing.hold(held):
        step(out, source, stream)
        del source
        gc.collect()
        assert used(pool) == DATA.nbytes
        for _ in range(40):
            assert abs(address(cuda.device_array_like(DATA)) - dropped) >= DATA.nbytes
    settle()
    assert_same(out.copy_to_host(), 2 * DATA + 1)


def test_freed_memory_is_reused(cuda, pool, installed):
    pool.max_size = 256 * MIB
    for _ in range(20):
        cuda.device_array(100 * MIB, "uint8")
    assert pool.stats().total_allocations == 20


def test_by_owner_counts_an_array_until_its_last_view_goes(cuda, pool, installed):
    view = cuda.to_device(DATA)[10:][10:]
    gc.collect()
    assert pool.stats().by_owner == {"numba": DATA.nbytes}
    assert_same(view.copy_to_host(), DATA[20:])
    del view
    assert used(pool) == 0


def test_a_pointer_can_be_owned_and_freed_by_hand(cuda, pool, installed):
    owned = cuda.current_context().memalloc(1000).own()
    assert used(pool) == 1000
    owned.free()
    owned.free()
    assert used(pool) == 0


def test_another_process_opens_an_array_from_its_middle(cuda, installed, tmp_path):
    arrays = [cuda.to_device(DATA[:100] + n) for n in range(3)]
    handle = max(arrays, key=address)[10:].get_ipc_handle()
    expected = max(arrays, key=address).copy_to_host()[10:]
    (tmp_path / "handle").write_bytes(pickle.dumps(handle))
    output = run_script(f"""
        import pathlib, pickle
        from support import numba_suite
        from numba import cuda
        with pickle.loads(pathlib.Path({str(tmp_path / "handle")!r}).read_bytes()) as array:
            print(array.copy_to_host().tolist())
    """)
    assert output.strip() == str(expected.tolist())


def test_reset_leaves_live_memory_alone_and_later_frees_are_harmless(cuda, pool, installed):
    ours, theirs = cm.DeviceBuffer.from_host(DATA, pool=pool), cuda.to_device(-DATA)
    cuda.current_context().memory_manager.reset()
    successor = cuda.to_device(DATA + 1)
    assert_same(theirs.copy_to_host(), -DATA)
    del theirs
    assert used(pool) == DATA.nbytes
    assert_same(ours.to_host(), DATA)
    assert_same(successor.copy_to_host(), DATA + 1)


def test_defer_cleanup_nests(cuda, pool, installed):
    pending = cuda.current_context().memory_manager.deallocations
    pending.clear()
    with cuda.defer_cleanup():
        with cuda.defer_cleanup():
            cuda.mapped_array(10)
            cuda.device_array(10)
            gc.collect()
        pending.clear()
        assert (len(pending), used(pool)) == (1, 0)
    pending.clear()
    assert len(pending) == 0


def test_exhaustion_raises_numbas_error_and_memory_info_foresees_it(cuda, pool, installed):
    pool.max_size = 64 * MIB
    array = cuda.device_array(MIB, "uint8")
    assert cuda.current_context().get_memory_info().free == 64 * MIB - array.nbytes
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="limit is 64") as caught:
        cuda.device_array(64 * MIB, "uint8")
    assert caught.value.code == cm.OutOfMemoryError.code
    del caught
    assert cuda.device_array(MIB, "uint8").size == MIB


def test_arrays_outlive_install_and_uninstall_which_can_be_repeated(cuda, pool):
    before = cuda.to_device(DATA)
    own = cuda.current_context().memory_manager
    try:
        cm.install("numba", pool=pool)
        cm.install("numba", pool=pool)
        during = cuda.to_device(DATA + 1)
        gc.collect()
        assert_same(before.copy_to_host(), DATA)
    finally:
        cm.uninstall("numba")
        cm.uninstall("numba")
    after = cuda.to_device(DATA + 2)
    assert cuda.current_context().memory_manager is own
    assert used(pool) == DATA.nbytes
    for n, array in enumerate([before, during, after]):
        assert_same(array.copy_to_host(), DATA + n)


def test_installing_starts_no_driver_and_arrays_may_live_until_exit(cuda):
    run_script("""
        from support import numba_suite
        cm.install("numba")
        from numba import cuda
        assert not cuda.cudadrv.driver.driver.devices
        array = cuda.device_array(1000, "uint8")
        assert cm.get_pool().stats().by_owner == {"numba": 1000}
    """)


def test_the_variable_selects_the_plugin_for_a_second_context_too(cuda):
    script = """if True:
        from support import numba_suite
        import cudamem as cm
        from numba import cuda
        array = cuda.device_array(1000, "uint8")
        print(cm.get_pool().stats().by_owner, flush=True)
        # What cuda.close() leads to, without resetting a real device's context.
        first = cuda.current_context()
        second = type(first)(first.device, first.handle)
        second.prepare_for_use()
        memory = second.memalloc(500)
        print(cm.get_pool().stats().by_owner, flush=True)
    """
    done = run_python("-c", script, **BY_VARIABLE)
    assert done.stdout == "{'numba': 1000}\n{'numba': 1500}\n", done.stderr
    assert done.returncode == 0, done.stderr
