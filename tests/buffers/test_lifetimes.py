"""Dropping is safe and never waits; memory changes hands cleanly; failures leak nothing."""

import contextlib
import ctypes
import gc
import itertools
import threading
import weakref

import numpy as np
import pytest
from support import KIB, MIB, rawcuda, run_script
from support.buffers import (
    Foreign,
    StreamOwner,
    held_briefly,
    is_stuck,
    new_streams,
    settle,
    values,
    whole_pages,
)
from support.driver import OtherContext
from support.driver_table import during
from support.rawdlpack import Producer

import cudamem as cm

SIZE = 4 * KIB


class Owner:
    """Stands for an object that frees its memory when it is finalised."""

    def __init__(self, freed):
        self.freed = freed

    def __del__(self):
        self.freed.append(True)


@pytest.mark.parametrize("size", [SIZE, 9 * MIB])
@pytest.mark.parametrize("how", ["del", "close", "view", "thread", "cycle"])
def test_a_queued_read_survives_dropping_and_overwriting(pool, how, size):
    own, busy = new_streams(2)
    holder = [cm.DeviceBuffer.full(size, 1, "uint8", stream=own, pool=pool)]
    result = cm.PinnedHostBuffer.zeros(size)
    if how == "view":
        holder[0] = holder[0][:]
    with cm.testing.hold(busy):
        holder[0].copy_to_async(result, stream=busy)
        if how == "close":
            holder[0].close()
        elif how == "thread":
            thread = threading.Thread(target=holder.clear)
            thread.start()
            thread.join()
        elif how == "cycle":
            holder.append(holder)
        holder = None
        gc.collect()
        assert pool.stats().allocations == 0
        others = [cm.DeviceBuffer.full(size, 2, "uint8", stream=own, pool=pool) for _ in range(3)]
        assert is_stuck(busy)
        own.query()
    assert (result.numpy() == 1).all() and values(others[0][:SIZE]) == {2}


def test_a_queued_write_never_lands_in_the_next_buffer(pool):
    own, busy = new_streams(2)
    buf = cm.DeviceBuffer(SIZE, stream=own, pool=pool)
    with cm.testing.hold(busy):
        buf.memset(1, stream=busy)
        del buf
        successor = cm.DeviceBuffer.zeros(SIZE, stream=own, pool=pool)
        own.query()
    busy.synchronize()
    assert values(successor) == {0}


def test_a_reused_block_waits_for_its_past_on_any_stream(pool):
    own, other = new_streams(2)
    buf = cm.DeviceBuffer.full(SIZE, 1, "uint8", stream=own, pool=pool)
    result, address = cm.PinnedHostBuffer.zeros(SIZE), buf.ptr
    with cm.testing.hold(own):
        buf.copy_to_async(result)
        del buf
        successor = cm.DeviceBuffer(SIZE, stream=own, pool=pool)
        assert successor.ptr == address
        successor.memset(2, stream=other)
        assert is_stuck(other)
    assert (values(result), values(successor)) == ({1}, {2})


@pytest.mark.parametrize("form", [int, StreamOwner, cm.Stream.borrow])
@pytest.mark.parametrize("how", ["own stream", "record_stream", "view", "close", "asbuffer"])
def test_another_librarys_work_is_waited_for_once_declared(cuda, scope, pool, how, form):
    theirs, ours = scope.stream(), cm.Stream()
    stream = form(theirs)
    buf = cm.DeviceBuffer(SIZE, stream=stream if how == "own stream" else ours, pool=pool)
    buf.memset(1)
    result = cm.DeviceBuffer.zeros(SIZE)
    settle()
    with cm.testing.hold(theirs):
        if how == "record_stream":
            buf.record_stream(stream)
        elif how == "view":
            buf[1:].record_stream(stream)
        elif how == "asbuffer":
            buf = cm.asbuffer(buf, stream=stream)
        cuda.copy(result.ptr, buf.ptr, SIZE, theirs)
        buf.close(stream=stream if how == "close" else None)
        successor = cm.DeviceBuffer.full(SIZE, 2, "uint8", stream=ours, pool=pool)
        ours.query()
    cuda.synchronize(theirs)
    assert (values(result), values(successor)) == ({1}, {2})


