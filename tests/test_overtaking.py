"""Calls that another thread overtakes while they are in the driver, with the GIL released."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest
from support import KIB, MIB
from support.buffers import Foreign, StreamOwner, is_stuck, new_streams, settle, values, whole_pages
from support.driver_table import during

import cudamem as cm
from cudamem.adapters.client import LASTING_STREAMS, client

pytestmark = pytest.mark.sim

SIZE = 4 * KIB
MOMENT = 0.05  # in which another thread would get through, if nothing held it up


@pytest.fixture
def others():
    with ThreadPoolExecutor(2) as executor:
        yield executor


@pytest.mark.parametrize("how", ["waiting", "failed"])
def test_detaching_leaves_queued_work_in_order(cuda, others, how):
    writer, reader = new_streams(2)
    buf, out = cm.DeviceBuffer.unpooled(SIZE), cm.DeviceBuffer(SIZE, stream=reader)
    alias, waiting = cm.DeviceBuffer.from_ptr(buf.ptr, SIZE, stream=reader), threading.Event()
    settle()
    with contextlib.ExitStack() as stack:
        with cm.testing.hold(writer):
            buf.memset(2, stream=writer)
            if how == "waiting":
                stack.enter_context(during("cuEventSynchronize", 1, waiting.set))
                detached = others.submit(buf.detach)
                assert waiting.wait(10)
            else:
                with cm.testing.fail("cuEventSynchronize", count=None), pytest.raises(cm.CudaError):
                    buf.detach()
            out.copy_from_async(alias)
            assert is_stuck(reader)
        address = detached.result() if how == "waiting" else buf.detach()
    assert values(out) == {2}
    cm.DeviceBuffer.adopt(address, SIZE).close()


@pytest.mark.parametrize("name", ["own", "alias", "address", "graph"])
def test_sleep_waits_for_a_call_under_any_name(pool, others, name):
    stream, buf, sleeping = cm.Stream(), cm.DeviceBuffer.full(SIZE, 1, "uint8", pool=pool), []
    alias = cm.asbuffer(Foreign.over(buf))
    settle()
    with cm.Graph.capture(stream) as graph:
        alias.memset(2, stream=stream)
    call = {
        "own": lambda: buf.memset(2, stream=stream),
        "alias": lambda: alias.memset(2, stream=stream),
        "address": lambda: cm.memset(buf.ptr, 2, SIZE, stream=stream),
        "graph": graph.launch,
    }[name]

    def begin_to_sleep():
        sleeping.append(others.submit(pool.sleep))
        assert wait(sleeping, MOMENT).not_done

    symbol, arity = ("cuGraphLaunch", 2) if name == "graph" else ("cuMemsetD8Async", 4)
    with during(symbol, arity, begin_to_sleep):
        call()
    sleeping[0].result()
    with pytest.raises(RuntimeError, match="asleep"):
        call()
    pool.wake()
    assert values(buf) == {2}
    pool.sleep()  # the refused call is not waited for


def test_sleep_waits_for_a_new_buffers_first_contents(pool, others):
    ones, sleeping = np.ones(SIZE, "uint8"), []
    for _ in range(100):  # enough for the upload to take its short cut
        cm.DeviceBuffer.from_host(ones, pool=pool)

    def begin_to_sleep():
        sleeping.append(others.submit(pool.sleep))
        assert wait(sleeping, MOMENT).not_done

    with during("cuMemcpyHtoDAsync_v2", 4, begin_to_sleep):
        buf = cm.DeviceBuffer.from_host(ones, pool=pool)
    sleeping[0].result()
    pool.wake()
    assert values(buf) == {1}


def test_sleep_does_not_wait_for_a_call_on_other_borrowed_memory(pool, others):
    _resident, alias = pool.allocate(SIZE), cm.asbuffer(Foreign.over(cm.DeviceBuffer(SIZE)))
    with during("cuMemsetD8Async", 4, lambda: others.submit(pool.sleep).result(10)):
        alias.memset(2)
    assert pool.asleep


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


def test_two_threads_both_get_memory_that_a_deferred_release_holds(others):
    stream, waiting = cm.Stream(), threading.Event()
    with cm.MemPool(max_size=8 * MIB) as pool:
        owner = pool.allocate(8 * MIB)
        alias = cm.DeviceBuffer.from_ptr(owner.ptr, SIZE, owner=owner, stream=stream)
        with during("cuEventSynchronize", 1, waiting.set), cm.testing.hold(stream):
            alias.memset(1)
            del alias, owner
            wanted = [others.submit(pool.allocate, MIB)]
            assert waiting.wait(10)
            wanted.append(others.submit(pool.allocate, MIB))
            assert not wait(wanted, 10 * MOMENT).done
        assert [future.result().nbytes for future in wanted] == [MIB, MIB]


def test_an_array_can_be_registered_while_another_thread_ends_its_last_registration(others):
    array, again = whole_pages(64 * KIB), []
    cm.PinnedHostBuffer.register(array)

    def register():
        again.append(others.submit(cm.PinnedHostBuffer.register, array))
        wait(again, MOMENT)

    with during("cuMemHostUnregister", 1, register):
        cm.Device().synchronize()
    assert again.pop().result().nbytes == array.nbytes


@contextlib.contextmanager
def capture_elsewhere(others, stream):
    """Yields a function that starts one, and an event for when it has begun. It must succeed."""
    buf, futures = cm.DeviceBuffer(SIZE, stream=stream), []
    begun, over = threading.Event(), threading.Event()

    def capture():
        with cm.Graph.capture(stream) as graph:
            buf.memset(1)
            begun.set()
            assert over.wait(10)
        graph.launch()

    settle()
    try:
        yield lambda: futures.append(others.submit(capture)), begun
    finally:
        over.set()
    futures[0].result()
    assert values(buf) == {1}


def test_dropping_a_buffer_puts_no_fence_in_a_capture_that_begins_meanwhile(scope, others):
    stream, other = cm.Stream.borrow(StreamOwner(scope.stream())), cm.Stream()
    fencing, asked = threading.Event(), threading.Event()
    with cm.MemPool(max_size=4 * MIB) as pool:
        buf = pool.allocate(4 * MIB, stream)
        with (
            capture_elsewhere(others, stream) as (start, begun),
            during("cuEventRecord", 2, lambda: (fencing.set(), asked.wait(10))),
        ):
            start()
            assert fencing.wait(10)
            with during(
                "cuStreamIsCapturing", 2, lambda: (asked.set(), begun.wait(10)), after=True
            ):
                buf.close()
        assert pool.allocate(4 * MIB, other).nbytes == 4 * MIB


@pytest.mark.parametrize("question", ["cuStreamIsCapturing", "cuStreamGetId"])
def test_a_librarys_free_spares_a_capture_that_begins_meanwhile(scope, others, question):
    stream, other = cm.Stream.borrow(StreamOwner(scope.stream())), cm.Stream()
    library = client("overtaken", LASTING_STREAMS)
    with cm.MemPool(max_size=4 * MIB) as pool:
        library.use(pool)
        block = library.allocate(4 * MIB)
        block.record_stream(stream.handle)
        with (
            capture_elsewhere(others, stream) as (start, begun),
            during(question, 2, lambda: (start(), begun.wait(MOMENT / 5)), after=True),
        ):
            block.free()
            assert begun.wait(10)
        assert pool.allocate(4 * MIB, other).nbytes == 4 * MIB


def test_synchronising_does_not_ruin_a_capture_that_begins_meanwhile(others):
    with capture_elsewhere(others, cm.Stream()) as (start, begun):
        with during("cuCtxSynchronize", 0, lambda: (start(), begun.wait(MOMENT / 5))):
            cm.Device().synchronize()
        assert begun.wait(10)


def test_a_capture_does_not_wait_out_a_long_synchronisation(others):
    busy, waiting = cm.Stream(), threading.Event()
    with (
        capture_elsewhere(others, cm.Stream()) as (start, begun),
        during("cuCtxSynchronize", 0, waiting.set),
        cm.testing.hold(busy),
    ):
        synchronised = others.submit(cm.Device().synchronize)
        assert waiting.wait(10)
        start()
        assert begun.wait(10) and not synchronised.done()
    synchronised.result()
