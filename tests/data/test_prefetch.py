"""prefetch: any iterable's host batches, uploaded ahead on a thread."""

import collections
import itertools
import pickle
import queue
import threading
import weakref

import numpy as np
import pytest
from support import MIB, finish_drops, run_script
from support.buffers import DTYPES, assert_same, is_stuck, sample, settle
from support.loaders import copy_stream, eventually, joined, lists, numbered

import cudamem as cm
from cudamem.data import prefetch, producer

Pair = collections.namedtuple("Pair", "first second")


def producers():
    return [thread for thread in threading.enumerate() if thread.name == "cudamem-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert eventually(lambda: not producers())


def closed_buffer():
    with cm.PinnedHostBuffer(2) as pin:
        return pin


class Counted:
    """Endless batches, each holding its number."""

    def __init__(self):
        self.pulled = 0

    def __iter__(self):
        for number in itertools.count():
            self.pulled += 1
            yield np.array([number])


class Restarting:
    """Its own iterator, which each loop starts again."""

    def __iter__(self):
        self.numbers = iter(range(6))
        return self

    def __next__(self):
        return next(self.numbers)


def test_arrays_are_uploaded_wherever_they_are_and_the_rest_passes_through():
    array, on_gpu = numbered(3), cm.DeviceBuffer(4)
    rest = [None, 1, 2.5, "text", b"bytes", np.int8(3), np.array(["a"]), np.array([{}]), on_gpu]
    rest.append(np.ma.array([1, 2], mask=[True, False]))
    batch = {"a": Pair(array, [array, (array,)]), "b": collections.UserDict(c=array), "rest": rest}
    [got] = prefetch([batch])
    (first, [second, (third,)]), fourth = got["a"], got["b"]["c"]
    assert (type(got["a"]), type(got["b"])) == (Pair, collections.UserDict)
    assert lists([first, second, third, fourth]) == [[0, 1, 2]] * 4
    assert all(ours is theirs for ours, theirs in zip(got["rest"], rest, strict=True))
    assert batch["b"]["c"] is array


def test_batches_that_look_like_an_end_are_batches():
    assert list(prefetch([None, (), [], {}, 0])) == [None, (), [], {}, 0]
    assert list(prefetch([])) == []


def test_every_dtype_and_layout_arrives():
    arrays = [sample((3, 4), dtype) for dtype in DTYPES if dtype.kind not in "SU"]
    arrays += [np.array(1.5), np.empty((0, 3)), sample((6, 5), "f4").T[::-2], sample(9 * MIB)]
    for got, expected in zip(list(prefetch(arrays)), arrays, strict=True):
        assert_same(got.to_host(), expected)
    others = [numbered(2, dtype=">i4"), memoryview(b"\0\1"), cm.PinnedHostBuffer.from_host([0, 1])]
    assert lists(prefetch(others)) == [[0, 1]] * 3


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [10, MIB])
def test_the_iterable_may_use_one_array_for_every_batch(size, pinned):
    def refill():
        array = cm.PinnedHostBuffer(size).numpy() if pinned else np.empty(size, "u1")
        for number in range(6):
            array[:] = number
            yield array

    batches = list(prefetch(refill(), depth=4))
    assert [np.unique(batch.to_host()).tolist() for batch in batches] == [[n] for n in range(6)]


@pytest.mark.parametrize("depth", [1, 3])
def test_it_stays_depth_batches_ahead(depth, pool):
    source = Counted()
    with prefetch(source, depth=depth, pool=pool) as batches:
        assert source.pulled == 0
        for taken in range(1, 5):
            next(batches)
            finish_drops()
            assert eventually(lambda: pool.stats().allocations == depth)
            assert source.pulled == taken + depth


def test_each_loop_is_a_loop_over_the_iterable():
    batches = prefetch(np.split(numbered(6), 3))
    assert (len(batches), bool(prefetch([]))) == (3, True)
    next(iter(batches))
    assert lists(batches) == lists(batches) == [[0, 1], [2, 3], [4, 5]]
    assert [lists(pair) for pair in zip(batches, batches, strict=True)][2] == [[4, 5]] * 2


