"""cm.save_async: its snapshot, the order of saves, and what happens at exit."""

import errno
import gc
import os
import threading
from concurrent.futures import Future, wait

import numpy as np
import pytest
from support import MIB, run_python, run_script
from support.files import assert_same, release_snapshots, sample
from support.strided import Twins

import cudamem as cm
from cudamem.io import background, snapshots


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def disk(monkeypatch):
    """An event that background writes wait for."""
    ready, write = threading.Event(), background.write_arrays

    def slowly(*arguments):
        assert ready.wait(60)
        write(*arguments)

    monkeypatch.setattr(background, "write_arrays", slowly)
    yield ready
    ready.set()
    wait(list(background._pending))


@pytest.fixture(params=["gpu", "pinned"])
def place(request, monkeypatch):
    monkeypatch.setattr(snapshots, "is_installed", lambda name: True)  # as PyTorch may be in use
    monkeypatch.setattr(snapshots, "_SPARE_BYTES", 0 if request.param == "gpu" else 2**60)
    release_snapshots()
    return request.param


def pinned_bytes():
    return cm.pinned_pool().stats().used_current


def test_the_file_has_the_values_as_of_the_call(path, disk, place):
    buf, host = cm.DeviceBuffer.zeros(8 * MIB), sample((300, 500), ">i4").T
    dense, sparse = (Twins((9, 70), "f4", view) for view in (np.transpose, lambda a: a[::-1, :3]))
    tree = {"buf": buf, "host": host, "dense": dense.array, "sparse": sparse.array, "list": [1]}
    buf.memset(7, stream=cm.Stream())
    before, expected = pinned_bytes(), host.copy()
    future = cm.save_async(path, tree)
    assert (pinned_bytes() - before >= buf.nbytes) == (place == "pinned")
    for memory in (buf, dense.memory, sparse.memory):
        memory.memset(1, stream=cm.Stream())
    buf.close()
    host[...] = 0
    tree["list"].append(2)
    assert isinstance(future, Future) and not future.cancel() and not path.exists()
    disk.set()
    assert future.result() is None and pinned_bytes() == before
    loaded = cm.load(path)
    assert (loaded["buf"].to_host() == 7).all() and loaded["list"] == [1]
    assert_same(loaded["host"], expected)
    assert_same(loaded["dense"].to_host(), dense.view)
    assert_same(loaded["sparse"].to_host(), sparse.view)


def test_one_array_is_a_npy_file(path, place):
    cm.save_async(path, cm.DeviceBuffer.full(3, 7, "i4")).result()
    assert np.load(path).tolist() == [7, 7, 7]


def test_without_memory_for_a_snapshot_it_saves_at_once(path, monkeypatch):
    monkeypatch.setattr(snapshots, "_SPARE_BYTES", 2**60)
    buf, pool = cm.DeviceBuffer.full(8 * MIB, 7, "u1"), cm.pinned_pool()
    limit, pool.max_size = pool.max_size, pinned_bytes()
    try:
        assert cm.save_async(path, buf).done()
    finally:
        pool.max_size = limit
    assert (np.load(path) == 7).all()


def test_a_snapshot_on_the_gpu_is_written_without_more_memory_there(path, disk, place):
    if not cm.testing.is_simulated():
        pytest.skip("needs the simulator")
    twins = Twins((9, 70), "f4", np.transpose)
    future = cm.save_async(path, twins.array)
    with cm.testing.fail("cuMemAlloc", error="out_of_memory", count=None):
        disk.set()
        future.result()
    assert_same(np.load(path), twins.view)


def test_a_snapshot_takes_nothing_from_the_programs_pool(path, place, pool):
    twins = Twins((9, 70), "f4", lambda array: array[:, :3])
    before = cm.Device().memory_info()[0]
    with cm.use_pool(pool):
        cm.save_async(path, twins.array).result()
        assert pool.stats().reserved_current == 0
        release_snapshots()
        assert not cm.testing.is_simulated() or cm.Device().memory_info()[0] == before
        pool.sleep()
        try:
            cm.save_async(path, twins.array).result()
        finally:
            pool.wake()
    assert_same(np.load(path), twins.view)


class TestOrder:
    def test_a_third_save_waits_for_the_first(self, path, disk, others):
        first, second = (cm.save_async(path, [number]) for number in (1, 2))
        starting = others.submit(lambda: (cm.save_async(path, [3]), first.done()))
        assert not wait([starting], 0.1).done
        disk.set()
        third, waited = starting.result()
        third.result()
        assert waited and second.done() and cm.load(path) == [3]

    def test_save_and_load_follow_it_under_any_name(self, path, disk, others):
        link = path.with_name("latest")
        link.symlink_to(path.name)
        cm.save_async(path, [1])
        cm.save(path.with_name("state2"), [0])  # which is another file
        loading = others.submit(cm.load, link)
        assert not wait([loading], 0.1).done
        disk.set()
        assert loading.result() == [1]
        disk.clear()
        cm.save_async(path, [2])
        saving = others.submit(cm.save, link, [3])
        assert not wait([saving], 0.1).done
        disk.set()
        saving.result()
        assert cm.load(path) == [3]

    def test_a_callback_may_save(self, path, disk):
        done = Future()
        cm.save_async(path, [1]).add_done_callback(lambda _: done.set_result(cm.save(path, [3])))
        cm.save_async(path, [2])
        disk.set()
        done.result(60)
        assert cm.load(path) == [3]