def test_memory_comes_back_once_the_work_is_over(pool):
    own, busy = new_streams(2)
    for _ in range(20):
        buf = cm.DeviceBuffer(4 * MIB, stream=own, pool=pool)
        buf[:8].zero(stream=busy)
        del buf
        busy.synchronize()
    assert pool.stats().reserved_high <= 16 * MIB


def test_a_view_outlives_its_closed_buffer(pool):
    buf = cm.DeviceBuffer.full(SIZE, 1, "uint8", pool=pool)
    view, sibling = buf[8:], buf[:8]
    buf.close()
    sibling.close()
    other = cm.DeviceBuffer.zeros(SIZE, pool=pool)
    assert (values(view), values(other), pool.stats().allocations) == ({1}, {0}, 2)
    view.close()
    assert pool.stats().allocations == 1


def test_a_long_chain_of_views_is_dropped_without_recursion(pool):
    view = cm.DeviceBuffer(100_001, pool=pool)
    for _ in range(100_000):
        view = view[1:]
    del view
    assert pool.stats().allocations == 0


def test_a_buffer_outlives_its_stream_and_its_pool():
    with cm.Stream() as stream, cm.MemPool() as pool:
        buf = cm.DeviceBuffer.full(SIZE, 1, "uint8", stream=stream, pool=pool)
    del stream, pool
    buf[:8].memset(2)
    buf.stream.synchronize()
    assert values(buf) == values(buf.copy()) == values(cm.asbuffer(buf)) == {1, 2}


@pytest.mark.parametrize("size", [100, 40 * KIB, MIB, 33 * MIB])
@pytest.mark.parametrize("wrap", [np.array, bytearray, cm.PinnedHostBuffer.from_host])
def test_a_temporary_source_survives_churn_of_host_memory(wrap, size):
    stream = cm.Stream()
    original, junk = np.full(size, 1, "uint8"), np.full(size, 2, "uint8")
    buf = cm.DeviceBuffer(size, stream=stream)
    with cm.testing.hold(stream):
        buf.copy_from_async(wrap(original))
        made = cm.DeviceBuffer.from_host_async(wrap(original)[::1], stream=stream)
        for _ in range(4):
            wrap(junk)
        assert is_stuck(stream)
    assert (buf.to_host() == 1).all() and (made.to_host() == 1).all()


@pytest.mark.parametrize("method", ["copy_from_async", "copy_to_async"])
@pytest.mark.parametrize("wait", ["stream", "device", "event", "to_host"])
def test_a_host_array_is_kept_until_its_copy_has_run_and_no_longer(method, wait):
    stream = cm.Stream()
    buf, array = cm.DeviceBuffer(33 * MIB, stream=stream), np.zeros(33 * MIB, "uint8")
    reference = weakref.ref(array)
    with cm.testing.hold(stream):
        getattr(buf, method)(array)
        del array
        assert is_stuck(stream) and reference() is not None
    if wait == "to_host":
        buf[:8].to_host()
    else:
        {"stream": stream, "device": cm.Device(), "event": stream.record()}[wait].synchronize()
    assert reference() is None


def test_a_bytearray_cannot_be_resized_under_a_queued_copy():
    stream = cm.Stream()
    buf, target = cm.DeviceBuffer.full(8, 1, "uint8", stream=stream), bytearray(8)
    with cm.testing.hold(stream):
        buf.copy_to_async(target)
        with pytest.raises(BufferError):
            target.clear()
    stream.synchronize()
    target.append(2)
    assert list(target) == [1] * 8 + [2]


DROPPED = {
    "pooled": lambda: cm.DeviceBuffer(SIZE),
    "unpooled": lambda: cm.DeviceBuffer.unpooled(SIZE),
    "adopted": lambda: cm.DeviceBuffer.adopt(rawcuda.driver().alloc(SIZE), SIZE),
    "imported": lambda: cm.asbuffer(Foreign.over(cm.DeviceBuffer.unpooled(SIZE))),
    "pinned": lambda: cm.PinnedHostBuffer.zeros(SIZE),
    "write-combined": lambda: cm.PinnedHostBuffer.zeros(SIZE, write_combined=True),
    "registered": lambda: cm.PinnedHostBuffer.register(whole_pages(SIZE)),
}