def test_an_iterator_loses_nothing_between_loops():
    batches = prefetch(iter(np.split(numbered(6), 6)))
    assert lists(itertools.islice(batches, 2)) == [[0], [1]]
    assert lists([next(batches), *batches]) == [[2], [3], [4], [5]]
    assert list(batches) == []
    with pytest.raises(TypeError, match="len"):
        len(batches)


def test_an_iterator_that_starts_again_gives_an_epoch_to_each_loop():
    batches = prefetch(Restarting())
    for _ in range(3):
        assert list(batches) == list(range(6))
        assert next(batches, None) is None


def test_a_new_loop_waits_until_the_last_ones_thread_has_left_the_iterable(monkeypatch):
    class OneIterator:
        def __iter__(self):
            self.numbers = iter(range(3))
            return map(self.slowly, itertools.count())

        def slowly(self, turn):
            if turn == 1 and not inside.is_set():
                inside.set()
                freed.wait()
            return next(self.numbers)

    monkeypatch.setattr(producer, "_PATIENCE", 0)
    inside, freed, batches = threading.Event(), threading.Event(), prefetch(OneIterator())
    for _ in batches:
        inside.wait()
        break
    threading.Timer(0.02, freed.set).start()
    loop = iter(batches)
    assert eventually(lambda: not producers())
    assert list(loop) == [0, 1, 2]


def test_a_loop_that_is_kept_takes_no_batch_from_a_newer_one_over_the_same_iterator():
    class Persistent:
        iterator = Restarting()

        def __iter__(self):
            return iter(self.iterator)

    batches = prefetch(Persistent())
    older = iter(batches)
    assert next(older) == 0
    newer = iter(batches)
    assert list(newer) == list(range(6))
    assert list(older) in ([], [1], [1, 2])  # what it had read ahead
    assert next(zip(batches, batches, strict=False))


def test_a_new_loop_begins_although_an_older_one_waits_for_its_iterable(monkeypatch):
    class Fed:
        def __iter__(self):
            return iter(lambda: asked.release() or feed.get(), None)

    monkeypatch.setattr(producer, "_PATIENCE", 0.01)
    feed, asked = queue.SimpleQueue(), threading.Semaphore(0)
    feed.put(1)
    with prefetch(Fed()) as batches:
        older = iter(batches)
        assert next(older) == 1 and asked.acquire() and asked.acquire()
        newer = iter(batches)
        for _ in range(2):
            feed.put(None)
        assert list(older) == list(newer) == []


def test_next_goes_on_after_ctrl_c():
    script = """
        import os, signal, threading, pytest
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def slow():
            freed.wait()
            yield from range(3)

        freed, batches = threading.Event(), cm.data.prefetch(slow())
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            next(batches)
        freed.set()
        print(list(batches))
    """
    assert run_script(script) == "[0, 1, 2]\n"


def test_next_tries_a_failed_upload_again():
    with cm.MemPool(max_size=2 * MIB) as pool:
        batches = prefetch(iter(np.split(numbered(3, MIB), 3)), pool=pool)
        with pytest.raises(cm.OutOfMemoryError):
            next(batches)
        pool.max_size = None
        assert joined(batches)[:, 0].tolist() == [0, 1, 2]


def test_next_goes_past_a_batch_that_fails_twice():
    batches = prefetch(iter([closed_buffer(), numbered(2)]))
    for _ in range(2):
        with pytest.raises(ValueError, match="closed"):
            next(batches)
    assert lists(batches) == [[0, 1]]


def test_next_goes_past_any_number_of_the_iterators_errors():
    batches = prefetch(map((1).__floordiv__, [0] * 2000 + [1]))
    for _ in range(2000):
        with pytest.raises(ZeroDivisionError):
            next(batches)
    assert list(batches) == [1]


def test_a_batch_that_a_sleep_has_wiped_is_refused(pool):
    with prefetch(Counted(), pool=pool) as batches:
        assert lists([next(batches)]) == [[0]]
        assert eventually(lambda: len(batches._own.producer._ready) == 2)
        pool.sleep(keep=False)
        pool.wake()
        with pytest.raises(RuntimeError, match="keep=False"):
            next(batches)


