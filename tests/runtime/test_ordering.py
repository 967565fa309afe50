"""Operations on overlapping bytes take effect in call order; the others do not wait."""

import contextlib
import threading

import numpy as np
import pytest
from support import KIB, MIB, rawcuda
from support.buffers import (
    Foreign,
    StreamOwner,
    assert_same,
    finishes,
    held_briefly,
    is_stuck,
    new_streams,
    sample,
    values,
    whole_pages,
)
from support.rawdlpack import Producer

import cudamem as cm

SIZE = 4 * KIB


def host_array(value, size=SIZE):
    return np.full(size, value, "uint8")


def device_buffer(value, size=SIZE):
    buf = cm.DeviceBuffer.from_host(host_array(value, size))
    buf.stream.synchronize()
    return buf


def pinned_buffer(value, size=SIZE):
    return cm.PinnedHostBuffer.from_host(host_array(value, size))


def pinned_array(value, size=SIZE):
    return pinned_buffer(value, size).numpy()


def strided_array(value, size=SIZE):
    return host_array(value, 2 * size)[::2]


HOST_SIDES = [host_array, strided_array, pinned_buffer, pinned_array]
SIDES = [*HOST_SIDES, device_buffer]


def settled_values(side):
    cm.Device().synchronize()
    return values(side)


@pytest.mark.parametrize("reader", SIDES)
@pytest.mark.parametrize("writer", SIDES)
def test_a_read_follows_a_write(writer, reader):
    first, second = new_streams(2)
    buf, source, target = device_buffer(1), writer(2), reader(0)
    with cm.testing.hold(first):
        buf.copy_from_async(source, stream=first)
        buf.copy_to_async(target, stream=second)
        assert is_stuck(second)
    assert settled_values(target) == {2}


@pytest.mark.parametrize("side", SIDES)
def test_a_write_follows_a_read(side):
    first, second = new_streams(2)
    buf, target, source = device_buffer(1), side(0), side(2)
    with cm.testing.hold(first):
        buf.copy_to_async(target, stream=first)
        buf.copy_from_async(source, stream=second)
        assert is_stuck(second)
    assert (settled_values(target), values(buf)) == ({1}, {2})


@pytest.mark.parametrize("size", [SIZE, MIB])
def test_fills_and_copy_take_their_turn(size):
    streams = new_streams(4)
    buf = device_buffer(1, size)
    with cm.testing.hold(streams[0]):
        buf.memset(2, stream=streams[0])
        buf.zero(stream=streams[1])
        twin = buf.copy(stream=streams[2])
        buf.fill(3, stream=streams[3])
        assert all(map(is_stuck, streams))
    assert (values(twin), values(buf)) == ({0}, {3})


def test_a_write_follows_every_reader():
    *readers, writer = new_streams(4)
    for slow in readers:
        buf, targets = device_buffer(1), [pinned_buffer(0) for _ in readers]
        with cm.testing.hold(slow):
            for target, stream in zip(targets, readers, strict=True):
                buf.copy_to_async(target, stream=stream)
            buf.memset(2, stream=writer)
            assert is_stuck(writer)
        assert list(map(values, targets)) == [{1}] * 3


@pytest.mark.parametrize("size", [SIZE, 3 * MIB])
@pytest.mark.parametrize("side", HOST_SIDES)
def test_blocking_copies_wait_for_other_streams(side, size):
    stream = cm.Stream()
    buf, other, seen = device_buffer(1, size), side(0, size), pinned_buffer(0, size)
    with held_briefly(stream):
        buf.memset(2, stream=stream)
        buf.copy_to(other)
        assert values(other) == {2}
    other = side(3, size)
    with held_briefly(stream):
        buf.copy_to_async(seen, stream=stream)
        buf.copy_from(other)
    assert (values(seen), values(buf)) == ({2}, {3})


@pytest.fixture(params=["legacy", "blocking", "per-thread", "bare handle", "foreign object"])
def odd_stream(request):
    with rawcuda.Scope(rawcuda.driver()) as scope:
        yield {
            "legacy": lambda: 0,
            "blocking": lambda: cm.Stream(blocking=True),
            "per-thread": lambda: rawcuda.PER_THREAD_STREAM,
            "bare handle": scope.stream,
            "foreign object": lambda: StreamOwner(scope.stream()),
        }[request.param]()


