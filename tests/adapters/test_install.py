"""`install` and `uninstall`, the Client behind the adapters, and CuPy's adapter on a stand-in."""

import gc
import sys
import textwrap
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
from support import MIB, rawcuda, run_script
from support.standins import CUPY, write_files

import cudamem as cm
from _cudamem_startup import imports, libraries
from cudamem.adapters import registry
from cudamem.adapters.client import Client, client


@pytest.fixture
def calls(monkeypatch):
    """Makes every library imported but numba-cuda-mlir, with an adapter that notes its calls."""
    noted = []
    monkeypatch.setattr(registry, "_installed", set())
    monkeypatch.setattr(registry, "_chosen_pools", {})
    monkeypatch.setattr(imports, "_waiting", {})
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    monkeypatch.setitem(sys.modules, "numba", ModuleType("numba"))
    for each in libraries.ADAPTERS:
        adapter, name = ModuleType(each.module), each.trigger.removesuffix(".cuda")
        adapter.install = lambda pool, name=name: noted.append((name, pool))
        adapter.uninstall = lambda name=name: noted.append(name)
        monkeypatch.setitem(sys.modules, each.module, adapter)
        monkeypatch.setitem(sys.modules, each.trigger, ModuleType(each.trigger))
    sys.modules["torch"].version = SimpleNamespace(cuda="13.0")
    sys.modules["numba_cuda_mlir"] = None
    return noted


@pytest.fixture
def not_imported(calls, monkeypatch, tmp_path):
    """Leaves a library to be imported."""
    monkeypatch.syspath_prepend(tmp_path)

    def forget(name):
        write_files(tmp_path, {f"{name}.py": "class version:\n    cuda = '13.0'"})
        del sys.modules[name]

    return forget


def test_no_names_means_cupy_numba_and_pytorch_where_present(calls, monkeypatch):
    assert cm.install() == ("cupy", "numba", "torch")
    assert calls == [("cupy", None), ("numba", None), ("torch", None)]
    calls.clear()
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert cm.install() == ("numba", "torch")
    assert calls == [("numba", None), ("torch", None)]


def test_with_no_names_a_library_waits_for_its_import(calls, not_imported, pool):
    not_imported("torch")
    cm.install()
    assert cm.install(pool=pool) == ("cupy", "numba", "torch")
    assert "torch" not in sys.modules
    calls.clear()
    import_module("torch")
    assert calls == [("torch", pool)]


@pytest.mark.parametrize("change", [lambda pool: pool.close(), lambda pool: cm.install()])
def test_a_waiting_library_does_not_get_a_pool_that_was_given_up(calls, not_imported, change):
    not_imported("torch")
    with cm.MemPool() as chosen:
        cm.install(pool=chosen)
        change(chosen)
        calls.clear()
        import_module("torch")
    assert calls == [("torch", None)]


@pytest.mark.parametrize(("names", "left"), [((), []), (("torch",), [("cupy", None)])])
def test_uninstall_cancels_what_is_waiting(calls, not_imported, names, left):
    not_imported("torch"), not_imported("cupy")
    cm.install()
    cm.uninstall(*names)
    calls.clear()
    import_module("torch"), import_module("cupy")
    assert calls == left


def test_naming_a_waiting_library_installs_it_once(calls, not_imported, pool):
    not_imported("torch")
    cm.install()
    calls.clear()
    cm.install("torch", pool=pool)
    import_module("torch")
    assert calls == [("torch", pool)]


def test_numbas_other_package_follows_when_it_is_imported(calls, not_imported, pool):
    not_imported("numba_cuda_mlir")
    assert cm.install("numba", pool=pool) == ("numba",)
    assert calls == [("numba", pool)]
    import_module("numba_cuda_mlir")
    cm.uninstall("numba")
    assert calls[1:] == [("numba_cuda_mlir", pool), "numba", "numba_cuda_mlir"]


def test_either_package_is_enough_for_numba(calls, not_imported):
    not_imported("numba_cuda_mlir")
    sys.modules["numba"] = sys.modules["numba.cuda"] = None
    assert cm.install("numba") == ("numba",)
    assert calls == [("numba_cuda_mlir", None)]


def test_a_library_that_refuses_raises_only_if_it_was_named(calls, capsys):
    def refuse(pool):
        raise RuntimeError("no compiler")

    sys.modules["cudamem.adapters.torch"].install = refuse
    assert cm.install() == ("cupy", "numba")
    assert capsys.readouterr().err == "cudamem: torch keeps its own allocator: no compiler\n"
    with pytest.raises(RuntimeError, match="no compiler"):
        cm.install("torch")
    sys.modules["torch"].version.cuda = None
    assert cm.install() == ("cupy", "numba")
    assert capsys.readouterr().err == ""


