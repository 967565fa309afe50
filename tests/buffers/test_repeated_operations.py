"""A small fill or pinned copy that repeats the last one keeps its order and its memory."""

from dataclasses import dataclass

import pytest
from support import KIB
from support.buffers import finishes, held_briefly, is_stuck, new_streams, settle, values
from support.driver_table import during

import cudamem as cm

SIZE = 4 * KIB
SYMBOLS = {
    "fill": "cuMemsetD8Async",
    "upload": "cuMemcpyHtoDAsync_v2",
    "download": "cuMemcpyDtoHAsync_v2",
}
COPIES = ["upload", "download"]


@dataclass
class Repeat:
    """An operation that has just run several times. It leaves ones in what it writes."""

    kind: str
    buf: cm.DeviceBuffer
    pin: cm.PinnedHostBuffer

    def __call__(self, stream=None):
        if self.kind == "fill":
            self.buf.memset(1, stream=stream)
        elif self.kind == "upload":
            self.buf.copy_from_async(self.pin, stream=stream)
        else:
            self.buf.copy_to_async(self.pin, stream=stream)

    def warm_up(self):
        # After another stream has waited for it, a stream's calls get the full checks for a while.
        for _ in range(100):
            self()
        self.buf.stream.synchronize()

    def overtaken_by(self, action):
        return during(SYMBOLS[self.kind], 4, action)


@pytest.fixture
def streams():
    return new_streams(2)


@pytest.fixture(params=list(SYMBOLS))
def repeat(request, pool, streams):
    pin = cm.PinnedHostBuffer(SIZE)
    pin.numpy()[:] = 1
    made = Repeat(request.param, cm.DeviceBuffer.from_host(pin, pool=pool), pin)
    settle()  # or that upload would stay on record beside the downloads
    made.warm_up()
    return made


def test_a_write_on_another_stream_follows_it(repeat, streams):
    with cm.testing.hold(repeat.buf.stream):
        repeat()
        repeat.buf.memset(2, stream=streams[0])
        assert is_stuck(streams[0])
    assert (values(repeat.buf), values(repeat.pin.numpy())) == ({2}, {1})


def test_it_follows_a_write_on_another_stream(repeat, streams):
    with cm.testing.hold(streams[0]):
        repeat.buf[8:16].memset(2, stream=streams[0])
        repeat()
        assert is_stuck(repeat.buf.stream)
    expected = {1, 2} if repeat.kind == "download" else {1}
    assert values(repeat.buf) == values(repeat.pin.numpy()) == expected


@pytest.mark.parametrize("repeat", COPIES, indirect=True)
def test_other_pinned_memory_is_no_repeat(repeat, streams):
    twos = cm.DeviceBuffer.full(SIZE, 2, "uint8")
    other = cm.PinnedHostBuffer(SIZE)
    twos.stream.synchronize()
    with cm.testing.hold(streams[0]):
        twos.copy_to_async(other, stream=streams[0])
        repeat.warm_up()
        Repeat(repeat.kind, repeat.buf, other)()
        assert is_stuck(repeat.buf.stream)
    assert values(repeat.buf) == values(other.numpy()) == {2 if repeat.kind == "upload" else 1}


@pytest.mark.parametrize("repeat", COPIES, indirect=True)
def test_the_host_waits_for_it(repeat):
    with held_briefly(repeat.buf.stream) as released:
        repeat()
        repeat.pin.numpy()[:] = 2
        assert released.is_set()
    assert values(repeat.buf) == {1}


@pytest.mark.parametrize("repeat", COPIES, indirect=True)
def test_a_blocking_copy_still_blocks(repeat):
    copy = repeat.buf.copy_from if repeat.kind == "upload" else repeat.buf.copy_to
    with held_briefly(repeat.buf.stream) as released:
        copy(repeat.pin)
        assert released.is_set()


@pytest.mark.parametrize("repeat", COPIES, indirect=True)
def test_the_other_direction_is_no_repeat(repeat, streams):
    """A read on another stream waits for the write among the two, on whichever side that is."""
    spare = cm.DeviceBuffer(SIZE, stream=streams[0])
    written = repeat.pin if repeat.kind == "upload" else repeat.buf
    repeat.warm_up()
    repeat.kind = "download" if repeat.kind == "upload" else "upload"
    with cm.testing.hold(repeat.buf.stream):
        repeat()
        spare.copy_from_async(written)
        assert is_stuck(streams[0])


@pytest.mark.parametrize("repeat", COPIES, indirect=True)
def test_pinned_memory_that_is_dropped_is_not_reused_before_it(repeat):
    address = repeat.pin.ptr
    repeat.warm_up()
    with cm.testing.hold(repeat.buf.stream):
        repeat()
        repeat.pin.close()
        assert cm.PinnedHostBuffer(SIZE).ptr != address


def test_a_stream_that_is_named_is_used(repeat, streams):
    with cm.testing.hold(streams[0]):
        repeat(streams[0])
        assert finishes(repeat.buf.stream)
        repeat.buf.memset(2, stream=streams[1])
        assert is_stuck(streams[1])


def test_a_closed_buffer_is_refused(repeat):
    (repeat.buf if repeat.kind == "fill" else repeat.pin).close()
    with pytest.raises(ValueError, match="closed"):
        repeat()


def test_a_sleeping_pool_is_refused(repeat, pool):
    pool.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        repeat()
    pool.wake()


@pytest.mark.sim
def test_a_failure_is_raised_and_leaves_nothing_held(repeat, pool):
    with cm.testing.fail("*", count=None), pytest.raises(cm.CudaError):
        repeat()
    repeat.buf.close()
    assert pool.stats().allocations == 0
    pool.sleep()


@pytest.mark.parametrize("repeat", COPIES, indirect=True)
def test_one_that_a_host_function_is_refused_leaves_nothing_to_wait_for(repeat, streams):
    def try_it():
        with pytest.raises(cm.CudaError, match="NOT_PERMITTED"):
            repeat()
        return values(repeat.pin.numpy())

    assert streams[0].launch_host_function(try_it).result(10) == {1}


@pytest.mark.sim
def test_it_is_not_forgotten_when_another_stream_repeats_meanwhile(repeat, streams):
    def same_on_another_stream():
        for _ in range(3):
            repeat(streams[0])
        streams[0].synchronize()

    with cm.testing.hold(repeat.buf.stream):
        with repeat.overtaken_by(same_on_another_stream):
            repeat()
        repeat.buf.memset(2, stream=streams[1])
        assert is_stuck(streams[1])
    assert values(repeat.buf) == {2}


@pytest.mark.sim
def test_memory_that_is_closed_meanwhile_outlives_it(repeat, pool):
    def close_both():
        repeat.buf.close()
        repeat.pin.close()
        live.append((pool.stats().allocations, cm.pinned_pool().stats().allocations))

    live, pinned = [], cm.pinned_pool().stats().allocations
    with repeat.overtaken_by(close_both):
        repeat()
    settle()
    assert live == [(1, pinned - (repeat.kind == "fill"))]
    assert (pool.stats().allocations, cm.pinned_pool().stats().allocations) == (0, pinned - 1)
