"""A Loader's batches are ready on the consumer's stream, and its memory is bounded and safe."""

import itertools
import threading
import tracemalloc

import numpy as np
import pytest
from support import KIB, MIB, rawcuda, run_script
from support.buffers import StreamOwner, assert_same, held_briefly, is_stuck, settle
from support.loaders import copy_stream, joined, lists, live_blocks, numbered, order

import cudamem as cm
from cudamem.data import Loader, Rows


def warmed(loader):
    """Let it pin its memory before a stream is held, and go back to the start."""
    list(loader)
    next(iter(loader))
    loader.set_epoch(0)
    settle()
    return loader


@pytest.mark.parametrize("width", [4, 32 * KIB])
@pytest.mark.parametrize("form", [int, StreamOwner, cm.Stream.borrow])
def test_the_consumers_stream_waits_for_the_copy_and_the_host_does_not(cuda, scope, form, width):
    theirs, rows = scope.stream(), numbered(16, width)
    result = cm.DeviceBuffer.zeros((4, width), "int32")
    with warmed(Loader(rows, 4, shuffle=True, stream=form(theirs))) as loader:
        with cm.testing.hold(copy_stream(loader)):
            batch = next(iter(loader))
            cuda.copy(result.ptr, batch.ptr, batch.nbytes, theirs)
            assert batch.stream.handle == theirs
            assert is_stuck(cm.Stream.borrow(theirs))
        cuda.synchronize(theirs)
    assert_same(result.to_host(), rows[order(16)[:4]])


def test_without_a_stream_a_batch_is_ready_on_the_default_one(cuda):
    for number, batch in enumerate(Loader(numbered(12, dtype="u1"), 3)):
        assert batch.stream == cm.Device().default_stream
        assert list(cuda.download(batch.ptr, 3)) == [3 * number + row for row in range(3)]


@pytest.mark.parametrize("width", [4, 32 * KIB])
@pytest.mark.parametrize("form", [int, StreamOwner])
def test_a_held_consumer_stops_nothing_and_reads_batches_that_were_dropped(
    cuda, scope, pool, form, width
):
    theirs, rows = scope.stream(), numbered(64, width)
    result = cm.DeviceBuffer.zeros(rows.shape, "int32")
    with warmed(
        Loader(rows, 4, shuffle=True, prefetch=2, stream=form(theirs), pool=pool)
    ) as loader:
        with cm.testing.hold(theirs):
            for number, batch in enumerate(loader):
                cuda.copy(result[4 * number].ptr, batch.ptr, batch.nbytes, theirs)
                del batch
        cuda.synchronize(theirs)
    assert_same(result.to_host(), rows[order(64)])


def test_a_batch_may_be_used_and_dropped_on_a_third_stream(pool):
    rows, third = numbered(32, 100), cm.Stream()
    result = cm.DeviceBuffer.zeros(rows.shape, "int32")
    with warmed(Loader(rows, 4, prefetch=1, pool=pool)) as loader, cm.testing.hold(third):
        for number, batch in enumerate(loader):
            result[4 * number : 4 * number + 4].copy_from(batch, stream=third)
    assert_same(result.to_host(), rows)


def test_pinned_memory_is_not_filled_again_before_it_has_been_copied():
    rows = numbered(64, 100)
    loader = warmed(Loader(rows, 4, prefetch=1))
    with loader, held_briefly(copy_stream(loader)) as released:
        batches = list(loader)
        assert released.is_set()
    assert_same(joined(batches), rows)


def test_closing_does_not_wait_for_the_copies_or_spoil_them():
    rows = numbered(16, 100)
    loader = warmed(Loader(rows, 4, prefetch=0))
    with cm.testing.hold(copy_stream(loader)):
        batch = next(iter(loader))
        loader.close()
        others = [cm.PinnedHostBuffer.from_host(np.full(400, -1, "int32")) for _ in range(4)]
    assert_same(batch.to_host(), rows[:4])
    assert (others[0].numpy() == -1).all()


