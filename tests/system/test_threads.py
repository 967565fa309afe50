"""Threads that race on one object. Without a GIL, only cudamem's own locks keep them apart."""

import contextlib
import gc
import random
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import KIB, MIB, run_script
from support.driver_table import MOMENT

import cudamem as cm

THREADS = 4


def race(*jobs):
    """Start the jobs together, each on a thread and with its number. Returns their results."""
    start = threading.Barrier(len(jobs))

    def run(number):
        start.wait()
        return jobs[number](number)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as threads:
            return list(threads.map(run, range(len(jobs))))
    finally:
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def unless_closed():
    try:
        yield
    except ValueError as error:
        assert "closed" in str(error)


def close_all(things, number):
    for thing in things:
        thing.close()


def live_blocks(pool):
    gc.collect()
    cm.Device().synchronize()
    return pool.stats().allocations


@pytest.mark.parametrize("shared", [False, True], ids=["a stream each", "one stream"])
def test_threads_get_blocks_of_their_own_from_one_pool(pool, shared):
    streams = [cm.Stream()] * THREADS if shared else [cm.Stream() for _ in range(THREADS)]

    def work(number):
        sizes, kept = random.Random(number), deque(maxlen=5)
        for turn in range(150):
            size = sizes.randrange(1, 4 * KIB)
            buf = cm.DeviceBuffer.full(size, number, "uint8", stream=streams[number], pool=pool)
            kept.append(buf)
            if turn % 10 == 0:
                assert (kept[0].to_host() == number).all()

    race(*[work] * THREADS)
    assert (live_blocks(pool), pool.stats().total_allocations) == (0, 150 * THREADS)


def test_views_and_exports_of_one_buffer_are_all_counted(pool):
    stream = cm.Stream()
    buf = cm.DeviceBuffer.full(64, 7, "int32", stream=stream, pool=pool)

    def work(number):
        for _ in range(3000):
            buf[number:].view("uint8").as_readonly()
        for _ in range(100):
            buf.__dlpack__()

    race(*[work] * THREADS)
    stream.close()
    assert live_blocks(pool) == 1
    assert buf.to_host().tolist() == [7] * 64
    buf.close()
    assert live_blocks(pool) == 0


def test_a_view_that_beats_a_close_keeps_the_memory(pool):
    def use(buffers, number):
        for buf in buffers:
            with unless_closed():
                view = cm.from_dlpack(buf) if number else buf[:]
                cm.DeviceBuffer.zeros(64, pool=pool)  # which would get the block, if it were free
                assert view.to_host().tolist() == [9] * 64

    for _ in range(10):
        buffers = [cm.DeviceBuffer.full(64, 9, "uint8", pool=pool) for _ in range(20)]
        user, closer = partial(use, buffers), partial(close_all, buffers[::-1])
        race(user, user, closer, closer)
    assert live_blocks(pool) == 0


def test_buffers_die_on_other_threads_than_made_them(pool):
    stream, handed = cm.Stream(), deque()

    def work(number):
        for _ in range(300):
            buf = cm.DeviceBuffer(KIB, stream=stream, pool=pool)
            handed.extend([buf, buf[1:], buf.__dlpack__()])
            del buf
            for _ in range(3):
                handed.popleft()

    race(*[work] * THREADS)
    assert live_blocks(pool) == 0


@pytest.mark.parametrize("wrap", [lambda buf: buf[1:], lambda buf: buf.__dlpack__()])
def test_memory_that_an_idle_thread_made_is_free_once_dropped(pool, others, wrap):
    pool.max_size = 8 * MIB
    batches = []
    others.submit(lambda: batches.append({"x": [wrap(pool.allocate(8 * MIB))]})).result()
    batches.clear()
    assert pool.allocate(8 * MIB).nbytes == 8 * MIB


def test_garbage_is_found_while_another_thread_is_collecting(pool, others):
    pool.max_size = 8 * MIB
    cycle, collecting = [pool.allocate(8 * MIB)], threading.Event()
    cycle.append(cycle)

    class Slow:
        def __del__(self):
            collecting.set()
            time.sleep(MOMENT)

    def collect():
        slow = Slow()
        slow.cycle = slow
        del slow
        gc.collect()

    others.submit(collect)
    assert collecting.wait(20)
    del cycle
    assert pool.allocate(8 * MIB).nbytes == 8 * MIB


def test_writes_to_one_buffer_from_many_streams_keep_their_order(pool):
    buf = cm.DeviceBuffer.zeros((THREADS, 16), "int32", pool=pool)
    streams = [cm.Stream() for _ in range(THREADS)]

    def work(number):
        for turn in range(1, 101):
            buf[number].fill(turn, stream=streams[(number + turn) % THREADS])
        return buf[number].to_host().tolist()

    assert race(*[work] * THREADS) == [[100] * 16] * THREADS