def test_every_kind_of_stream_is_ordered(odd_stream):
    ours, theirs = cm.Stream(), cm.Stream.borrow(odd_stream)
    buf, target = device_buffer(1), pinned_buffer(0)
    with cm.testing.hold(odd_stream):
        buf.memset(2, stream=odd_stream)
        buf.copy_to_async(target, stream=ours)
        assert is_stuck(ours)
    assert values(target) == {2}
    with cm.testing.hold(ours):
        buf.memset(3, stream=ours)
        buf.copy_to_async(target, stream=odd_stream)
        assert is_stuck(theirs)
    assert values(target) == {3}


def test_work_on_a_stream_that_is_gone_still_comes_first():
    gate, ours, reader = new_streams(3)
    cuda = rawcuda.driver()
    theirs = cuda.create_stream()
    buf, targets = device_buffer(1, 2 * SIZE), [pinned_buffer(0), pinned_buffer(0)]
    with cm.testing.hold(gate):
        ours.wait(gate)
        cuda.order(gate.handle, theirs)
        buf[:SIZE].memset(2, stream=ours)
        buf[SIZE:].memset(3, stream=theirs)
        ours.close()
        cuda.destroy_stream(theirs)
        buf[:SIZE].copy_to_async(targets[0], stream=reader)
        buf[SIZE:].copy_to_async(targets[1], stream=reader)
        assert is_stuck(reader)
    assert list(map(values, targets)) == [{2}, {3}]


def test_the_per_thread_streams_of_two_threads_are_ordered():
    gate = cm.Stream()
    mine = cm.Stream.borrow(rawcuda.PER_THREAD_STREAM)
    buf, target = device_buffer(1), pinned_buffer(0)
    step = threading.Barrier(2, timeout=20)

    def write():
        theirs = cm.Stream.borrow(rawcuda.PER_THREAD_STREAM)
        theirs.synchronize()  # which creates it
        step.wait()
        step.wait()
        theirs.wait(gate)
        buf.memset(2, stream=theirs)
        step.wait()
        theirs.synchronize()

    thread = threading.Thread(target=write)
    mine.synchronize()
    thread.start()
    step.wait()
    with cm.testing.hold(gate):
        step.wait()
        step.wait()
        buf.copy_to_async(target, stream=mine)
        assert is_stuck(mine)
    thread.join()
    assert values(target) == {2}


ALIASES = {
    "slice": lambda buf: buf[:],
    "cast": lambda buf: buf.view("int32").reshape(2, -1).view("uint8"),
    "read-only": lambda buf: buf.as_readonly(),
    "asbuffer": cm.asbuffer,
    "from_ptr": lambda buf: cm.DeviceBuffer.from_ptr(buf.ptr, buf.shape, owner=buf),
    "array interface": lambda buf: cm.asbuffer(Foreign.over(buf)),
    "dlpack": lambda buf: cm.from_dlpack(Producer.over(buf)),
    "own capsule": lambda buf: cm.from_dlpack(buf.__dlpack__(max_version=(1, 0))),
}


@pytest.mark.parametrize("alias_of", ALIASES.values(), ids=ALIASES)
def test_other_names_for_the_same_bytes_are_ordered(alias_of):
    first, second = new_streams(2)
    buf, target = device_buffer(1), pinned_buffer(0)
    alias = alias_of(buf)
    with cm.testing.hold(first):
        buf.memset(2, stream=first)
        alias.copy_to_async(target, stream=second)
        assert is_stuck(second)
    assert values(target) == {2}
    with cm.testing.hold(first):
        alias.copy_to_async(target, stream=first)
        del alias
        buf.memset(3, stream=second)
        assert is_stuck(second)
    assert values(target) == {2}


def test_one_shared_byte_is_an_overlap():
    first, second = new_streams(2)
    buf = device_buffer(0, 10)
    with cm.testing.hold(first):
        buf[:5].memset(1, stream=first)
        buf[4:].memset(2, stream=second)
        assert is_stuck(second)
    assert buf.to_host().tolist() == [1] * 4 + [2] * 6