def test_the_consumers_stream_waits_for_the_upload_and_the_host_does_not(cuda, scope):
    theirs, result = scope.stream(), cm.DeviceBuffer.zeros(4, "int32")
    batches = prefetch([numbered(4)], stream=theirs)
    list(batches)
    settle()
    with cm.testing.hold(copy_stream(batches)):
        [batch] = batches
        cuda.copy(result.ptr, batch.ptr, 16, theirs)
        assert is_stuck(batch.stream)
    cuda.synchronize(theirs)
    assert lists([result]) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("width", [4, 2**15])
def test_a_held_consumer_stops_nothing_and_reads_batches_that_were_dropped(cuda, pool, width):
    stream, rows = cm.Stream(), numbered(32, width)
    result = cm.DeviceBuffer.zeros(rows.shape, "int32")
    batches = prefetch(np.split(rows, 8), stream=stream, pool=pool)
    assert_same(joined(batches), rows)
    settle()
    with cm.testing.hold(stream):
        for number, batch in enumerate(batches):
            cuda.copy(result[4 * number].ptr, batch.ptr, batch.nbytes, stream.handle)
    assert_same(result.to_host(stream=stream), rows)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
def test_the_iterables_error_reaches_the_loop_after_its_batches(error):
    def failing():
        yield from np.split(numbered(2), 2)
        raise error("row 3")

    got = []
    with pytest.raises(error, match="row 3") as caught:
        got.extend(prefetch(failing(), depth=5))
    assert lists(got) == [[0], [1]]
    assert caught.traceback[-1].name == "failing"


def test_an_array_that_cannot_be_uploaded_raises_and_leaks_nothing(pool):
    with pytest.raises(ValueError, match="closed"):
        list(prefetch([(numbered(2), closed_buffer())], pool=pool))
    assert pool.stats().allocations == 0


@pytest.mark.parametrize("source", [Counted, lambda: iter(Counted())])
def test_leaving_early_needs_no_collector(pool, source):
    made = [source()]
    alive = weakref.ref(made[0])
    for batch in prefetch(made.pop(), pool=pool):
        assert eventually(lambda: pool.stats().allocations == 3)
        batch.close()
        break
    assert eventually(lambda: not producers())
    assert (pool.stats().allocations, alive()) == (0, None)


def test_close_from_another_thread_wakes_a_waiting_loop(monkeypatch, pool):
    def stuck():
        closer.start()
        freed.wait()
        yield numbered(2)

    monkeypatch.setattr(producer, "_PATIENCE", 0)
    freed, batches = threading.Event(), prefetch(stuck(), pool=pool)
    closer = threading.Thread(target=batches.close)
    try:
        with pytest.raises(ValueError, match="closed"):
            next(batches)
    finally:
        freed.set()
    assert eventually(lambda: not producers())
    assert pool.stats().allocations == 0


def test_a_closed_prefetcher_says_so_and_its_batches_stay_valid(pool):
    with prefetch(Counted(), pool=pool) as batches:
        begun, unbegun = iter(batches), iter(batches)
        first = next(begun)
        assert repr(batches) == "<Prefetcher over Counted>"
    batches.close()
    assert (repr(batches), lists([first])) == ("<Prefetcher closed>", [[0]])
    assert eventually(lambda: pool.stats().allocations == 1)
    for call, subject in (
        (next, begun),
        (next, unbegun),
        *((f, batches) for f in (next, iter, len)),
    ):
        with pytest.raises(ValueError, match="prefetcher is closed"):
            call(subject)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"iterable": None}, TypeError, "iterable of batches"),
        ({"depth": 0}, ValueError, "depth"),
        ({"depth": 2**64}, ValueError, "depth"),
        ({"depth": "2"}, TypeError, "depth"),
        ({"output": "numpy"}, ValueError, "output"),
        ({"stream": 1.0}, TypeError, "stream"),
        ({"pool": "default"}, TypeError, "pool"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        prefetch(**{"iterable": [], **options})


def test_a_prefetcher_refuses_to_be_pickled():
    with pytest.raises(TypeError, match="prefetcher cannot be pickled"):
        pickle.dumps(prefetch([]))
