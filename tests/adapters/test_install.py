"""`install` and `uninstall`, and the Client behind the adapters."""

import gc
import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
from support import MIB, rawcuda
from support.standins import write_files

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