def test_each_name_is_installed_once_with_the_pool(calls, pool):
    assert cm.install("rmm", "cuda.core", "rmm", pool=pool) == ("rmm", "cuda.core")
    assert calls == [("rmm", pool), ("cuda.core", pool)]


def test_a_refused_call_installs_nothing(calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "rmm", None)
    closed = cm.MemPool()
    closed.close()
    with pytest.raises(ValueError, match="unknown library 'jax'; choose from cupy, "):
        cm.install("cupy", "jax")
    with pytest.raises(TypeError, match="must be a str, not list"):
        cm.install(["cupy"])
    with pytest.raises(ModuleNotFoundError, match="rmm is not installed"):
        cm.install("cupy", "rmm")
    with pytest.raises(TypeError, match="must be a MemPool"):
        cm.install("cupy", pool=0)
    with pytest.raises(ValueError, match="closed"):
        cm.install("cupy", pool=closed)
    assert calls == []


def test_uninstall_touches_only_what_is_installed(calls):
    cm.install("torch", "cupy", "rmm")
    calls.clear()
    cm.uninstall("numba", "rmm")
    assert calls == ["rmm"]
    cm.uninstall()
    cm.uninstall()
    assert calls == ["rmm", "cupy", "torch"]
    with pytest.raises(ValueError, match="unknown library"):
        cm.uninstall("jax")


@pytest.fixture
def tenant(pool):
    made = client("tenant")
    made.use(pool)
    yield made
    made.use(None)


def test_a_client_comes_only_from_its_name(tenant):
    assert client("tenant") is tenant
    with pytest.raises(TypeError, match="get a Client from"):
        Client()


def test_an_allocation_is_freed_once(tenant, pool):
    freed, dropped = tenant.allocate(1000), tenant.allocate(24)
    assert (freed.size, freed.device, tenant.allocate(0).ptr) == (1000, 0, 0)
    assert pool.stats().by_owner == {"tenant": 1024}
    freed.free()
    freed.free()
    assert (freed.ptr, pool.stats().used_current) == (0, 24)
    del freed, dropped
    assert pool.stats().allocations == 0


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((-1,), ValueError),
        ((1.5,), TypeError),
        ((1, 7), ValueError),
        ((1, "stream"), TypeError),
        ((1, 0, 99), cm.CudaError),
    ],
)
def test_bad_requests_raise(tenant, pool, arguments, error):
    with pytest.raises(error):
        tenant.allocate(*arguments)
    assert pool.stats().total_allocations == 0


def test_a_client_leaves_a_closed_pool_and_its_memory_stays_valid(tenant, pool):
    cuda = rawcuda.driver()
    with cm.MemPool() as chosen:
        tenant.use(chosen)
        assert tenant.pool(0) is chosen
        kept = tenant.allocate(100)
    assert tenant.pool(0) is cm.get_pool(0)
    cuda.memset(kept.ptr, 3, 100)
    assert cuda.download(kept.ptr, 100) == b"\3" * 100


def test_a_client_collects_garbage_before_it_gives_up(tenant, pool):
    pool.max_size = 16 * MIB
    cycle = [tenant.allocate(16 * MIB)]
    cycle.append(cycle)
    with pytest.raises(cm.OutOfMemoryError, match="Largest owners: tenant"):
        tenant.allocate(16 * MIB)
    gc.disable()
    try:
        del cycle
        assert tenant.allocate(16 * MIB).ptr
    finally:
        gc.enable()


def test_a_client_names_sleep_as_the_cause(tenant, pool):
    pool.sleep()
    with pytest.raises((ValueError, RuntimeError), match="asleep"):
        tenant.allocate(1)
    pool.wake()
    assert tenant.allocate(1).ptr


@pytest.fixture
def with_cupy(tmp_path):
    """Runs source that has the stand-in `cupy`; it must end cleanly and without a race."""
    if not cm.testing.is_simulated():
        pytest.skip("needs the simulator")
    write_files(tmp_path, CUPY)

    def run(source, **env):
        start = f"import sys\nsys.path.insert(0, {str(tmp_path)!r})\n"
        start += "import cupy, pytest\nfrom support import rawcuda\n"
        end = "\ncm.Device().synchronize()\nprint(cm.testing.races())"
        assert run_script(start + textwrap.dedent(source) + end, **env) == "[]\n"

    return run


