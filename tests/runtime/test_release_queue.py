"""Destructors that run when, or on a thread that, cudamem chooses."""

import contextlib
import threading
import time
import weakref
from concurrent.futures import wait

import numpy as np
import pytest
from support import FREE_THREADED, KIB, MIB, finish_drops, run_script
from support.driver import OtherContext, RawMemory
from support.driver_table import MOMENT, during
from support.kernels import HEADER, entry
from support.peer import eventually, other  # noqa: F401
from support.rawcuda import Status

import cudamem as cm

# ruff: noqa: F811


class TestOnOurThreads:
    """Meanwhile another library captures in global mode, which any thread's cuMemFree can ruin."""

    @pytest.fixture
    def freed_in_capture(self, cuda, own):
        stream = own.stream()

        @contextlib.contextmanager
        def capture(freed):
            assert not freed
            with cuda.capture(stream) as graph:
                assert cm.Stream.borrow(stream).is_capturing
                yield
                if FREE_THREADED:  # the destructor would run on this thread, so it is put off
                    time.sleep(MOMENT)
                else:
                    assert eventually(lambda: freed)
            graph.destroy()
            if FREE_THREADED:
                eventually(lambda: cm.Device().synchronize() or finish_drops() or freed)
            assert freed == [Status.SUCCESS]

        return capture

    @pytest.mark.parametrize("method", ["on_done", "launch_host_function"])
    def test_what_a_callback_holds(self, cuda, freed_in_capture, method):
        stream, go, owner = cm.Stream(), threading.Event(), RawMemory(cuda)
        capture = freed_in_capture(owner.freed)
        getattr(stream, method)(lambda _=owner: go.wait(20))
        del owner
        with capture:
            go.set()

    def test_what_a_cancelled_callback_holds(self, cuda, freed_in_capture):
        stream, go, owner = cm.Stream(), threading.Event(), RawMemory(cuda)
        capture = freed_in_capture(owner.freed)
        stream.on_done(lambda: go.wait(20))
        assert stream.on_done(lambda _=owner: None).cancel()
        del owner
        with capture:
            go.set()

    def test_a_host_batch_that_was_prefetched(self, cuda, freed_in_capture):
        go, owners = threading.Event(), [RawMemory(cuda)]

        class Owning(np.ndarray):
            def __init__(self, *_):
                self.owner = owners.pop()

        def batches():
            yield np.zeros(4)
            go.wait(20)
            yield Owning(4)

        with cm.data.prefetch(batches()) as uploaded:
            next(uploaded)
            with freed_in_capture(owners[0].freed):
                go.set()

    def test_the_owner_of_memory_that_another_process_lets_go_of(
        self, cuda, freed_in_capture, other
    ):
        owner = RawMemory(cuda)
        buf, freed = cm.DeviceBuffer.from_ptr(owner.ptr, 256, owner=owner), owner.freed
        other("part = handle.open()", handle=buf.ipc_handle())
        del buf, owner
        cm.Device().synchronize()
        with freed_in_capture(freed):
            other("part.close(); cm.Device().synchronize()")


def test_a_host_function_that_runs_out_of_memory_collects_no_garbage():
    script = """
        import gc
        from support import rawcuda
        from support.driver import RawMemory

        pool, stream = cm.MemPool(max_size=4 << 20), cm.Stream()
        taken = pool.allocate(3 << 20)
        gc.disable()
        garbage = RawMemory(rawcuda.driver())  # its free would wait for the function's stream
        garbage.cycle, freed = garbage, garbage.freed
        del garbage
        error = stream.launch_host_function(lambda: pool.allocate(3 << 20)).exception(20)
        print(type(error).__name__, freed)
        stream.synchronize()
        gc.collect()
    """
    assert run_script(script, timeout=40) == "OutOfMemoryError []\n"


@pytest.mark.sim
def test_releases_that_each_defer_another_do_not_nest():
    script = """
        import threading

        def main():
            stream, base = cm.Stream(), cm.DeviceBuffer(5001)
            with cm.testing.hold(stream):
                for address in range(base.ptr + 1, base.ptr + 5001):
                    inner = cm.DeviceBuffer.from_ptr(address, 1, owner=object(), stream=stream)
                    cm.DeviceBuffer.from_ptr(address, 1, owner=inner, stream=stream).memset(0)
                del inner
            stream.on_done(int).result()
            cm.DeviceBuffer.from_ptr(base.ptr, 1, owner=object()).close()
            print("survived")

        threading.stack_size(256 << 10)
        (thread := threading.Thread(target=main)).start()
        thread.join()
    """
    assert run_script(script) == "survived\n"


@pytest.mark.sim
def test_two_threads_both_get_memory_that_a_deferred_release_holds(others):
    stream, waiting = cm.Stream(), threading.Event()
    with cm.MemPool(max_size=8 * MIB) as pool:
        owner = pool.allocate(8 * MIB)
        alias = cm.DeviceBuffer.from_ptr(owner.ptr, 4 * KIB, owner=owner, stream=stream)
        with during("cuEventSynchronize", 1, waiting.set), cm.testing.hold(stream):
            alias.memset(1)
            del alias, owner
            wanted = [others.submit(pool.allocate, MIB)]
            assert waiting.wait(10)
            wanted.append(others.submit(pool.allocate, MIB))
            assert not wait(wanted, 10 * MOMENT).done
        assert [future.result().nbytes for future in wanted] == [MIB, MIB]


@pytest.mark.sim
@pytest.mark.skipif(FREE_THREADED, reason="a borrowed context needs an owner")
def test_an_owners_destructor_finishes_with_a_context_before_destroying_it(cuda):
    unloaded = []

    class Engine:
        def __init__(self):
            self.context = OtherContext(cuda)
            device = cm.Device.borrow(self.context.handle)
            self.module = cm.Module.from_ptx(HEADER + entry("empty"), device=device)

        def __del__(self):
            before = cm.testing.calls().get("cuModuleUnload", 0)
            del self.module
            unloaded.append(cm.testing.calls().get("cuModuleUnload", 0) - before)

    memory = cm.DeviceBuffer(256)
    cm.DeviceBuffer.from_ptr(memory.ptr, 256, owner=Engine())
    assert unloaded == [1]


def test_a_dropped_context_is_let_go_after_another_librarys_capture(cuda, own):
    with cuda.capture(own.stream()) as graph:  # from now on, an event could ruin a capture
        pass
    graph.destroy()
    context = OtherContext(cuda)
    cm.Stream(cm.Device.borrow(context.handle, context)).close()
    alive = weakref.ref(context)
    del context
    cm.Device().synchronize()
    assert alive() is None
