"""A Loader while its files change, and while its process is interrupted, forks or ends."""

import contextlib
import errno
import itertools
import os
import resource
import signal
import sys
import textwrap
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import KIB, run_python, run_script
from support.buffers import assert_same, sample, settle
from support.loaders import joined, lists, live_blocks, numbered, open_files, order, saved

import cudamem as cm
from cudamem.data import Loader, Rows, Tokens


@contextlib.contextmanager
def few_descriptors():
    """Lower the limit, and yield it."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * max(map(int, os.listdir("/proc/self/fd"))) + 40
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield limit
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def shards(folder, count):
    return [saved(folder / f"{n}.npy", np.full((2, 3), n, "int32")) for n in range(count)]


OPENERS = {
    "file": Rows,
    "map": lambda path: np.load(path, mmap_mode="r"),
    "strided map": lambda path: np.load(path, mmap_mode="r")[:, ::-1],
    "fortran": Rows,
}


def stored(folder, how, array):
    path = saved(folder / "rows.npy", np.asfortranarray(array) if how == "fortran" else array)
    return path, OPENERS[how](path)


class TestFiles:
    @pytest.mark.parametrize("shuffle", [False, True])
    @pytest.mark.parametrize("lost", [1, 5000, 150 * KIB, "all"])
    @pytest.mark.parametrize("how", OPENERS)
    def test_one_cut_short_is_named_and_no_wrong_row_comes_first(
        self, tmp_path, how, lost, shuffle
    ):
        array, batches = sample((300, 1000)) | 1, []
        path, source = stored(tmp_path, how, array)
        with Loader(source, 50, shuffle=shuffle, prefetch=0) as loader:
            batches.append(next(loop := iter(loader)))
            os.truncate(path, 0 if lost == "all" else path.stat().st_size - lost)
            with pytest.raises(ValueError, match="rows.npy: the file was cut short"):
                batches.extend(loop)
            assert loader.state_dict()["position"] == 50 * len(batches)
        expected = array[order(300, 0 if shuffle else None), :: -1 if how == "strided map" else 1]
        assert lists(batches) == expected.reshape(6, 50, -1)[: len(batches)].tolist()

    @pytest.mark.parametrize("how", OPENERS)
    def test_one_cut_in_the_middle_of_an_epoch(self, tmp_path, how):
        path, source = stored(tmp_path, how, sample((2000, 1000)))
        loader = Loader(source, 100, shuffle=True, prefetch=4)
        with loader, pytest.raises(ValueError, match="rows.npy: the file was cut short"):
            for _ in loader:
                os.truncate(path, 1000)

    def test_a_repair_lets_it_go_on(self, tmp_path):
        path, batches = saved(tmp_path / "tokens.npy", numbered(41, dtype="u2")), []
        whole = path.read_bytes()
        with Loader(Tokens(path, 4), 2, prefetch=0) as loader:
            batches.append(next(loop := iter(loader)))
            os.truncate(path, len(whole) - 1)  # of the last target alone
            with pytest.raises(ValueError, match="tokens.npy: the file was cut short"):
                batches.extend(loop)
            path.write_bytes(whole)
            loader.load_state_dict(loader.state_dict())
            batches.extend(loader)
        assert joined(targets for _, targets in batches).ravel().tolist() == list(range(1, 41))

    @pytest.mark.parametrize("how", OPENERS)
    def test_one_that_lost_a_byte_before_the_loader_was_made(self, tmp_path, how):
        path, source = stored(tmp_path, how, sample((30, 100)))
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(ValueError, match="rows.npy: the file (is|was) cut short"):
            list(Loader(source, 10))

    def test_a_map_whose_file_is_unknown_raises_too(self, tmp_path):
        path, source = stored(tmp_path, "map", sample((300, 1000)))
        os.truncate(path, 1000)
        with pytest.raises(ValueError, match="the array: .* cut short"):
            list(Loader(np.asarray(source), 100))

    @pytest.mark.parametrize("change", ["replaced", "deleted"])
    @pytest.mark.parametrize("how", OPENERS)
    def test_an_open_one_is_read_to_the_end_whatever_becomes_of_its_name(
        self, tmp_path, how, change
    ):
        array = sample((30, 100))
        path, source = stored(tmp_path, how, array)
        with Loader(source, 8, prefetch=0) as loader:
            first = next(loop := iter(loader))
            if change == "replaced":
                saved(tmp_path / "new.npy", array[:2]).replace(path)
            else:
                path.unlink()
            assert_same(joined([first, *loop]), array[:, ::-1] if how == "strided map" else array)

    @pytest.mark.parametrize("age", ["old", "new", "newer"])
    def test_one_that_the_system_renumbers_is_known_by_its_size_and_time(self, tmp_path, age):
        path, twin = saved(tmp_path / "rows.npy", numbered(4)), tmp_path / "twin.npy"
        saved(twin, numbered(4, dtype="uint32"))  # which shows whether the header is read again
        time = path.stat().st_mtime_ns + 10**10 if age == "new" else 10**18
        os.utime(path, ns=(time, time))
        os.utime(twin, ns=(time, time + (age == "newer")))
        source = Rows(path)
        twin.replace(path)
        if age == "old":
            assert lists(Loader(source, 4)) == [[0, 1, 2, 3]]
        else:
            with pytest.raises(ValueError, match="replaced"):
                Loader(source, 4)

    def test_one_replaced_or_deleted_before_the_loader_was_made(self, tmp_path):
        path, source = stored(tmp_path, "file", numbered(4))
        saved(tmp_path / "new.npy", numbered(4) + 1).replace(path)
        assert lists(Loader(source, 4)) == [[1, 2, 3, 4]]
        path.unlink()
        with pytest.raises(FileNotFoundError, match="rows.npy"):
            Loader(source, 2)
        assert open_files(tmp_path) == 0

    @pytest.mark.parametrize("shuffle", [False, True], ids=["read", "mapped"])
    def test_there_may_be_more_shards_than_descriptors(self, tmp_path, shuffle):
        with few_descriptors() as limit:
            paths = shards(tmp_path, limit + 10)
            with Loader((paths, paths), 64, shuffle=shuffle) as loader:
                assert open_files(tmp_path) == (0 if shuffle else limit // 4 + 1)
                found = joined(second for _, second in loader)
        rows = order(2 * len(paths)) if shuffle else range(2 * len(paths))
        assert found[:, 2].tolist() == [row // 2 for row in rows]
        assert open_files(tmp_path) == 0

    def test_a_shard_that_is_not_held_open_must_stay_the_same_file(self, tmp_path):
        with few_descriptors() as limit:
            *_, last = paths = shards(tmp_path, limit // 2)
            loader = Loader(paths, 4, prefetch=0)
        with loader:
            next(loop := iter(loader))
            saved(tmp_path / "new.npy", np.load(last)).replace(last)
            with pytest.raises(ValueError, match=f"{last.name}: the file has been replaced"):
                list(loop)
            last.unlink()
            with pytest.raises(OSError, match=last.name) as caught:
                list(loader)
            assert caught.value.errno == errno.ENOENT


BUS_ERROR = """
    import faulthandler, os, resource, signal
    import numpy as np
    import cudamem as cm

    def survive():
        try:
            list(loader)
        except ValueError as error:
            print(str(error).rpartition("/")[2], flush=True)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rows = np.memmap("rows", "u1", "w+", shape=(1000, 4096))
    loader = cm.data.Loader(rows, 100, shuffle=True)
    os.truncate("rows", 4096)
    {before}
    survive()
    {between}
    survive()
    {finally_}
    print("lived")
