"""`launch_host_function`. How it fails is tested beside `on_done`, in test_completion.py."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest
from support import MIB, run_script

import cudamem as cm

TIMEOUT = 20  # seconds; only a failing test waits this long


@contextlib.contextmanager
def stopped_in_a_host_function(stream):
    """Yield once `stream` is in a host function, which needs the GIL again when the block ends."""
    begun, gate = threading.Event(), threading.Event()
    future = stream.launch_host_function(lambda: begun.set() or gate.wait(TIMEOUT))
    try:
        assert begun.wait(TIMEOUT)
        yield
    finally:
        gate.set()
    assert future.result(TIMEOUT)


def test_runs_between_the_work_before_and_after_it():
    stream, pin = cm.Stream(), cm.PinnedHostBuffer.zeros(4, "int32")
    buf, host = cm.DeviceBuffer.full(4, 3, "int32", stream=stream), pin.numpy()

    def double():
        host[:] *= 2
        return int(host[0])

    futures = []
    with cm.testing.hold(stream):
        for _ in range(3):
            buf.copy_to_async(pin)
            futures.append(stream.launch_host_function(double))
            buf.copy_from_async(pin)
    assert buf.to_host().tolist() == [24] * 4
    assert [future.result(TIMEOUT) for future in futures] == [6, 12, 24]


@pytest.mark.filterwarnings("error")
def test_housekeeping_is_left_for_another_thread():
    stream, nothing, pin = cm.Stream(), cm.DeviceBuffer(0), cm.PinnedHostBuffer(0)
    with stopped_in_a_host_function(stream):
        future = stream.launch_host_function(lambda: nothing.copy_to(pin))
        cm.DriverMemPool().allocate(8, stream).close()  # leaves a pool to be destroyed
    assert future.exception(TIMEOUT) is None


def test_its_stream_waits_and_others_do_not():
    stream, other = cm.Stream(), cm.Stream()
    buf = cm.DeviceBuffer.zeros(4, stream=other)
    with stopped_in_a_host_function(stream):
        assert not any(stream.query() for _ in range(10))
        buf.memset(5)
        assert other.on_done(lambda: 1).result(TIMEOUT) == 1
    assert buf.to_host().tolist() == [5] * 4


def test_may_read_a_pinned_buffer_that_earlier_work_filled():
    stream, pin = cm.Stream(), cm.PinnedHostBuffer(4)
    buf = cm.DeviceBuffer.full(4, 9, "uint8", stream=stream)
    with cm.testing.hold(stream):
        buf.copy_to_async(pin)
        future = stream.launch_host_function(lambda: pin.numpy().tolist())
    assert future.result(TIMEOUT) == [9] * 4


def test_may_read_a_pinned_buffer_that_later_work_on_its_stream_fills_again():
    stream, pin, futures = cm.Stream(), cm.PinnedHostBuffer(4), []
    buf = cm.DeviceBuffer.zeros(4, stream=stream)
    with cm.testing.hold(stream):
        for value in range(3):
            buf.memset(value)
            buf.copy_to_async(pin)
            futures.append(stream.launch_host_function(lambda: pin.numpy()[0]))
    assert [future.result(TIMEOUT) for future in futures] == [0, 1, 2]


def test_may_not_read_what_another_stream_has_yet_to_fill_although_its_own_will_again():
    stream, other, pin, buf = cm.Stream(), cm.Stream(), cm.PinnedHostBuffer(4), cm.DeviceBuffer(4)
    queued = threading.Event()
    with cm.testing.hold(other):
        buf.copy_to_async(pin, other)
        future = stream.launch_host_function(lambda: queued.wait(TIMEOUT) and pin.numpy())
        buf.copy_to_async(pin, stream)
        queued.set()
        with pytest.raises(cm.CudaError, match="NOT_PERMITTED"):
            future.result(TIMEOUT)


def test_calling_cuda_fails_clearly_where_it_would_deadlock():
    stream, event, pin = cm.Stream(), cm.Event(), cm.PinnedHostBuffer(4)
    buf, other, later = cm.DeviceBuffer.zeros(4, stream=stream), cm.Stream(), []
    calls = [stream.synchronize, event.synchronize, cm.Device().synchronize, buf.to_host, buf.zero]
    calls += [pin.wait, cm.Stream, cm.Device().make_current, lambda: stream.on_done(int)]
    calls.append(lambda: later[0].result())
    with cm.testing.hold(stream):
        futures = [stream.launch_host_function(call) for call in calls]
        other.wait(stream)
        buf.copy_to_async(pin, other)
        event.record(stream)
        later.append(stream.on_done(int))
    for future in futures:
        error = future.exception(TIMEOUT)
        assert isinstance(error, cm.CudaError)
        assert (error.name, "host function" in str(error)) == ("CUDA_ERROR_NOT_PERMITTED", True)
    later[0].result(TIMEOUT)


def test_may_drop_buffers_streams_and_events(recwarn):
    stream, pool = cm.Stream(), cm.MemPool()
    things = [pool.allocate(MIB, stream), cm.DeviceBuffer.unpooled(8), cm.PinnedHostBuffer(MIB)]
    things[0].copy_to_async(things[2])
    things += [cm.Stream(), cm.Event(), cm.PinnedHostBuffer.register(np.zeros(MIB))]
    stream.launch_host_function(things.clear).result(TIMEOUT)
    cm.Device().synchronize()
    assert pool.stats().allocations == 0
    assert not recwarn


def test_neither_its_release_nor_the_collector_holds_up_the_stream():
    stream, log = cm.Stream(), []

    class Synchronising:
        def __call__(self):
            return gc.isenabled()

        def __del__(self):
            stream.synchronize()
            log.append("released")

    with cm.testing.hold(stream):
        future = stream.launch_host_function(Synchronising())
        future.add_done_callback(lambda _: log.append(stream.synchronize() or "called back"))
        last = stream.launch_host_function(int)
    last.result(TIMEOUT)
    assert (future.result(), gc.isenabled()) == (False, True)
    assert sorted(log) == ["called back", "released"]


def test_a_cancelled_one_is_skipped():
    stream, ran = cm.Stream(), []
    with cm.testing.hold(stream):
        assert stream.launch_host_function(lambda: ran.append(1)).cancel()
    stream.synchronize()
    assert ran == []


def test_memory_is_still_let_go_while_one_is_pending():
    stream, other, buf = cm.Stream(), cm.Stream(), cm.DeviceBuffer(MIB)
    with cm.testing.hold(stream):
        future = stream.launch_host_function(int)
        data = cm.PinnedHostBuffer(MIB).numpy()
        alive = weakref.ref(data)
        buf.copy_from_async(data, other)
        del data
        for _ in range(1000):
            other.record().synchronize()
            if alive() is None:
                break
        assert alive() is None
    future.result(TIMEOUT)


def test_spinning_needs_a_recent_driver():
    def function():
        return 1

    stream, alive = cm.Stream(), weakref.ref(function)
    if cm.driver_version() >= 13020:
        assert stream.launch_host_function(function, spin=True).result(TIMEOUT) == 1
    else:
        with pytest.raises(cm.NotSupportedError, match="13.2"):
            stream.launch_host_function(function, spin=True)
        del function
        assert alive() is None
        assert stream.query()


@pytest.mark.sim
def test_spinning_works_on_a_recent_driver():
    script = """
        print(cm.Stream().launch_host_function(lambda: 1, spin=True).result(20))
    """
    assert run_script(script, CUDAMEM_SIM_VERSION=13020) == "1\n"


@pytest.mark.sim
def test_a_refused_launch_releases_the_function():
    def function():
        raise AssertionError("it was refused")

    alive, stream = weakref.ref(function), cm.Stream()
    with cm.testing.fail("cuLaunchHostFunc"), pytest.raises(cm.CudaError, match="host function"):
        stream.launch_host_function(function)
    del function
    assert alive() is None
    assert stream.launch_host_function(lambda: 1).result(TIMEOUT) == 1
