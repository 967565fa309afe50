"""Closed streams are kept as spares, and used again only when nobody could tell."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB
from support.driver import OtherContext

import cudamem as cm
from cudamem.runtime.spare_streams import drop_spares


@pytest.fixture(autouse=True)
def no_spares():
    drop_spares()


def identity(cuda, stream):
    """Unlike a handle, the driver never gives this to another stream."""
    return cuda.get("cuStreamGetId", stream.handle)


def test_an_idle_one_is_used_again_by_a_stream_of_its_kind(cuda):
    with cm.Stream(priority=-1) as first:
        known = identity(cuda, first)
    others = [cm.Stream(), cm.Stream(blocking=True, priority=-1)]
    again = cm.Stream(priority=-1)
    assert [identity(cuda, stream) == known for stream in (*others, again)] == [False, False, True]
    assert (again.priority, again != first) == (-1, True)
    assert cuda.get("cuStreamGetFlags", others[1].handle, kind=ctypes.c_uint) == 0
    with pytest.raises(ValueError, match="closed"):
        first.synchronize()


def test_a_busy_one_waits_until_it_is_idle(cuda):
    busy, idle = cm.Stream(), cm.Stream()
    busy_id, idle_id = identity(cuda, busy), identity(cuda, idle)
    with cm.testing.hold(busy):
        done = busy.record()
        busy.close()
        idle.close()
        taken = cm.Stream()
        assert identity(cuda, taken) == idle_id
    done.synchronize()
    cm.Device().synchronize()
    assert identity(cuda, cm.Stream()) == busy_id


def test_one_that_is_capturing_is_not_handed_out(cuda):
    for closed_first in (False, True):
        stream = cm.Stream()
        handle = stream.handle
        if closed_first:  # another library has kept the handle
            stream.close()
        with cuda.capture(handle) as graph:
            stream.close()
            assert not cm.Stream().is_capturing
        graph.destroy()
        cm.Device().synchronize()


def test_its_next_life_owes_nothing_to_the_last(pool):
    other, first = cm.Stream(), cm.Stream()
    buf = cm.DeviceBuffer.full(MIB, 1, "uint8", stream=other, pool=pool)
    buf.memset(2, stream=first)
    first.record().synchronize()
    first.close()
    cm.Device().synchronize()
    second = cm.Stream()
    with cm.testing.hold(second):
        buf[:2].memset(3, stream=second.handle)  # found by its id, and so by the new timeline
        buf[2:4].memset(4)
        other.synchronize()
        buf[:1].memset(5)
        assert not other.query()
    assert buf[:5].to_host().tolist() == [5, 3, 4, 4, 2]


def test_many_threads_make_use_and_drop_streams():
    def churn(value):
        for turn in range(100):
            stream = cm.Stream(priority=-(turn % 3), blocking=turn % 5 == 0)
            buf = cm.DeviceBuffer.full(16, value, "int32", stream=stream)
            if turn % 2:
                assert buf.to_host().tolist() == [value] * 16

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(churn, range(8)))


@pytest.mark.sim
class TestCounts:
    def test_spares_save_driver_calls_and_are_few(self):
        live, created = cm.testing.handles()["streams"], cm.testing.calls()
        for _ in range(20):
            cm.Stream()
        assert cm.testing.handles()["streams"] == live + 1
        assert cm.testing.calls().get("cuStreamDestroy") == created.get("cuStreamDestroy")
        [cm.Stream(priority=-n) for n in range(30)]
        assert cm.testing.handles()["streams"] == live + 8
        drop_spares()
        assert cm.testing.handles()["streams"] == live

    def test_a_borrowed_contexts_are_destroyed(self, cuda):
        owner, live = OtherContext(cuda), cm.testing.handles()["streams"]
        cm.Stream(cm.Device.borrow(owner.handle, owner)).close()
        assert cm.testing.handles()["streams"] == live

    def test_a_spare_that_cannot_be_asked_is_passed_over(self):
        with cm.Stream() as stream:
            handle = stream.handle
        with cm.testing.fail("cuStreamQuery"):
            assert cm.Stream().handle != handle

    def test_a_failure_to_destroy_one_is_a_warning(self, cuda):
        streams = [cm.Stream() for _ in range(9)]
        oldest = streams[0].handle
        with cm.testing.fail("cuStreamDestroy"), pytest.warns(RuntimeWarning, match="stream"):
            for stream in streams:
                stream.close()
        cuda.destroy_stream(oldest)
