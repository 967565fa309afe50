"""Nothing that cudamem does for itself ruins a capture that another library is making."""

import contextlib

import numpy as np
import pytest
from support import MIB, rawcuda, run_script
from support.buffers import Foreign, held_briefly, settle, values, whole_pages
from support.captures import cupy_capture, drop_and_allocate, exported, torch_capture
from support.driver import on_new_thread
from support.kernels import HEADER, entry
from support.loaders import numbered
from support.rawdlpack import Consumed

import cudamem as cm


def passed_on(pool):
    buf = cm.asbuffer(Foreign.over(pool.allocate(8)))
    assert buf.__cuda_array_interface__
    return buf


def drop_and_trim(pool, stream, made):
    made.clear()
    pool.trim_to(0)


def read(pool, stream, made):
    assert values(made[0][:8]) == {5}


def export_batches(pool, stream, made):
    for batch in cm.data.Loader(numbered(40, 2**16), 2, stream=stream, pool=pool):
        assert batch.__cuda_array_interface__
        Consumed(batch.__dlpack__(stream=stream.handle)).delete()


def release_the_rest(pool, stream, made):
    while made:
        made.pop().close()
    stream.synchronize()


HOUSEKEEPING = [drop_and_allocate, drop_and_trim, read, export_batches, release_the_rest]


@pytest.mark.parametrize("mode", [rawcuda.GLOBAL, rawcuda.THREAD_LOCAL, rawcuda.RELAXED])
@pytest.mark.parametrize("housekeeping", HOUSEKEEPING)
@pytest.mark.parametrize("run", [lambda work: work(), on_new_thread], ids=["here", "on a thread"])
def test_a_capture_that_nobody_told_us_of(cuda, scope, pool, mode, housekeeping, run):
    theirs, target, stream, made = scope.stream(), scope.memory(8), cm.Stream(), [exported(pool)]
    made += [cm.PinnedHostBuffer.register(whole_pages(4096)), cm.ManagedBuffer(8)]
    made += [cm.DeviceBuffer.unpooled(8), cm.Module.from_ptx(HEADER + entry("empty"))]
    made[0][:8].memset(5)
    settle()
    with cuda.capture(theirs, mode) as graph:
        cuda.memset(target, 7, 8, theirs)
        run(lambda: housekeeping(pool, stream, made))
    graph.launch(theirs)
    assert set(cuda.download(target, 8, theirs)) == {7}
    graph.destroy()


def test_memory_freed_beside_it_is_still_not_reused_early(cuda, scope, pool):
    capturing, working, result = scope.stream(), scope.stream(), scope.memory(MIB)
    stream, buf = cm.Stream(), exported(pool, 200 * MIB)
    buf.memset(1)
    settle()
    with held_briefly(working), cuda.capture(capturing, rawcuda.RELAXED) as graph:
        cuda.copy(result, buf.ptr, MIB, working)
        del buf
        pool.allocate(200 * MIB, stream).memset(2)
    graph.destroy()
    assert set(cuda.download(result, MIB, working)) == {1}


def test_the_pool_stays_small_after_it(cuda, scope, pool):
    with cuda.capture(scope.stream()) as graph:
        pass
    graph.destroy()
    for _ in range(40):
        exported(pool, 64 * MIB).close()
    assert pool.stats().reserved_high <= 512 * MIB


def test_imported_arrays_do_not_pile_up_after_it(cuda, scope, pool):
    theirs = scope.stream()
    with cuda.capture(theirs) as graph:
        pass
    graph.destroy()
    for _ in range(40):
        passed_on(pool)
        assert pool.stats().allocations <= 10


def test_pinned_memory_does_not_either(cuda, scope):
    with cuda.capture(scope.stream()) as graph:
        pass
    graph.destroy()
    before = cm.pinned_pool().stats().reserved_current
    for _ in range(60):
        assert cm.PinnedHostBuffer(4 * MIB, mapped=True).__cuda_array_interface__
    assert cm.pinned_pool().stats().reserved_current - before <= 128 * MIB


def test_dropping_them_waits_for_nothing(cuda, scope, pool):
    theirs = scope.stream()
    made = [passed_on(pool) for _ in range(20)]
    with cuda.capture(theirs) as graph:
        pass
    graph.destroy()
    with cm.testing.hold(theirs):
        made.clear()
        assert pool.stats().allocations == 20


def test_one_that_begins_during_ours_is_remembered(cuda, scope, pool):
    theirs, stream, made = scope.stream(), cm.Stream(), [exported(pool)]
    settle()
    with contextlib.ExitStack() as later:
        with cm.Graph.capture(stream, mode="relaxed"):
            graph = later.enter_context(cuda.capture(theirs, rawcuda.RELAXED))
        drop_and_allocate(pool, stream, made)
    assert graph.handle
    graph.destroy()


def test_an_export_spares_a_blocking_streams_capture_once_pytorch_is_imported(cuda, scope):
    pytest.importorskip("torch")
    theirs, stream = scope.stream(blocking=True), cm.Stream()
    buf = cm.DeviceBuffer.zeros(8, stream=stream)
    with cm.testing.hold(stream), cuda.capture(theirs) as graph:
        buf.memset(1)
        assert buf.__cuda_array_interface__["stream"] == stream.handle
    graph.destroy()


@pytest.mark.gpu
@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_librarys_capture(name, installed):
    pytest.importorskip(name)
    script = f"""
        import {name}
        from support.captures import beside_a_library
        if {installed}:
            cm.install({name!r})
        beside_a_library({name!r})
    """
    run_script(script)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_after_their_captures_a_free_still_waits_for_nothing(name, scope, pool):
    library, held, stream = pytest.importorskip(name), scope.stream(), cm.Stream()
    settle()
    {"torch": torch_capture, "cupy": cupy_capture}[name](library, int)
    exported(pool).close()
    with cm.testing.hold(held):
        for _ in range(3):
            made = [exported(pool)]
            drop_and_allocate(pool, stream, made)
    assert np.array_equal(made[0].shape, [200 * MIB])


def test_borrowing_leaves_a_blocking_streams_capture_alone(cuda):
    stream, buf = cm.Stream(blocking=True), cm.DeviceBuffer.zeros(8)
    cm.Device().synchronize()
    with cuda.capture(stream.handle) as graph:
        cm.DeviceBuffer.from_ptr(buf.ptr, 8).memset(3, stream)
    graph.launch(stream.handle)
    assert buf.to_host().tolist() == [3] * 8
    graph.destroy()


@pytest.mark.parametrize("how", ["interface", "dlpack"])
def test_an_export_ties_the_memory_to_the_graph(cuda, pool, how):
    stream = cm.Stream()
    buf = pool.allocate(2 * MIB, stream)
    address = buf.ptr
    with cuda.capture(stream.handle) as graph:
        assert buf.__dlpack__(stream=stream) if how == "dlpack" else buf.__cuda_array_interface__
        cuda.memset(address, 1, MIB, stream.handle)
    del buf
    cm.Device().synchronize()
    assert pool.allocate(2 * MIB, stream).ptr != address
    graph.destroy()