class TestFailures:
    def test_the_future_has_the_error_and_not_the_snapshot(self, path, place, monkeypatch):
        def full(descriptor):
            raise OSError(errno.ENOSPC, "full")

        cm.save(path, [1])
        buf, before = cm.DeviceBuffer.zeros(MIB), pinned_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            errors = [cm.save_async(name, [buf]).exception() for name in (path, path / "x")]
        assert [error.errno for error in errors] == [errno.ENOSPC, errno.ENOTDIR]
        assert pinned_bytes() == before
        assert cm.load(path) == [1] and os.listdir(path.parent) == [path.name]

    def test_an_error_that_nobody_collects_is_reported(self, path):
        with pytest.warns(RuntimeWarning, match="(?s)saving .*missing failed.*FileNotFoundError"):
            wait([cm.save_async(path / "missing", [1])])
            for thread in threading.enumerate():
                if thread.name == "cudamem-save":
                    thread.join()
            gc.collect()

    def test_also_at_exit(self):
        done = run_python("-c", "import cudamem as cm; kept = cm.save_async('no/such', [1])")
        assert done.stderr.count("no/such failed, and nobody asked") == 1


class TestProcesses:
    SLOW = """
        import os, time
        os.fsync = lambda descriptor: time.sleep(0.2)
    """

    def test_exit_waits_also_for_a_save_from_an_exit_handler(self, path):
        run_script(f"""{self.SLOW}
        import atexit
        atexit.register(cm.save_async, "{path}2", [2])
        cm.save_async("{path}", [cm.DeviceBuffer.full(3, 7, "u1")])
        """)
        assert cm.load(path)[0].to_host().tolist() == [7, 7, 7] and cm.load(f"{path}2") == [2]

    def test_one_that_a_daemon_starts_as_exit_begins_is_finished(self, path):
        run_script(f"""{self.SLOW}
        import atexit, threading
        from cudamem.io import background
        meeting, take, write = threading.Barrier(2), background._snapshot, background.write_arrays
        background._snapshot = lambda *given: (meeting.wait(), meeting.wait(), take(*given))[2]
        background.write_arrays = lambda *given: (
            meeting.wait(), background._exiting.wait(), write(*given)
        )
        threading.Thread(target=cm.save_async, args=("{path}", [1]), daemon=True).start()
        meeting.wait()
        atexit.register(lambda: (meeting.wait(), meeting.wait()))
        """)
        assert cm.load(path) == [1]

    def test_a_fork_does_not_wait_for_its_parents_save(self, path):
        run_script(f"""{self.SLOW}
        import sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        cm.save_async("{path}", [1])
        if not os.fork():
            cm.save_async("{path}2", [2])
            sys.exit()
        assert os.wait()[1] == 0
        """)
        assert (cm.load(path), cm.load(f"{path}2")) == ([1], [2])

    def test_a_kill_leaves_the_previous_file(self, path):
        cm.save(path, [1])
        script = "import os, cudamem; os.fsync = lambda _: os.kill(os.getpid(), 9)"
        assert run_python("-c", f"{script}; cudamem.save_async('{path}', [2])").returncode == -9
        assert cm.load(path) == [1]


class TestShortage:
    """Straight after the call, the program takes nearly all the memory that was free before it."""

    SCRIPT = """
        import threading
        from cudamem.io import background, snapshots
        snapshots._SPARE_BYTES, size = 0, {size}
        {setup}
        state = full(size, 7)
        cm.save_async("warm", [full(8, 7)]).result()
        write, ready = background.write_arrays, threading.Event()
        background.write_arrays = lambda *arguments: (ready.wait(), write(*arguments))
        free = cm.Device().memory_info()[0]
        future = cm.save_async("state", [state])
        print(free - cm.Device().memory_info()[0] > size // 2)
        print(cm.pinned_pool().stats().used_current >= size)
        threading.Timer(0.2, ready.set).start()
        rest = full(free - size // 2, 1)
        del rest
        future.result()
        assert (cm.load("state")[0].to_host() == 7).all()
    """
    TORCH = "full = lambda n, value: torch.full((n,), value, dtype=torch.uint8, device='cuda')"

    @pytest.mark.parametrize(
        ("library", "setup", "pinned"),
        [
            (None, "full = lambda n, value: cm.DeviceBuffer.full(n, value, 'u1')", False),
            ("torch", f"import torch; {TORCH}", True),
            ("torch", f"import torch; cm.install('torch'); {TORCH}", False),
            ("cupy", "import cupy; full = lambda n, value: cupy.full(n, value, 'u1')", True),
        ],
        ids=["buffers", "torch", "torch installed", "cupy"],
    )
    def test_the_snapshot_on_the_gpu_gives_way(self, library, setup, pinned):
        simulated = cm.testing.is_simulated()
        if library:
            pytest.importorskip(library)
            if simulated:
                pytest.skip("needs a GPU")
        script = self.SCRIPT.format(size=(32 if simulated else 1024) * MIB, setup=setup)
        assert run_script(script, CUDAMEM_SIM_MEMORY="256MiB") == f"True\n{pinned}\n"