@pytest.mark.parametrize("in_use", [False, True], ids=["idle", "in use"])
@pytest.mark.parametrize("make", DROPPED.values(), ids=DROPPED)
def test_dropping_never_waits(make, in_use):
    busy = cm.Stream()
    source, target, buf = cm.DeviceBuffer.full(SIZE, 1, "uint8"), cm.DeviceBuffer(SIZE), make()
    source.copy_to(buf)
    settle()
    with cm.testing.hold(busy, timeout=5):
        target.copy_from_async(buf if in_use else source, stream=busy)
        del buf
        assert is_stuck(busy)
    assert values(target) == {1}


def test_from_ptr_borrows_and_never_frees(cuda, scope):
    address = scope.memory(24)
    cuda.upload(address, np.arange(6, dtype="int32"))
    with cm.DeviceBuffer.from_ptr(address, (2, 3), "int32") as buf:
        assert (buf.ptr, buf.pool, buf.device) == (address, None, cm.Device(0))
        assert buf.to_host().tolist() == buf.copy().to_host().tolist() == [[0, 1, 2], [3, 4, 5]]
        buf[0].zero()
    settle()
    assert cuda.download(address, 24) == np.array([0, 0, 0, 3, 4, 5], "int32").tobytes()


def test_borrowed_memory_is_ready_in_the_order_of_its_stream(cuda, scope):
    address, theirs, ours = scope.memory(SIZE), scope.stream(), cm.Stream()
    result = cm.PinnedHostBuffer.zeros(SIZE)
    with cm.testing.hold(theirs):
        cuda.memset(address, 7, SIZE, theirs)
        cm.DeviceBuffer.from_ptr(address, SIZE, stream=theirs).copy_to_async(result, stream=ours)
        assert is_stuck(ours)
    assert values(result) == {7}


def test_from_ptr_refuses_impossible_addresses():
    for address in (0, -1, 2**64, 2**64 - 4):
        with pytest.raises(ValueError):
            cm.DeviceBuffer.from_ptr(address, 8)
    for address in (None, 1.5, "0x100"):
        with pytest.raises(TypeError):
            cm.DeviceBuffer.from_ptr(address, 8)
    assert cm.DeviceBuffer.from_ptr(0, (0, 3)).to_host().shape == (0, 3)


@pytest.mark.parametrize("cycle", [False, True], ids=["plain", "owner holds the buffer"])
def test_an_owner_lives_until_the_views_are_gone_and_the_work_is_over(scope, cycle):
    stream, freed = cm.Stream(), []
    owner = Owner(freed)
    view = cm.DeviceBuffer.from_ptr(scope.memory(SIZE), SIZE, owner=owner)[8:]
    if cycle:
        owner.view = view
    del owner
    settle()
    assert not freed
    with cm.testing.hold(stream):
        view.memset(1, stream=stream)
        del view
        gc.collect()
        assert is_stuck(stream) and not freed
    stream.synchronize()
    gc.collect()
    assert freed == [True]


@pytest.mark.parametrize("wrap", [Foreign.over, Producer.over], ids=["array interface", "dlpack"])
def test_a_foreign_side_of_a_queued_copy_is_kept_alive(pool, wrap):
    stream = cm.Stream()
    source, buf = cm.DeviceBuffer.full(SIZE, 1, "uint8", pool=pool), cm.DeviceBuffer(SIZE)
    with cm.testing.hold(stream):
        buf.copy_from_async(wrap(source), stream=stream)
        del source
        gc.collect()
        assert pool.stats().allocations == 1
    stream.synchronize()
    assert values(buf) == {1} and pool.stats().allocations == 0


def is_allocated(cuda, address):
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    arguments = map(ctypes.byref, (base, size))
    return cuda.status("cuMemGetAddressRange", *arguments, address) == 0 and base.value == address


def test_unpooled_is_an_allocation_of_its_own(cuda):
    before = cm.get_pool().stats().total_allocations
    buf = cm.DeviceBuffer.unpooled(MIB, "int32")
    address = buf.ptr
    buf.fill(3)
    assert buf.pool is None and cm.get_pool().stats().total_allocations == before
    assert is_allocated(cuda, address) and values(buf[-8:]) == {3}
    del buf
    settle()
    assert not is_allocated(cuda, address)