"""


@pytest.mark.parametrize(
    ("before", "between", "finally_"),
    [
        ("", "", "rows[-1, -1]"),
        ("faulthandler.enable()", "", "rows[-1, -1]"),
        ("", "faulthandler.enable()", "rows[-1, -1]"),
        ("faulthandler.enable()", "faulthandler.disable()", "os.kill(os.getpid(), signal.SIGBUS)"),
    ],
)
def test_a_bus_error_that_is_not_ours_kills_the_process_as_before(before, between, finally_):
    script = BUS_ERROR.format(before=before, between=between, finally_=finally_)
    done = run_python("-c", textwrap.dedent(script), PYTHONFAULTHANDLER=None)
    assert done.stdout == "rows: the file was cut short while it was being read\n" * 2
    assert done.returncode == -signal.SIGBUS
    assert done.stderr.count("Fatal Python error") == ("enable" in (between or before))


class TestLeaving:
    @pytest.fixture
    def path(self, tmp_path):
        """Rows large enough for the helper threads. Afterwards nothing of a loader may be left."""
        settle()
        before = live_blocks()
        yield saved(tmp_path / "rows.npy", numbered(200, 4 * KIB))
        cm.Device().synchronize()
        assert (live_blocks(), open_files(tmp_path)) == (before, 0)

    def test_a_loop_left_early_keeps_no_device_memory(self, path, pool):
        with Loader(path, 4, shuffle=True, pool=pool) as loader:
            for _ in range(5):
                for number, batch in enumerate(loader):
                    batch.close()
                    if number == 3:
                        break
                assert pool.stats().allocations == 0

    def test_dropping_needs_no_collector_and_starts_no_more_threads(self, path):
        def threads_after(count):
            for _ in range(count):
                loop = iter(Loader(path, 64, prefetch=2))
                assert len(next(loop)) == 64
            return len(os.listdir("/proc/self/task"))

        assert threads_after(2) >= threads_after(10)

    def test_a_loop_outlives_the_name_of_its_loader(self, path):
        assert joined(iter(Loader(path, 64)))[:, 0].tolist() == list(range(200))

    @pytest.mark.parametrize("steps", [1, 2, 7])
    def test_close_from_another_thread_ends_the_loop(self, path, steps):
        loader, begun = Loader(path, 8, shuffle=True), threading.Event()
        closer = threading.Thread(target=lambda: begun.wait() and loader.close())
        closer.start()
        try:
            with pytest.raises(ValueError, match="Loader is closed"):
                while True:
                    for number, _ in enumerate(loader, 1):
                        if number == steps:
                            begun.set()
        finally:
            begun.set()
            closer.join()

    @pytest.mark.parametrize(
        ("act", "error", "message"),
        [
            (Loader.close, ValueError, "Loader is closed"),
            (lambda loader: loader.set_epoch(9), RuntimeError, "cannot go on"),
        ],
    )
    @pytest.mark.parametrize("moment", ["step", "after"])
    def test_a_signal_handler_may_call_in_during_a_step(
        self, path, monkeypatch, act, error, message, moment
    ):
        loader, method = Loader(path, 8), getattr(cm.data.sampling.Schedule, moment)

        def interrupted(*arguments):
            act(loader)
            return method(*arguments)

        with loader, monkeypatch.context() as patch, pytest.raises(error, match=message):
            patch.setattr(cm.data.sampling.Schedule, moment, interrupted)
            next(iter(loader))
        assert loader.state_dict()["position"] == 0


def test_no_batch_is_wrong_after_ctrl_c_at_any_call_of_a_step():
    def interrupt(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return") and frame.f_globals is vars(cm.data.pipeline):
            left -= 1
            if not left:
                raise KeyboardInterrupt

    rows = np.arange(48)
    for calls in itertools.count(1):
        left = calls
        with Loader(rows, 4, prefetch=3) as loader:
            loop = iter(loader)
            try:
                sys.setprofile(interrupt)
                with contextlib.suppress(KeyboardInterrupt):
                    list(itertools.islice(loop, 2))
            finally:
                sys.setprofile(None)
            batches = list(loader)  # with no wait between them, so that several gather at once
            assert_same(np.concatenate([batch.to_host() for batch in batches]), rows)
        if left:
            break
    assert calls > 1


def test_ctrl_c_ends_a_loop_at_any_moment_and_it_can_go_on():
    script = """
        import os, signal, threading
        from support.loaders import numbered, order

        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupted(delay, work):
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                while True:
                    work()
            except KeyboardInterrupt:
                timer.join()

        with cm.data.Loader(numbered(500, 1000), 20, shuffle=True) as loader:
            loop = iter(loader)
            for turn in range(6):
                interrupted(0.003 * turn + 0.01, lambda: list(loader))
                state = loader.state_dict()
                loader.load_state_dict(state)
                rest = [row for batch in loader for row in batch.to_host()[:, 0]]
                assert rest == order(500, 0, state["epoch"])[state["position"]:]

        def stuck():
            yield np.zeros(1)
            freed.wait()

        freed = threading.Event()
        cm.data.prefetching._PATIENCE = 0
        interrupted(0.05, lambda: list(cm.data.prefetch(stuck())))
        freed.set()
        print("interrupted")
    """
    assert run_script(script) == "interrupted\n"


def test_exit_with_running_loaders_and_prefetchers_is_silent():
    script = """
        import itertools, threading
        np.save("rows.npy", np.ones((256, 2**14), "u1"))
        makers = [
            lambda: cm.data.Loader("rows.npy", 32, shuffle=True),
            lambda: cm.data.Loader(np.load("rows.npy", mmap_mode="r"), 32),
            lambda: cm.data.prefetch(itertools.repeat(np.ones(2**19, "u1"))),
        ]
        loops = [iter(make()) for make in makers]
        batches = [next(loop) for loop in loops]

        def forever(source):
            next(iter(source))
            running.release()
            while True:
                for batch in source:
                    batch.stream.synchronize()

        running = threading.Semaphore(0)
        for make in makers:
            threading.Thread(target=forever, args=(make(),), daemon=True).start()
            running.acquire()
        print("done")
    """
    assert run_script(script) == "done\n"


def test_a_forked_child_is_told_so_and_leaves_the_parent_intact():
    script = """
        import itertools, os, signal, sys, threading, warnings
        from support.loaders import joined, numbered
        warnings.simplefilter("ignore", DeprecationWarning)
        rows = numbered(64, 2**12)
        np.save("rows.npy", rows)
        sources = [cm.data.Loader("rows.npy", 8), cm.data.prefetch(np.split(rows, 8))]
        loops = list(map(iter, sources))
        firsts = list(map(next, loops))

        def in_a_step():
            with sources[0]._lock:
                barrier.wait()
                barrier.wait()

        barrier = threading.Barrier(2)
        threading.Thread(target=in_a_step).start()
        barrier.wait()
        child = os.fork()
        if child == 0:
            signal.alarm(60)
            for loop in itertools.chain(loops, map(iter, sources)):
                try:
                    next(loop)
                except cm.CudaError as error:
                    print("fork" in str(error))
            for source in sources:
                source.close()
            del sources, loops, firsts
            sys.exit()
        barrier.wait()
        print(os.waitpid(child, 0)[1])
        for first, loop in zip(firsts, loops):
            assert (joined([first, *loop]) == rows).all()
    """
    assert run_script(script).split() == ["True"] * 4 + ["0"]


@pytest.mark.sim
def test_a_batch_that_is_wiped_just_after_its_upload_is_never_delivered(pool, monkeypatch):
    rows, wipes = np.arange(1, 9).reshape(8, 1), []

    def upload(array, **options):
        buf = cm.DeviceBuffer.from_host(array, **options)
        if wipes and np.asarray(array).item() == wipes[0]:
            wipes.clear()
            pool.sleep(keep=False)
            pool.wake()
        return buf

    wiping = SimpleNamespace(from_host=upload, from_host_async=upload)
    for module in ("pipeline", "producer"):
        monkeypatch.setattr(f"cudamem.data.{module}.DeviceBuffer", wiping)
    wipes.append(1)
    with cm.data.Loader(rows, 1, pool=pool) as loader:
        assert [batch.to_host().item() for batch in loader] == list(range(1, 9))
    assert not wipes
    wipes.append(1)
    with cm.data.prefetch(rows, pool=pool) as ahead, pytest.raises(RuntimeError, match="keep=Fa"):
        next(ahead)