def test_a_stream_closes_under_its_users(pool):
    def use(stream, number):
        with unless_closed():
            for _ in range(10):
                buf = cm.DeviceBuffer.full(8, number, "int32", stream=stream, pool=pool)
                assert buf.to_host().tolist() == [number] * 8
                with stream.scope():
                    stream.record()

    for _ in range(30):
        stream = cm.Stream()
        user, closer = partial(use, stream), partial(close_all, [stream])
        race(user, user, closer, closer)
    assert live_blocks(pool) == 0


def test_the_default_pool_changes_under_allocations():
    former = cm.get_pool()

    def allocate(number):
        for _ in range(2000):
            assert cm.DeviceBuffer(KIB).pool is not None

    def replace(number):
        for _ in range(10):
            cm.set_pool(cm.MemPool())  # the device has the only reference

    try:
        race(allocate, allocate, replace, replace)
    finally:
        cm.set_pool(former)


def test_each_thread_gets_the_dtype_that_it_named():
    dtypes = [np.dtype(name) for name in ("int8", "float16", "int32", "float64")]

    def work(number):
        return {cm.DeviceBuffer(2, dtypes[number]).dtype for _ in range(2000)}

    assert race(*[work] * THREADS) == [{dtype} for dtype in dtypes]


@pytest.mark.parametrize("make", ["Loader", "prefetch"])
def test_threads_that_share_a_loop_get_each_batch_once(make):
    rows = np.arange(400).reshape(-1, 1)
    batches = cm.data.Loader(rows, 1) if make == "Loader" else cm.data.prefetch(rows, depth=16)
    # Python lets only one thread into a generator, which a Loader's loop is.
    turn = threading.Lock() if make == "Loader" else contextlib.nullcontext()

    def work(number):
        taken = []
        while True:
            with turn:
                batch = next(loop, None)
            if batch is None:
                return taken
            taken.append(batch.to_host().item())

    with batches:
        loop = iter(batches)
        taken = race(*[work] * THREADS)
    assert sorted(np.concatenate(taken)) == list(range(400))


def test_threads_save_and_load_at_once(tmp_path):
    def work(number):
        path, values = tmp_path / f"{number}.safetensors", np.full(2 * MIB, number, np.int32)
        arrays = {"x": cm.DeviceBuffer.from_host(values)}
        cm.save_async(path, arrays).result() if number % 2 else cm.save(path, arrays)
        return np.array_equal(cm.load(path)["x"].to_host(), values)

    assert race(*[work] * THREADS) == [True] * THREADS


@pytest.mark.parametrize("queue", ["on_done", "launch_host_function"])
def test_a_callback_that_computes_keeps_no_other_thread_out(queue):
    running, over = threading.Event(), threading.Event()

    def spin():
        running.set()
        deadline = time.monotonic() + 60
        while not over.is_set() and time.monotonic() < deadline:
            pass
        return over.is_set()

    stream = cm.Stream()
    buf = cm.DeviceBuffer(8, stream=stream)
    done = getattr(stream, queue)(spin)
    assert running.wait(60)
    assert buf[:4].nbytes == 4
    over.set()
    assert done.result()


def test_threads_that_come_first_together_share_one_of_everything():
    run_script("""
        import threading
        from concurrent.futures import ThreadPoolExecutor

        def first_uses(number):
            found = []
            for use in (cm.Device, cm.get_pool, cm.pinned_pool, lambda: cm.DeviceBuffer(1).pool,
                        lambda: cm.Device().default_stream, lambda: cm.ManagedBuffer):
                start.wait()
                found.append(use())
            return found

        start = threading.Barrier(4, timeout=60)
        with ThreadPoolExecutor(4) as threads:
            first, *others = threads.map(first_uses, range(4))
        assert others == [first] * 3
    """)


BUSY_DAEMONS = """
        import os, threading, warnings

        def work(view):
            started.wait()
            while True:
                view[1:]

        buf, started = cm.DeviceBuffer(8), threading.Barrier(4)
        for _ in range(3):
            threading.Thread(target=work, args=[buf[:]], daemon=True).start()
        started.wait()
"""


def test_exit_frees_buffers_while_daemon_threads_are_in_calls():
    script = """
        class Last:
            def __del__(self, write=os.write, kept=cm.DeviceBuffer(8)):
                kept.close()
                write(1, b"closed")

        np.last = Last()
        threading.Event().wait(0.05)
    """
    assert run_script(BUSY_DAEMONS + script) == "closed"


def test_a_child_that_is_forked_while_threads_are_in_calls_can_drop_buffers():
    script = """
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        for _ in range(10):
            if (child := os.fork()) == 0:
                buf.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    run_script(BUSY_DAEMONS + script)
