"""CuPy's adapter, on a stand-in for CuPy."""

import collections
import sys
import textwrap

import pytest
from support import run_script
from support.standins import CUPY, write_files

import cudamem as cm
from cudamem.adapters.cupy_memory import set_class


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
        from cudamem.adapters import cupy_memory
        pytest.raises(RuntimeError, cupy_memory.malloc, None, 1).match("install")
        pytest.raises(RuntimeError, cupy_memory.malloc_pinned, 1).match("install")
        cm.install("cupy")
        cm.install("cupy")
        assert "libcuda" not in open("/proc/self/maps").read()
        pointer, empty = cupy.cuda.alloc(1000), cupy.cuda.alloc(0)
        assert (pointer.mem.size, pointer.device_id, empty.ptr, empty.device_id) == (1024, 0, 0, 0)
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
        assert cm.pinned_pool().stats().used_current == 4096  # a whole page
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


def test_a_reference_to_a_default_pool_follows_install_and_uninstall(with_cupy):
    with_cupy("""
        pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
        cm.install("cupy")
        assert pool is cupy.get_default_memory_pool() and isinstance(pool, cupy.cuda.MemoryPool)
        assert cupy.cuda.get_allocator() == pool.malloc
        malloc, malloc_pinned = pool.malloc, pinned.malloc
        kept = malloc(100), malloc_pinned(100)
        assert cm.get_pool().stats().allocations == cm.pinned_pool().stats().allocations == 1
        cm.uninstall("cupy")
        assert (type(pool), type(pinned)) == (cupy.cuda.MemoryPool, cupy.cuda.PinnedMemoryPool)
        assert (malloc(1), malloc_pinned(1)) == ("CuPy's own", "CuPy's own pinned")
    """)


def test_the_figures_count_cupy_alone_and_its_arrays_from_before(with_cupy):
    with_cupy("""
        pool = cupy.get_default_memory_pool()
        figures = lambda: (
            pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.n_free_blocks())
        cm.install("cupy")
        others = cm.DeviceBuffer(100)
        assert figures() == (0, 0, 0, 0)
        first, second = cupy.cuda.alloc(400), cupy.cuda.alloc(513)
        assert figures() == (1536, 0, 1536, 0)
        del second
        assert figures() == (512, 1024, 1536, 1)
        pool.used, pool.free = 2048, 4096
        assert figures() == (2560, 5120, 7680, 2)
        pool.free_all_blocks()
        assert figures() == (2560, 0, 2560, 0)
        first.mem.free()
        first.mem.free()
        assert (first.mem.ptr, figures()) == (0, (2048, 512, 2560, 1))
        del first, others
        cm.get_pool().trim_to(0)
        assert figures() == (2048, 0, 2048, 0)
    """)


def test_free_all_blocks_waits_for_work_and_returns_the_memory(with_cupy):
    with_cupy("""
        import threading
        cm.install("cupy")
        cuda = rawcuda.driver()
        stream = cupy.cuda.current_stream.ptr = cuda.create_stream()
        pointer = cupy.cuda.alloc(64 << 20)
        with cuda.hold(stream) as release:
            cuda.memset(pointer.ptr, 1, 64, stream)
            del pointer
            threading.Timer(0.5, release).start()  # later than a trim would wait
            cupy.get_default_memory_pool().free_all_blocks()
            assert cm.get_pool().stats().reserved_current == 0
    """)


def test_the_pinned_pool_reports_and_returns_its_cache(with_cupy):
    with_cupy("""
        cm.install("cupy")
        pinned = cupy.get_default_pinned_memory_pool()
        pointer = cupy.cuda.alloc_pinned_memory(1000)
        assert pinned.n_free_blocks() == 0
        del pointer
        assert pinned.n_free_blocks() == 1
        pinned.free_all_blocks()
        assert pinned.n_free_blocks() == cm.pinned_pool().stats().reserved_current == 0
    """)


def test_a_shortage_empties_cupys_own_pool(with_cupy):
    with_cupy("""
        cm.install("cupy")
        pool = cupy.get_default_memory_pool()
        pool.free = 512
        taken = cm.DeviceBuffer.unpooled(8 << 20)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.cuda.alloc(cm.Device().total_memory - (1 << 20))
        assert (pool.free, pool.used_bytes()) == (0, 0)
    """)