@pytest.mark.parametrize("size", [SIZE, 3 * MIB])
@pytest.mark.parametrize("side", HOST_SIDES)
def test_a_host_array_carries_data_between_streams(side, size):
    first, second, third = new_streams(3)
    source, target, later = (device_buffer(value, size) for value in (1, 0, 2))
    host = side(0, size)
    with cm.testing.hold(first):
        source.copy_to_async(host, stream=first)
        target.copy_from_async(host[:], stream=second)
        later.copy_to_async(host, stream=third)
        assert is_stuck(second) and is_stuck(third)
    assert (settled_values(target), values(host)) == ({1}, {2})


@pytest.mark.parametrize("side", HOST_SIDES)
@pytest.mark.parametrize("make", [cm.DeviceBuffer.from_host, cm.PinnedHostBuffer.from_host])
def test_from_host_waits_for_a_download_into_its_source(make, side):
    stream = cm.Stream()
    source, host = device_buffer(1), side(0)
    with held_briefly(stream):
        source.copy_to_async(host, stream=stream)
        made = make(host)
    assert values(made) == {1}


@pytest.mark.parametrize("side", HOST_SIDES)
def test_a_blocking_download_waits_for_queued_uses_of_its_destination(side):
    stream, size = cm.Stream(), 33 * MIB  # too much for an upload to take at once
    host, target, news = side(1, size), device_buffer(0, size), device_buffer(2, size)
    with held_briefly(stream):
        target.copy_from_async(host, stream=stream)
        news.copy_to(host)
    assert (target.to_host() == 1).all()
    with held_briefly(stream):
        target.copy_to_async(host, stream=stream)
        news[:8].copy_to(host[:8])
    stream.synchronize()
    assert np.asarray(host)[6:10].tolist() == [2, 2, 1, 1]


def test_a_registered_array_and_its_buffer_are_the_same_bytes():
    first, second = new_streams(2)
    array, source, target = whole_pages(SIZE), device_buffer(1), device_buffer(0)
    pin = cm.PinnedHostBuffer.register(array)
    with cm.testing.hold(first):
        source.copy_to_async(array, stream=first)
        target.copy_from_async(pin, stream=second)
        assert is_stuck(second)
    assert values(target) == {1}


@pytest.mark.parametrize("side", SIDES)
def test_reads_do_not_wait_for_reads(side):
    held, free = new_streams(2)
    buf, slow, quick = device_buffer(1), side(0), side(0)
    twins = [device_buffer(0), device_buffer(0)]
    source = side(2)
    with cm.testing.hold(held):
        buf.copy_to_async(slow, stream=held)
        twins[0].copy_from_async(source, stream=held)
        buf.copy_to_async(quick, stream=free)
        twins[1].copy_from_async(source, stream=free)
        assert finishes(free)
        assert values(buf.to_host(stream=free)) == {1}
    assert values(twins[0]) == values(twins[1]) == {2}


@pytest.mark.parametrize("side", SIDES)
def test_disjoint_slices_do_not_wait_for_each_other(side):
    held, free = new_streams(2)
    buf, other = device_buffer(1), side(0)
    with cm.testing.hold(held):
        buf[:101].memset(2, stream=held)
        buf[:101].copy_to_async(other[:101], stream=held)
        buf[101:].memset(3, stream=free)
        buf[101:].copy_to_async(other[101:], stream=free)
        assert finishes(free)
        assert values(other[101:]) == {3}
    assert settled_values(other[:101]) == {2}


def test_a_slice_is_free_of_a_buffers_own_busy_stream():
    own, free = new_streams(2)
    buf = cm.DeviceBuffer.zeros(SIZE, stream=own)
    own.synchronize()
    with cm.testing.hold(own):
        buf[:100].memset(1)
        buf[100:].memset(2, stream=free)
        assert finishes(free)


def test_double_buffering_overlaps():
    copier, worker = new_streams(2)
    halves, host = device_buffer(0, 2 * MIB).reshape(2, MIB), pinned_buffer(5, MIB)
    result = device_buffer(0, MIB)
    halves[0].copy_from_async(host, stream=copier)
    with cm.testing.hold(worker):
        result.copy_from(halves[0], stream=worker)
        halves[1].copy_from_async(host, stream=copier)
        assert finishes(copier)
        halves[0].zero(stream=copier)
        assert is_stuck(copier)
    assert values(result) == {5}