def test_cupy_allocates_from_the_pool_until_uninstalled(with_cupy):
    with_cupy("""
        from cudamem.adapters import cupy as adapter
        for function in (adapter.allocate, adapter.allocate_pinned):
            pytest.raises(RuntimeError, function, 1).match("install")
        cm.install("cupy")
        cm.install("cupy")
        assert "libcuda" not in open("/proc/self/maps").read()
        pointer, empty = cupy.cuda.alloc(1000), cupy.cuda.alloc(0)
        assert (pointer.mem.size, pointer.device_id, empty.ptr, empty.device_id) == (1000, 0, 0, 0)
        assert list(cm.get_pool().stats().by_owner) == ["cupy"]
        cm.uninstall("cupy")
        assert cupy.cuda.alloc(1) == "CuPy's own"
        assert cupy.cuda.alloc_pinned_memory(1) == "CuPy's own pinned"
        rawcuda.driver().memset(pointer.ptr, 1, 1000)
        assert rawcuda.driver().download(pointer.ptr, 1000) == bytes([1]) * 1000
        del pointer
        assert cm.get_pool().stats().allocations == 0
    """)


def test_cupy_gets_its_own_errors(with_cupy):
    with_cupy("""
        pool = cm.MemPool(max_size="16MiB")
        cm.install("cupy", pool=pool)
        error = pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.cuda.alloc, 17 << 20).value
        assert error.args == (17 << 20, 0, 16 << 20)
        assert isinstance(error.__cause__, cm.OutOfMemoryError)
        alive_at_exit = cupy.cuda.alloc(15 << 20)
        assert (pool.stats().allocations, cm.get_pool().stats().allocations) == (1, 0)
        cm.pinned_pool().max_size = "4MiB"
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError) as caught:
            cupy.cuda.alloc_pinned_memory(8 << 20)
        assert caught.value.status == 2
    """)


def test_cupy_gets_pinned_memory(with_cupy):
    with_cupy("""
        cm.install("cupy")
        pointer = cupy.cuda.alloc_pinned_memory(1000)
        assert (pointer.size(), cupy.cuda.alloc_pinned_memory(0).size()) == (1000, 0)
        assert cm.pinned_pool().stats().used_current == 1000
        del pointer
        assert cm.pinned_pool().stats().allocations == 0
    """)


# How CuPy exports its current stream to compiled code, and the same under another signature.
CAPSULE = """
        import ctypes, cupy_backends.cuda.stream as backend
        getter = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int)(lambda device: {result})
        new = ctypes.pythonapi.PyCapsule_New
        new.restype, signature = ctypes.py_object, {signature!r}
        backend.__pyx_capi__ = dict(get_stream_ptr=new(getter, signature, None))
"""
ROUTES = {
    "public": "",
    "capsule": CAPSULE.format(result="current.ptr", signature=b"intptr_t (int)")
    + "        del cupy.cuda.get_current_stream\n",
    "changed-capsule": CAPSULE.format(result="0", signature=b"intptr_t (void)"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_cupy_memory_is_ordered_on_the_current_stream(with_cupy, route):
    source = """
        cm.install("cupy")
        cuda, current, size = rawcuda.driver(), cupy.cuda.current_stream, 1 << 20
        first, second = cuda.create_stream(), cuda.create_stream()

        def written(stream):
            current.ptr = stream
            pointer = cupy.cuda.alloc(size)
            cuda.memset(pointer.ptr, 1, size, stream)
            return pointer

        with cuda.hold(first):
            address = written(first).ptr
            assert written(first).ptr == address
            assert written(second).ptr != address

        # Made on one stream, then used and dropped on another.
        pointer = written(first)
        cuda.order(first, second)
        with cuda.hold(second):
            current.ptr = second
            cuda.memset(pointer.ptr, 2, size, second)
            del pointer
            written(first)

        pointer = written(second)
        current.ptr = 0
        cuda.destroy_stream(second)
        del pointer
        written(cuda.create_stream())

        with cuda.capture(first, rawcuda.RELAXED) as graph:
            temporary = written(first).ptr
        sentinels = [written(first) for _ in range(8)]
        assert all(abs(pointer.ptr - temporary) >= size for pointer in sentinels)
        graph.launch(first)
        del sentinels
    """
    with_cupy(ROUTES[route] + source)


def test_cupy_allocates_on_the_current_device(with_cupy):
    source = """
        cm.install("cupy")
        cm.Device(1).make_current()
        pointer = cupy.cuda.alloc(100)
        assert pointer.device_id == 1
        assert [cm.get_pool(n).stats().allocations for n in (0, 1)] == [0, 1]
        cm.Device(0).make_current()
        del pointer
        assert cm.get_pool(1).stats().allocations == 0
    """
    with_cupy(source, CUDAMEM_SIM_DEVICES=2)
