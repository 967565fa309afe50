"""Scenarios on two simulated devices. Each needs a fresh process."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudamem as cm
from cudamem.adapters.client import client
from support import MIB, random_bytes, rawcuda
from support.buffers import assert_same, held_briefly, is_stuck
from support.driver import is_open
from support.strided import Twins

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function.__name__)
    return function


@scenario
def work_on_gpu_1_opens_no_context_on_gpu_0():
    data = random_bytes(12 * MIB)

    def work():
        stream = cm.Stream(1)
        with cm.testing.hold(stream):
            buf = cm.DeviceBuffer.from_host_async(data, stream=stream)
        pin = cm.PinnedHostBuffer(data.size)
        buf.copy().copy_to(pin)
        assert np.array_equal(pin.numpy(), data)
        assert np.array_equal(pickle.loads(pickle.dumps(buf)).to_host(), data)
        assert cm.from_dlpack(buf.__dlpack__()).device == cm.Device(1)
        assert buf.__cuda_array_interface__
        cm.DeviceBuffer.unpooled(8, device=1).zero()
        cm.DeviceBuffer(0, device=1).to_host(pinned=True)
        stream.fork().record().synchronize()
        assert stream.on_done(cm.Device).result(20) == cm.Device(1)
        assert stream.launch_host_function(int).result(20) == 0
        asyncio.run(asyncio.wait_for(stream.record(), 20))
        buf.pool.sleep()
        buf.pool.wake()
        with pytest.raises(cm.OutOfMemoryError, match="device 1"):
            buf.pool.allocate(2**50)
        return [buf, pin]

    assert [(cm.Device(n).properties(), cm.Device(n).flags) for n in range(2)]
    with ThreadPoolExecutor(1) as thread:
        left = thread.submit(work).result()
    left.clear()
    cm.get_pool(1).trim_to(0)
    cm.pinned_pool().trim_to(0)
    assert (is_open(0), is_open(1)) == (False, True)


@scenario
def no_device_means_that_of_the_stream_the_pool_or_the_thread():
    one = cm.Device(1)
    assert one != cm.Device(0) == cm.DeviceBuffer(1).device
    assert one.uuid != cm.Device(0).uuid
    for place in ({"device": 1}, {"stream": cm.Stream(1)}, {"pool": cm.MemPool(1)}):
        assert cm.DeviceBuffer(1, **place).device == one
    assert cm.get_pool(1).allocate(1, stream=0).stream == one.default_stream
    assert cm.Device() == cm.Device(0)  # none of that changed the thread's context
    one.make_current()
    for made in (cm.DeviceBuffer(1), cm.Stream(), cm.Event(), cm.MemPool(), cm.get_pool()):
        assert made.device == one
    assert cm.DeviceBuffer.zeros(1, device=0).to_host() == 0
    assert cm.Device() == one
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(cm.Device).result() == cm.Device(0)


@scenario
def each_device_has_its_own_default_pool_and_memory():
    free = [cm.Device(n).memory_info()[0] for n in range(2)]
    pool = cm.MemPool(1)
    cm.set_pool(pool)
    assert cm.get_pool(0) is not pool is cm.get_pool(1)
    with cm.DeviceBuffer(64 * MIB, device=1):
        assert [cm.Device(n).memory_info()[0] for n in range(2)] == [free[0], free[1] - 64 * MIB]


@scenario
def mixing_devices_raises():
    stream, pool, buf = cm.Stream(1), cm.MemPool(0), cm.DeviceBuffer(8, device=0)
    for mix in (
        lambda: cm.DeviceBuffer(1, stream=stream, device=0),
        lambda: cm.DeviceBuffer(1, stream=stream.handle, device=0),
        lambda: cm.DeviceBuffer(1, pool=pool, device=1),
        lambda: pool.allocate(1, stream),
        lambda: buf.zero(stream),
        lambda: buf.to_host(stream=stream),
        lambda: cm.asbuffer(buf, stream=stream),
        lambda: cm.Event(0).record(stream),
        lambda: cm.Stream.borrow(stream.handle, device=0),
    ):
        with pytest.raises(ValueError, match="device"):
            mix()
    assert pool.stats().total_allocations == 0


@scenario
def a_spare_stream_stays_on_its_device():
    with cm.Stream(1) as stream:
        handle = stream.handle
    assert cm.Stream(0).handle != handle == cm.Stream(1).handle


@scenario
def a_stream_waits_for_another_devices():
    first, second = cm.Stream(0), cm.Stream(1)
    with cm.testing.hold(first):
        second.wait(first)
        assert not any(second.query() for _ in range(10))
    second.synchronize()


@scenario
def copies_between_devices_keep_their_order():
    data = random_bytes(3 * MIB)
    for backing in ("pages", "slabs"):
        busy, pools = cm.Stream(0), [cm.MemPool(n, backing=backing) for n in range(2)]
        source, target = pools[0].allocate(data.size, busy), pools[1].allocate(data.size)
        back = pools[0].allocate(data.size)
        with cm.testing.hold(busy):
            source.copy_from_async(cm.PinnedHostBuffer.from_host(data))
            target.copy_from_async(source)
            target.copy_to_async(back)
            del source, target
            for pool in pools:
                pool.max_size = pool.stats().reserved_current
            pools[0].allocate(data.size, busy).zero()
            pools[1].allocate(data.size, cm.Stream(1)).zero()
        assert np.array_equal(back.to_host(), data)


def peer_can_write(buf):
    """Whether work on device 1 can write both ends of a buffer of device 0."""
    stream = cm.Stream(1)
    cm.Device(0).synchronize()
    cm.Device(1).make_current()
    statuses = [
        rawcuda._load().status("cuMemsetD8Async", address, 1, 1, stream.handle)
        for address in (buf.ptr, buf.ptr + buf.nbytes - 1)
    ]
    stream.synchronize()
    cm.Device(0).make_current()
    cm.testing.races()
    return statuses == [0, 0]


@scenario
def access_covers_present_and_future_memory_and_outlasts_sleep():
    pool, peer = cm.MemPool(0), cm.Location.device(1)
    buffers = [pool.allocate(4 * MIB) for _ in range(8)]
    del buffers[::2]
    buffers.append(pool.allocate(8 * MIB))
    assert (pool.access(0), pool.access(peer)) == (cm.Access.READ_WRITE, cm.Access.NONE)
    assert not any(map(peer_can_write, buffers))
    pool.set_access(peer, "read_write")
    buffers += [pool.allocate(8 * MIB), pool.allocate(32 * MIB)]
    assert pool.access(cm.Device(1)) is cm.Access.READ_WRITE
    assert all(map(peer_can_write, buffers))
    pool.sleep(keep=False)
    pool.wake()
    assert all(map(peer_can_write, buffers))
    for access in (cm.Access.READ, cm.Access.NONE):
        pool.set_access(1, access)
        assert pool.access(1) is access
        assert not any(map(peer_can_write, [*buffers, pool.allocate(64 * MIB)]))


@scenario
def access_is_taken_away_only_after_the_peers_queued_work():
    for pool in (cm.MemPool(0), cm.DriverMemPool(0)):
        buf, peer = pool.allocate(MIB), cm.Stream(1)
        pool.set_access(1, "read_write")
        cm.Device(0).synchronize()
        cm.Device(1).make_current()
        with held_briefly(peer) as released:
            rawcuda._load().memset(buf.ptr, 1, 4, peer.handle)
            pool.set_access(1, "none")
            assert released.is_set()
        assert buf[:4].to_host().tolist() == [1] * 4


@scenario
def access_to_slabs_is_all_or_nothing():
    from cuda.bindings.driver import CUmemAccess_flags

    pool = cm.MemPool(0, backing="slabs")
    buf = pool.allocate(MIB)
    assert not peer_can_write(buf)
    with pytest.raises(cm.NotSupportedError):
        pool.set_access(1, "read")
    for _ in range(2):
        pool.set_access(1, CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    assert peer_can_write(buf)
    with pytest.raises(cm.NotSupportedError):
        pool.set_access(1, "none")


@scenario
def bad_grants_change_nothing():
    pool = cm.MemPool(0)
    for location, access in ((0, "none"), (2, "read"), (1, "write"), (1, 2), (None, "read")):
        with pytest.raises((TypeError, ValueError)):
            pool.set_access(location, access)
    with pool.allocate(1), cm.testing.fail("cuMemSetAccess"), pytest.raises(cm.CudaError):
        pool.set_access(1, "read")
    assert (pool.access(0), pool.access(1)) == (cm.Access.READ_WRITE, cm.Access.NONE)


@scenario
def another_devices_stream_can_be_recorded():
    pool, peer = cm.MemPool(0, max_size=8 * MIB), cm.Stream(1)
    pool.set_access(1, "read_write")
    with cm.testing.hold(peer):
        with pool.allocate(8 * MIB) as buf:
            cm.Device(1).make_current()
            rawcuda._load().memset(buf.ptr, 1, 4, peer.handle)
            buf.record_stream(peer)
        buf = pool.allocate(8 * MIB)
        buf[:4].memset(2)
    peer.synchronize()
    assert buf[:4].to_host().tolist() == [2] * 4


@scenario
def a_library_that_asks_for_no_peer_access_has_it():
    made = client("cupy").allocate(8 * MIB, device=0)
    assert (cm.get_pool(0).access(1), is_open(1)) == (cm.Access.READ_WRITE, False)
    assert peer_can_write(cm.DeviceBuffer.from_ptr(made.ptr, 8 * MIB))


@scenario
def exported_memory_is_open_to_peers_unless_the_user_chose():
    for chosen, expected in [(None, True), ("read", False), ("none", False)]:
        pool = cm.MemPool(0)
        if chosen:
            pool.set_access(1, chosen)
        buf = pool.allocate(8 * MIB)
        assert buf.__cuda_array_interface__ and peer_can_write(buf) == expected


@scenario
def a_peers_work_on_exported_memory_is_waited_for():
    cuda, pool = rawcuda._load(), cm.MemPool(0)
    buf = cm.DeviceBuffer.zeros(8 * MIB, pool=pool)
    address = buf.__cuda_array_interface__["data"][0]
    buf.stream.synchronize()
    cuda.call("cuCtxSetCurrent", cuda.create("cuDevicePrimaryCtxRetain", 1))
    cuda.memset(address, 1, 4, theirs := cuda.create_stream())
    assert buf[:4].to_host().tolist() == [1] * 4
    cuda.memset(address, 2, 4, theirs)
    del buf
    assert not cm.DeviceBuffer.zeros(8 * MIB, pool=pool).to_host().any()
    cuda.synchronize(theirs)


@scenario
def a_strided_array_may_be_on_another_device():
    for select in (np.transpose, np.flip):
        for dlpack in (False, True):
            twins = Twins((20, 30), "int32", select, dlpack=dlpack, device=1)
            for suffix in ("", "_async"):
                twins.check_reading("copy_from" + suffix, stream=cm.Stream(0))
                twins.check_writing("copy_to" + suffix, stream=cm.Stream(0))
    ours, theirs = cm.Stream(0), cm.Stream(1)
    buf = cm.DeviceBuffer.zeros((20, 30), "int32", stream=ours)
    buf.copy_from(twins.array, theirs)
    assert_same(buf.to_host(), twins.view)
    with cm.testing.hold(theirs):
        twins.memory.zero(theirs)
        buf.copy_to_async(twins.array)
        assert is_stuck(ours)
    assert_same(twins.memory.to_host(), twins.whole)
    with pytest.raises(cm.NotSupportedError, match="another device"), cm.Graph.capture(ours):
        buf.copy_from_async(twins.array)
