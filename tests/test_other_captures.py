"""Nothing that cudamem does for itself ruins a capture that another library is making."""

import gc
import threading

import numpy as np
import pytest
import rawcuda
from buffer_support import Foreign, held_briefly, settle, values
from driver_support import on_new_thread
from loader_support import numbered
from rawdlpack import Consumed
from support import MIB, run_script

import cudamem as cm


def exported(pool, nbytes=200 * MIB):
    buf = pool.allocate(nbytes)
    assert buf.__cuda_array_interface__
    return buf


def drop_and_allocate(pool, stream, made):
    made.clear()
    made.append(pool.allocate(200 * MIB, stream))


def drop_and_trim(pool, stream, made):
    made.clear()
    pool.trim_to(0)


def read(pool, stream, made):
    assert values(made[0][:8]) == {5}


def export_batches(pool, stream, made):
    for batch in cm.data.Loader(numbered(40, 2**16), 2, stream=stream, pool=pool):
        assert batch.__cuda_array_interface__
        Consumed(batch.__dlpack__(stream=stream.handle)).delete()


CHORES = [drop_and_allocate, drop_and_trim, read, export_batches]


@pytest.mark.parametrize("mode", [rawcuda.GLOBAL, rawcuda.THREAD_LOCAL, rawcuda.RELAXED])
@pytest.mark.parametrize("chore", CHORES)
@pytest.mark.parametrize("run", [lambda work: work(), on_new_thread], ids=["here", "on a thread"])
def test_a_capture_that_nobody_told_us_of(cuda, scope, pool, mode, chore, run):
    theirs, target, stream, made = scope.stream(), scope.memory(8), cm.Stream(), [exported(pool)]
    made[0][:8].memset(5)
    settle()
    with cuda.capture(theirs, mode) as graph:
        cuda.memset(target, 7, 8, theirs)
        run(lambda: chore(pool, stream, made))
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
        cm.asbuffer(Foreign.over(pool.allocate(8)), stream=theirs).zero()
        assert pool.stats().allocations <= 10


def torch_capture(torch, work):
    count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    count += 1
    with torch.cuda.graph(graph):
        count += 1
        work()
    graph.replay()
    assert count.item() == 2


def cupy_capture(cupy, work):
    count, stream = cupy.zeros(1), cupy.cuda.Stream(non_blocking=True)
    count += 1
    cupy.cuda.get_current_stream().synchronize()
    with stream:
        stream.begin_capture()
        count += 1
        work()
        stream.end_capture().launch()
        assert count.item() == 2


def beside_a_library(name):
    library, capture = __import__(name), {"torch": torch_capture, "cupy": cupy_capture}[name]
    pool, stream = cm.get_pool(), cm.Stream()
    made = [exported(pool)]
    capture(library, lambda: drop_and_allocate(pool, stream, made))
    made.clear()

    def feed():
        loader = cm.data.Loader(numbered(40, 2**16), 2, stream=stream)
        while not stop.is_set():
            seen.extend(batch.__cuda_array_interface__["shape"] for batch in loader)
            fed.set()

    stop, fed, seen = threading.Event(), threading.Event(), []
    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        assert fed.wait(60)
        gc.freeze()  # PyTorch collects before each capture
        for _ in range(30):
            fed.clear()
            capture(library, lambda: fed.wait(0.002))
    finally:
        stop.set()
        feeder.join()
    assert set(seen) == {(2, 2**16)}


@pytest.mark.gpu
@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_librarys_capture(name, installed):
    pytest.importorskip(name)
    script = f"""
        import {name}, test_other_captures
        if {installed}:
            cm.install({name!r})
        test_other_captures.beside_a_library({name!r})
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