def test_adopt_frees_and_detach_does_not(cuda):
    address = cuda.alloc(4 * MIB)
    cuda.upload(address, b"abcd")
    buf = cm.DeviceBuffer.adopt(address, 4)
    assert buf.to_host().tobytes() == b"abcd"
    assert buf.detach() == address and buf.closed
    del buf
    settle()
    assert cuda.download(address, 4) == b"abcd"
    cm.DeviceBuffer.adopt(address, MIB, "float32").close()
    settle()
    assert not is_allocated(cuda, address)
    assert cm.DeviceBuffer.adopt(cm.DeviceBuffer.unpooled(0).detach(), 0).size == 0


def test_an_adopted_allocation_outlives_work_queued_on_it_by_address(cuda):
    stream, address, result = cm.Stream(), cuda.alloc(SIZE), cm.DeviceBuffer.zeros(SIZE)
    borrowed = cm.DeviceBuffer.from_ptr(address, SIZE)
    borrowed.memset(1)
    cm.DeviceBuffer.unpooled(1).close()  # the first one makes a stream
    settle()
    with cm.testing.hold(stream):
        result.copy_from_async(borrowed, stream)
        cm.DeviceBuffer.adopt(address, SIZE).close()
        assert is_allocated(cuda, address)
    settle()
    assert values(result) == {1} and not is_allocated(cuda, address)


def test_detach_waits_for_queued_work(cuda):
    stream, buf = cm.Stream(), cm.DeviceBuffer.unpooled(4)
    with held_briefly(stream) as released:
        buf.memset(9, stream=stream)
        address = buf.detach()
        assert released.is_set()
    assert cuda.download(address, 4) == bytes([9] * 4)
    cuda.free(address)


def test_adopt_refuses_what_it_could_not_free_and_takes_nothing(cuda, scope, pool):
    address, pooled, array = scope.memory(SIZE), pool.allocate(8), np.zeros(8)
    for other in (address + 256, pooled.ptr, array.ctypes.data, scope.pinned(8)):
        with pytest.raises(ValueError, match="cuMemAlloc"):
            cm.DeviceBuffer.adopt(other, 8)
    with pytest.raises(ValueError, match="bytes"):
        cm.DeviceBuffer.adopt(address, 64 * MIB)
    settle()
    assert is_allocated(cuda, address)


def test_only_the_sole_holder_of_an_allocation_can_detach_it(cuda, scope):
    buf = cm.DeviceBuffer.unpooled(8)
    for other in (cm.DeviceBuffer(8), cm.DeviceBuffer.from_ptr(scope.memory(8), 8), buf[:]):
        with pytest.raises(ValueError, match="detach"):
            other.detach()
        assert not other.closed
    for share in (lambda: buf[:], buf.__dlpack__):
        other = share()
        with pytest.raises(ValueError, match="view or export"):
            buf.detach()
    del other
    cuda.free(buf.detach())


def through_dlpack(stream, pool):
    producer = Producer.over(pool.allocate(8))
    try:
        return cm.asbuffer(producer, stream=stream)
    finally:
        producer.drop_unconsumed()


FALLIBLE = {
    "plain": lambda **where: cm.DeviceBuffer(SIZE, **where),
    "zeros": lambda **where: cm.DeviceBuffer.zeros(SIZE, **where),
    "full": lambda **where: cm.DeviceBuffer.full(8, 0.1, **where),
    "from_host": lambda **where: cm.DeviceBuffer.from_host(np.ones(40 * KIB), **where),
    "async": lambda **where: cm.DeviceBuffer.from_host_async(np.ones(64)[::2], **where),
    "copy": lambda **where: cm.DeviceBuffer(SIZE, **where).copy(),
    "to_host": lambda **where: cm.DeviceBuffer(SIZE, **where).to_host(pinned=True),
    "unpooled": lambda stream, pool: cm.DeviceBuffer.unpooled(SIZE, stream=stream),
    "interface": lambda stream, pool: cm.asbuffer(Foreign.over(pool.allocate(8)), stream=stream),
    "dlpack": through_dlpack,
    "mapped": lambda **_: cm.PinnedHostBuffer(SIZE, mapped=True),
    "write-combined": lambda **_: cm.PinnedHostBuffer(SIZE, mapped=True, write_combined=True),
    "register": lambda **_: cm.PinnedHostBuffer.register(whole_pages(SIZE), mapped=True),
}