def test_the_limit_covers_old_and_new_arrays_and_no_other_owner(with_cupy):
    with_cupy("""
        import gc
        pool, Error = cupy.get_default_memory_pool(), cupy.cuda.memory.OutOfMemoryError
        pool.set_limit(4096)
        pool.used, pool.free = 1024, 2048
        cm.install("cupy")
        others = cm.DeviceBuffer(1 << 20)
        kept = cupy.cuda.alloc(3000)
        assert pool.total_bytes() == 4096
        assert pytest.raises(Error, cupy.cuda.alloc, 1).value.args == (512, 4096, 4096)
        pytest.raises(Error, cupy.cuda.alloc, 2**64 - 1)
        assert cupy.cuda.alloc(0).ptr == 0
        pool.used = 0

        gc.disable()
        cycle = [cupy.cuda.alloc(1024)]
        cycle.append(cycle)
        del cycle
        assert cupy.cuda.alloc(1024).ptr

        pool.set_limit(0)
        assert cupy.cuda.alloc(1 << 20).ptr
        pytest.raises(Error, cupy.cuda.alloc, 2**64 - 1)
        pool.set_limit(512)
        pytest.raises(Error, cupy.cuda.alloc, 1)
        assert pool.used_bytes() == 3072
    """)


def test_each_device_has_its_own_figures(with_cupy):
    source = """
        cm.install("cupy")
        pool = cupy.get_default_memory_pool()
        cm.Device(1).make_current()
        pointer = cupy.cuda.alloc(100)
        assert pool.used_bytes() == 512
        cm.Device(0).make_current()
        del pointer
        assert pool.total_bytes() == 0
        cm.Device(1).make_current()
        assert (pool.used_bytes(), pool.total_bytes()) == (0, 512)
    """
    with_cupy(source, CUDAMEM_SIM_DEVICES=2)


HOOK = """
        cm.install("cupy")
        heard, hooks = [], cupy.cuda.memory_hook.get_memory_hooks()
        class Hook:
            def __getattr__(self, event):
                return lambda **arguments: heard.append((event, arguments))
        def events():
            names = [event.removesuffix("process") for event, _ in heard]
            heard.clear()
            return " ".join(names)
"""


def test_hooks_hear_of_allocations_and_frees(with_cupy):
    source = """
        hooks["hook"] = Hook()
        pointer = cupy.cuda.alloc(24)
        address, identity = pointer.ptr, id(pointer.mem)
        del pointer
        about = dict(device_id=0, mem_size=512)
        assert heard == [
            ("malloc_preprocess", dict(about, size=24)),
            ("alloc_preprocess", about),
            ("alloc_postprocess", dict(about, mem_ptr=address)),
            ("malloc_postprocess", dict(about, size=24, mem_ptr=address, pmem_id=identity)),
            ("free_preprocess", dict(about, mem_ptr=address, pmem_id=identity)),
            ("free_postprocess", dict(about, mem_ptr=address, pmem_id=identity)),
        ]
        heard.clear()
        cupy.cuda.alloc(24)
        assert events() == "malloc_pre malloc_post free_pre free_post"
        cupy.cuda.alloc(0)
        assert events() == "malloc_pre malloc_post"
        cupy.get_default_memory_pool().set_limit(512)
        pytest.raises(MemoryError, cupy.cuda.alloc, 1024)
        assert (heard[-1][1]["mem_ptr"], heard[-1][1]["pmem_id"]) == (0, 0)
        assert events() == "malloc_pre malloc_post"
    """
    with_cupy(HOOK + source)


def test_hooks_belong_to_their_thread(with_cupy):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        early = cupy.cuda.alloc(1)
        hooks["hook"] = Hook()
        ThreadPoolExecutor().submit(lambda: cupy.cuda.alloc(1).ptr).result()
        assert events() == ""
        del early
        assert events() == "free_pre free_post"
        hooks.clear()
        cupy.cuda.alloc(1)
        assert events() == ""
    """
    with_cupy(HOOK + source)


@pytest.mark.parametrize("event", ["malloc_pre", "alloc_pre", "alloc_post", "free_pre"])
def test_a_hook_that_raises_leaks_nothing(with_cupy, event):
    source = f"""
        import gc
        Hook.{event}process = lambda self, **arguments: 1 / 0
        hooks["hook"] = Hook()
        pytest.raises(ZeroDivisionError, lambda: cupy.cuda.alloc(1).mem.free())
        gc.collect()
        assert cupy.get_default_memory_pool().used_bytes() == 0
        assert cm.get_pool().stats().allocations == 0
    """
    with_cupy(HOOK + source)


def test_an_instance_of_a_compiled_class_can_change_class():
    class Derived(collections.deque):
        __slots__ = ()

    class Larger(collections.deque):
        __slots__ = ("field",)

    instance, references = collections.deque([1]), sys.getrefcount(Derived)
    set_class(instance, Derived)
    assert (type(instance), list(instance)) == (Derived, [1])
    set_class(instance, collections.deque)
    assert sys.getrefcount(Derived) == references
    for unfit in (Larger, list, type("WithDict", (collections.deque,), {})):
        with pytest.raises(TypeError, match="cannot turn a deque"):
            set_class(instance, unfit)