def test_a_read_does_not_wait_for_later_work_on_the_writers_stream():
    writer, reader = new_streams(2)
    buf, target = device_buffer(0, MIB), pinned_buffer(0, MIB)
    buf.memset(1, stream=writer)
    with rawcuda.driver().hold(writer.handle):
        buf.copy_to_async(target, stream=reader)
        assert finishes(reader)
    assert values(target) == {1}


def test_thousands_of_pending_slices_are_all_remembered():
    first, second = new_streams(2)
    buf, other, target = device_buffer(1), device_buffer(0, 6000), pinned_buffer(0)
    with cm.testing.hold(first):
        buf.memset(2, stream=first)
        for index in range(0, 6000, 2):
            other[index].memset(3, stream=second)
        buf.copy_to_async(target, stream=second)
        assert is_stuck(second)
    assert values(target) == {2} and other.to_host().tolist() == [3, 0] * 3000


@pytest.mark.sim
def test_one_stream_needs_no_events():
    stream = cm.Stream()
    buf, twin = (cm.DeviceBuffer.zeros(SIZE, stream=stream) for _ in range(2))
    before = cm.testing.calls()
    for value in range(20):
        buf.memset(value)
        twin.copy_from(buf)
    after = cm.testing.calls()
    assert not [name for name in after if "Event" in name and after[name] != before.get(name)]


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_on_several_streams_match_numpy(seed):
    rng = np.random.default_rng(seed)
    size = 600 * KIB if seed % 4 == 0 else 64
    streams = [*new_streams(3), cm.Device().default_stream]
    model = list(sample((5, size), seed=seed))
    memory = [cm.DeviceBuffer.from_host(model[i], stream=streams[i]) for i in range(2)]
    memory += [cm.DeviceBuffer.from_host(model[2]), cm.PinnedHostBuffer.from_host(model[3])]
    memory += [model[4].copy()]
    hold = seed % 2 == 0
    with cm.testing.hold(streams[seed % 3]) if hold else contextlib.nullcontext():
        for _ in range(60):
            length = rng.integers(1, size + 1) // rng.choice([1, 4])
            here, there = (slice(at, at + length) for at in rng.integers(0, size - length + 1, 2))
            buf, other = rng.integers(3), rng.integers(5)
            stream, action = [*streams, None][rng.integers(5)], rng.integers(7)
            suffix = "_async" if hold or rng.integers(4) else ""
            part = memory[buf][here]
            if action == 0:
                model[buf][here] = value = rng.integers(256)
                part.memset(value, stream=stream)
            elif action < 4:
                model[buf][here] = model[other][there].copy()
                getattr(part, "copy_from" + suffix)(memory[other][there], stream=stream)
            else:
                model[other][there] = model[buf][here].copy()
                getattr(part, "copy_to" + suffix)(memory[other][there], stream=stream)
    for index in range(3):
        assert_same(memory[index].to_host(), model[index])
    assert_same(memory[3].numpy(), model[3])
    assert_same(cm.DeviceBuffer.from_host(memory[4]).to_host(), model[4])


@pytest.mark.sim
def test_events_of_streams_that_read_a_buffer_do_not_pile_up():
    buf, before = cm.DeviceBuffer.zeros(8), cm.testing.handles()["events"]
    pin = cm.PinnedHostBuffer(8)
    for _ in range(500):
        with cm.Stream() as stream:
            buf.copy_to_async(pin, stream)
            stream.record().synchronize()
    assert cm.testing.handles()["events"] < before + 100


@pytest.mark.parametrize("reader", ["save", "save by name", "loader"])
def test_host_arrays_are_read_after_the_downloads_into_them(reader, tmp_path):
    stream, buf, array = cm.Stream(), cm.DeviceBuffer.full(KIB, 7, "u1"), np.zeros(KIB, "u1")
    loader = cm.data.Loader(array, KIB)
    with held_briefly(stream):
        buf.copy_to_async(array, stream)
        if reader == "loader":
            (read,) = loader
        else:
            cm.save(tmp_path / "saved", array if reader == "save" else {"x": array})
    if reader != "loader":
        read = cm.load(tmp_path / "saved")
    assert values(read["x"] if isinstance(read, dict) else read) == {7}