@pytest.mark.sim
@pytest.mark.filterwarnings("ignore:destroying an event failed")
@pytest.mark.parametrize("name", FALLIBLE)
def test_a_constructor_that_fails_at_any_driver_call_leaks_nothing(name):
    def attempt(nth):
        made = None
        with cm.MemPool() as pool, cm.Stream() as stream:
            try:
                with cm.testing.fail("*", nth) as fault:
                    made = FALLIBLE[name](stream=stream, pool=pool)
            except cm.CudaError:
                assert fault.count
            del made
            settle()
            assert pool.stats().allocations == 0
        settle()
        cm.pinned_pool().trim_to(0)
        # Events are kept for reuse, and so is a stream while its events are.
        return fault.count, {**cm.testing.handles(), "events": None, "streams": None}

    _, before = attempt(10**6)
    for nth in itertools.count(1):
        failed, after = attempt(nth)
        assert after == before, f"call {nth}"
        if not failed:
            break
    assert nth > 1


def test_exit_with_queued_copies_and_live_exports_is_silent():
    script = """
        from support.buffers import whole_pages
        stream = cm.Stream()
        buf = cm.DeviceBuffer.from_host_async(np.ones(2**22), stream=stream)
        capsule, interface = buf.__dlpack__(), buf.__cuda_array_interface__
        array = np.from_dlpack(cm.PinnedHostBuffer(8))
        pin = cm.PinnedHostBuffer.register(whole_pages(4096))
        own = cm.DeviceBuffer.unpooled(4096)
        own.copy_from_async(pin, stream=stream)
        target = np.empty(2**22)
        buf.copy_to_async(target)
        print("done")
    """
    assert run_script(script) == "done\n"


@pytest.mark.parametrize("how", ["record_stream", "dlpack"])
def test_a_buffer_in_a_cycle_remembers_its_streams(pool, how):
    stream, buf = cm.Stream(), pool.allocate(MIB)
    address = buf.ptr
    with cm.testing.hold(stream):
        if how == "dlpack":
            buf.__dlpack__(stream=stream.handle)
        else:
            buf.record_stream(stream)
        box = [buf]
        box.append(box)
        del buf, box
        gc.collect()
        assert pool.allocate(MIB).ptr != address


def test_a_long_chain_of_owners_is_dropped():
    script = """
        buf = cm.DeviceBuffer(8)
        for _ in range(100_000):
            buf = cm.DeviceBuffer.from_ptr(buf.ptr, 8, owner=buf)
        del buf
        cm.Device().synchronize()
        print(cm.get_pool().stats().allocations)
    """
    assert run_script(script) == "0\n"


def test_closing_during_detach_frees_nothing(cuda):
    stream, result = cm.Stream(), []
    buf = cm.DeviceBuffer.unpooled(8, stream=stream)
    thread = threading.Thread(target=lambda: result.append(buf.detach()))
    with cm.testing.hold(stream):
        buf.memset(9)
        thread.start()
        while not buf.closed:
            thread.join(0.001)
        buf.close()
    thread.join()
    cm.Device().synchronize()
    assert cuda.download(result[0], 8) == bytes([9] * 8)
    cuda.free(result[0])


@pytest.mark.sim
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


def test_a_buffer_that_stands_for_its_dtype_is_not_kept():
    model = cm.DeviceBuffer(4, "f4")
    assert cm.DeviceBuffer(4, model).dtype == "f4"
    model = weakref.ref(model)
    settle()
    assert model() is None


@pytest.mark.parametrize("later_streams", [16, 70])
def test_a_buffer_outlives_the_context_of_a_capture_that_it_was_recorded_on(
    cuda, pool, later_streams
):
    buf, context = pool.allocate(256), OtherContext(cuda)
    stream = cm.Stream(cm.Device.borrow(context.handle, context))
    with cm.Graph.capture(stream) as graph:
        buf.record_stream(stream)
    graph.close()
    stream.device.synchronize()
    for _ in range(later_streams):
        buf.record_stream(cm.Stream())
    gone = weakref.ref(context)
    del graph, stream, context
    cm.Device().synchronize()
    assert gone() is None
    del buf
    pool.trim_to(0)
    assert pool.stats().reserved_current == 0