@pytest.mark.parametrize("prefetch", [0, 1, 2, 5])
def test_it_reads_no_further_ahead_than_asked(pool, prefetch):
    with Loader(numbered(100), 2, prefetch=prefetch, pool=pool) as loader:
        on_device = {pool.stats().allocations for _ in loader}
    assert max(on_device) == max(prefetch, 1)


@pytest.mark.parametrize("prefetch", [0, 1, 2, 16])
def test_batches_that_are_all_ready_at_once_do_not_raise_the_peak(pool, prefetch):
    with Loader(np.zeros((100, KIB), "u1"), 1, prefetch=prefetch, pool=pool) as loader:
        for epoch in (0, 5):  # the jump empties the queue while the last batch is still held
            loader.set_epoch(epoch)
            for _batch in loader:
                cm.Device().synchronize()
    assert pool.stats().used_high == (max(prefetch, 1) + 1) * KIB


def test_its_memory_is_the_same_with_far_more_data(tmp_path):
    def peaks(rows):
        with open(tmp_path / "sparse", "wb") as file:
            file.truncate(rows * KIB)
        settle()
        cm.pinned_pool().reset_used_high()
        tracemalloc.start()
        try:
            source = Rows(tmp_path / "sparse", dtype="u1", shape=KIB)
            with cm.MemPool() as pool, Loader(source, 16, shuffle=True, pool=pool) as loader:
                for batch in itertools.islice(loader, rows // 16 if rows < MIB else 300):
                    batch.stream.synchronize()
                assert pool.stats().used_high <= 19 * 16 * KIB
            return cm.pinned_pool().stats().used_high, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (few_pinned, few_python), (many_pinned, many_python) = peaks(480), peaks(16 * MIB)
    assert few_pinned == many_pinned
    assert many_python < few_python + 64 * KIB


@pytest.mark.parametrize("form", [int, StreamOwner])
def test_device_memory_is_used_again(cuda, scope, pool, form):
    theirs, rows = scope.stream(), np.broadcast_to(np.uint8(1), (48, MIB))
    for _ in Loader(rows, 1, prefetch=1, stream=form(theirs), pool=pool):
        cuda.synchronize()
    assert pool.stats().reserved_high <= 24 * MIB


def test_closing_a_batch_frees_it(pool):
    with Loader(numbered(4), 2, prefetch=0, pool=pool) as loader:
        with next(iter(loader)) as batch:
            assert pool.stats().allocations == 1
        assert batch.closed and pool.stats().allocations == 0


def test_a_full_pool_only_shortens_the_read_ahead():
    rows = numbered(12, 512 * KIB)
    with cm.MemPool(max_size=8 * MIB) as pool, Loader(rows, 1, prefetch=8, pool=pool) as loader:
        assert [batch[0][:1].to_host()[0] for batch in loader] == list(range(12))


def test_it_reads_ahead_again_once_the_shortage_is_over():
    rows = np.broadcast_to(np.int32(0), (400, 128))
    with cm.MemPool(max_size=2 * MIB) as pool, Loader(rows, 1, prefetch=8, pool=pool) as loader:
        loop = iter(loader)
        with pool.allocate(2 * MIB - 2 * KIB):
            assert sum(map(len, itertools.islice(loop, 20))) == 20
            assert loader._pipeline.depth < 8
        assert sum(map(len, loop)) == 380
        assert loader._pipeline.depth == 8


@pytest.mark.parametrize("width", [None, 5000])
def test_an_array_may_be_refilled_between_loops(width):
    rows = numbered(8, width)
    with Loader({"x": rows}, 4, prefetch=4) as loader:
        for value in (10, 20, 30):
            rows[:] = value
            assert (joined(batch["x"] for batch in loader) == value).all()


def test_batches_that_a_sleep_has_wiped_are_read_again(pool):
    with Loader(numbered(12), 2, prefetch=4, pool=pool) as loader:
        loop = iter(loader)
        found = lists([next(loop)])
        pool.sleep(keep=False)
        pool.wake()
        assert found + lists(loop) == numbered(12).reshape(6, 2).tolist()


def test_after_running_out_of_memory_it_can_go_on_from_the_same_row():
    rows, kept = numbered(12, 512 * KIB), []
    with cm.MemPool(max_size=8 * MIB) as pool, Loader(rows, 1, pool=pool) as loader:
        with pytest.raises(cm.OutOfMemoryError):
            kept.extend(loader)
        assert loader.state_dict()["position"] == len(kept) == 4
        kept.clear()
        loader.load_state_dict(loader.state_dict())
        assert [batch[0][:1].to_host()[0] for batch in loader] == list(range(4, 12))


@pytest.mark.parametrize("kind", ["Loader", "prefetch"])
def test_it_runs_beside_a_global_capture_on_another_thread(cuda, scope, kind):
    captured, consumer, target = scope.stream(), cm.Stream(), scope.memory(4)
    rows, batches = numbered(64, 16 * KIB), []

    def load():
        options = {"stream": consumer, "pool": pool}
        if kind == "Loader":
            source = Loader(rows, 8, prefetch=1, **options)
        else:
            source = cm.data.prefetch(np.split(rows, 8), **options)
        with source:
            assert sum(map(len, source)) == 64
            batches.extend(source)

    with cm.MemPool() as pool:
        with cuda.capture(captured) as graph:
            cuda.memset(target, 7, 4, captured)
            thread = threading.Thread(target=load)
            thread.start()
            thread.join()
        graph.launch(captured)
        assert cuda.download(target, 4, captured) == b"\7" * 4
        graph.destroy()
        assert_same(joined(batches), rows)


def test_two_loaders_run_side_by_side():
    results = {}

    def load(seed):
        with Loader(numbered(400, 1000), 25, shuffle=True, seed=seed, stream=cm.Stream()) as loader:
            results[seed] = joined(loader)[:, -1].tolist()

    threads = [threading.Thread(target=load, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {seed: order(400, seed) for seed in range(3)}


@pytest.mark.sim
@pytest.mark.filterwarnings("ignore:destroying")
@pytest.mark.parametrize("kind", ["Loader", "prefetch"])
def test_any_driver_call_may_fail(pool, kind):
    rows = numbered(6)

    def attempt(nth):
        batches = []
        with cm.Stream() as stream:
            options = {"stream": stream, "pool": pool}
            try:
                with cm.testing.fail("*", nth, rawcuda.Status.ILLEGAL_STATE) as fault:
                    if kind == "Loader":
                        batches.extend(Loader(rows, 2, prefetch=0, **options))
                    else:
                        batches.extend(cm.data.prefetch(np.split(rows, 2), **options))
                assert sum(map(len, batches)) == 6
            except cm.CudaError:
                assert fault.count
            found = [row for batch in lists(batches) for row in batch]
            assert found == list(range(len(found)))
            batches.clear()
        cm.Device().synchronize()
        assert pool.stats().allocations == 0
        return fault.count

    attempt(10**6)
    before = live_blocks()
    for nth in itertools.count(1):
        failed = attempt(nth)
        assert live_blocks() == before, f"call {nth}"
        if not failed:
            break
    assert nth > 10


@pytest.mark.sim
def test_the_device_comes_from_any_of_three_arguments():
    script = """
        import pytest
        rows, stream, pool = np.arange(4), cm.Stream(1), cm.MemPool(1)
        for make in (lambda **on: cm.data.Loader(rows, 4, **on),
                     lambda **on: cm.data.prefetch([rows], **on)):
            for options in ({"device": 1}, {"stream": stream}, {"pool": pool},
                            {"stream": 0, "device": 1}):
                [batch] = make(**options)
                assert (batch.device.ordinal, batch.to_host().tolist()) == (1, [0, 1, 2, 3])
            for options in ({"stream": stream}, {"pool": pool}):
                with pytest.raises(ValueError, match="is on"):
                    make(device=0, **options)
        print(cm.testing.races())
    """
    assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "[]\n"
