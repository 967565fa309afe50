"""A capture that another thread begins while a call is in the driver, with the GIL released."""

import contextlib
import threading

import pytest
from support import KIB, MIB
from support.buffers import StreamOwner, settle, values
from support.driver_table import MOMENT, during

import cudamem as cm
from cudamem.adapters.client import LASTING_STREAMS, client

pytestmark = pytest.mark.sim

SIZE = 4 * KIB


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
