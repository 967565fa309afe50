"""Scenarios for devices, streams, buffers and copies."""

import asyncio
import copy
import functools
import pickle

import numpy as np

import cudamem as cm
from support import KIB, MIB, rawcuda
from support.buffers import Foreign, whole_pages
from support.faults.kit import (
    MEDIUM,
    NOISE,
    SCENARIOS,
    SMALL,
    look_at,
    same,
    scenario,
)
from support.strided import Twins


@scenario
def devices(kit):
    assert cm.device_count() == 2 and cm.driver_version() >= 12000
    cm.is_available()
    with cm.Device.borrow(cm.Device(0).context) as device:
        look_at(device)
        device.set_flags(device.flags)
        device.make_current()
        assert device.attribute("warp_size") == 32
        assert 0 < device.memory_info()[0] < device.total_memory
        device.synchronize()
        device.close()


@scenario
def device_properties(kit):
    assert cm.Device().properties().name == cm.Device().name


@functools.cache
def another_context():
    rawcuda.driver().create("cuCtxCreate", 0, 0)
    return rawcuda.driver().create("cuCtxPopCurrent")


@scenario
def a_borrowed_context(kit):
    cuda = rawcuda.driver()
    context = another_context()
    yield
    device = cm.Device.borrow(context, owner=cuda)
    same(cm.DeviceBuffer.from_host(SMALL, stream=cm.Stream(device)), SMALL)


@scenario
def a_reset(kit):
    cm.DeviceBuffer.zeros(8, device=1)
    yield
    cm.Device(1).reset()
    same(cm.DeviceBuffer.full(2, 7, device=1), [7, 7])


@scenario
def streams(kit):
    with cm.Stream(priority=-1, blocking=True) as stream, stream.scope():
        look_at(stream)
        stream.wait(kit.first)
        with stream.fork() as fork:
            stream.wait(fork.record())
        cm.Stream.borrow(stream.handle, stream).query()
        stream.synchronize()
    assert kit.first.query()
    stream.close()


@scenario
def foreign_streams(kit):
    for stream in (kit.second.handle, 2):
        copied = kit.buf.copy(stream=stream)
        kit.buf.record_stream(stream)
        same(copied.to_host(stream=stream), SMALL)
        copied.close(stream)


@scenario
def events(kit):
    start, end = cm.Event(timing=True), cm.Event(timing=True, blocking=True)
    start.record(kit.first)
    kit.second.record(end)
    cm.Event.borrow(end.handle, end).synchronize()
    assert end.query()
    start.elapsed_time(end)
    look_at(end)
    end.close()


@scenario
def callbacks(kit):
    futures = kit.first.on_done(lambda: 1), kit.first.launch_host_function(lambda: 2)
    assert [future.result(20) for future in futures] == [1, 2]


@scenario
def awaiting(kit):
    async def both():
        event = kit.first.record()
        waiting = asyncio.ensure_future(event)
        await asyncio.sleep(0)
        try:
            event.record(kit.second)
            await kit.first
        finally:
            await asyncio.wait_for(waiting, 20)

    asyncio.run(asyncio.wait_for(both(), 20))


@scenario
def holding(kit):
    with cm.testing.hold(kit.first):
        kit.buf.zero()
    same(kit.buf, SMALL * 0)


@scenario
def fills(kit):
    buf = cm.DeviceBuffer.zeros(12, "int64", stream=kit.second)
    buf[:4].fill(2**40 + 1, kit.first)
    buf[4:8].view("int16").fill(258)
    buf[8:].memset(255)
    buf[11].zero(0)
    same(buf, [2**40 + 1] * 4 + [258 * (2**48 + 2**32 + 2**16 + 1)] * 4 + [-1] * 3 + [0])
    same(cm.DeviceBuffer.full(3, b"abcde", "S5"), [b"abcde"] * 3)
    look_at(buf)


@scenario
def small_copies(kit):
    out = np.empty_like(SMALL)
    buf = cm.DeviceBuffer.from_host(SMALL[::-1], stream=kit.second)
    buf.copy_to(out, kit.first)
    buf.copy_from(SMALL)
    same(out, SMALL[::-1])
    buf.copy_to_async(out)
    kit.buf.copy_from_async(out[::-1])
    same(kit.buf, SMALL[::-1])


@scenario
def staged_copies(kit):
    buf = cm.DeviceBuffer.from_host_async(MEDIUM, stream=kit.first)
    same(buf.to_host(stream=kit.second), MEDIUM)
    buf.copy_from(MEDIUM.view(">u4").astype("<u4").view("u1"))
    same(buf.to_host().view("<u4"), MEDIUM.view(">u4"))


def large(direction):
    def copy_large(kit):
        # A size at which it wraps around a side buffer, or takes the main one, or has two lanes.
        data, out = NOISE[: 57 * MIB], NOISE[57 * MIB :]
        out[:: 2 * KIB] = 0
        buf = cm.DeviceBuffer(len(data), stream=kit.first)
        if "to" in direction:
            buf[-KIB:].copy_from(data[-KIB:])
        yield
        getattr(buf, direction)(out if "to" in direction else data)
        kit.first.synchronize()
        same(out[-KIB:] if "to" in direction else buf[-KIB:], data[-KIB:])

    SCENARIOS[f"a_large_{direction}"] = copy_large


for _direction in ("copy_from", "copy_to", "copy_from_async", "copy_to_async"):
    large(_direction)


@scenario
def device_copies(kit):
    buf = copy.copy(kit.buf)
    buf[1:].copy_from(buf[:-1], kit.second)
    same(buf[1:], SMALL[:-1])
    same(pickle.loads(pickle.dumps(kit.buf)), SMALL)


@scenario
def two_devices(kit):
    there = cm.DeviceBuffer(len(SMALL), device=1)
    there.copy_from_async(kit.buf)
    same(there, SMALL)


@scenario
def pinned_buffers(kit):
    pin = cm.PinnedHostBuffer.zeros(len(SMALL), mapped=True)
    kit.buf.copy_to_async(pin)
    pin.record_stream(kit.second)
    same(pin.copy().numpy(), SMALL)
    pin.wait()
    same(cm.asbuffer(pin).to_host(pinned=True), SMALL)
    same(np.from_dlpack(pin), SMALL)
    look_at(pin)
    pin.close(kit.second)


@scenario
def pinned_by_the_driver(kit):
    combined = cm.PinnedHostBuffer.from_host(SMALL[::-1], write_combined=True)
    registered = cm.PinnedHostBuffer.register(whole_pages(len(SMALL)), mapped=True)
    kit.buf.copy_from_async(combined)
    kit.buf.copy_to_async(registered, kit.second)
    same(registered, SMALL[::-1])
    del combined, registered
    cm.Device().synchronize()


@scenario
def the_pinned_pool(kit):
    pool = cm.pinned_pool()
    pool.trim_to(0)
    cm.PinnedHostBuffer(8).close()
    look_at(pool)
    pool.trim_to(0)


@scenario
def unpooled_buffers(kit):
    cuda = rawcuda.driver()
    yield
    buf = cm.DeviceBuffer.unpooled(len(SMALL), stream=kit.second)
    buf.copy_from(kit.buf)
    same(cm.DeviceBuffer.from_ptr(buf.ptr, len(SMALL), stream=kit.first), SMALL)
    address = buf.detach()
    try:
        same(adopted := cm.DeviceBuffer.adopt(address, len(SMALL)), SMALL)
    except cm.CudaError:
        if "adopted" not in locals():  # so it is still ours
            cuda.status("cuMemFree", address)
        raise


@scenario
def managed_buffers(kit):
    buf = cm.ManagedBuffer.zeros(len(SMALL), stream=kit.second)
    buf.copy_from(kit.buf)
    buf.advise("set_preferred_location", cm.Location.device(0))
    buf.prefetch(cm.Location.host())
    buf.attach(kit.second)
    buf.wait()
    same(buf.numpy(), SMALL)
    look_at(buf)
    buf.close()
    cm.Device().synchronize()


@scenario
def managed_constructors(kit):
    same(cm.ManagedBuffer.full(2, 7).copy(), [7, 7])
    same(cm.ManagedBuffer.from_host(SMALL).numpy(), SMALL)
    same(cm.ManagedBuffer.from_host_async(SMALL).numpy(), SMALL)


@scenario
def raw_addresses(kit):
    out, buf = np.empty_like(SMALL), cm.DeviceBuffer(len(SMALL), stream=kit.second)
    assert cm.pointer_info(buf.ptr).device.ordinal == 0
    cm.memcpy(buf.ptr, kit.buf.ptr, len(SMALL), stream=kit.second)
    cm.memset(buf.ptr, 9, 1, stream=kit.second)
    cm.memcpy(out.ctypes.data, buf.ptr, len(SMALL), stream=kit.second)
    same(out, [9, *SMALL[1:]])


@scenario
def dlpack(kit):
    same(cm.from_dlpack(kit.buf, stream=kit.second), SMALL)
    assert kit.buf.__dlpack__(stream=kit.second.handle, copy=True)
    same(np.frombuffer(cm.from_dlpack(kit.buf.__dlpack__()).to_host(), "u1"), SMALL)


@scenario
def array_interface(kit):
    buf = kit.buf.copy(kit.second)
    foreign = Foreign.over(buf, stream=buf.__cuda_array_interface__["stream"])
    same(cm.asbuffer(foreign, stream=kit.first), SMALL)
    kit.buf[::1].copy_to(foreign)


@scenario
def strided_gpu_arrays(kit):
    box = Twins((4, 5, 6), "int16", lambda whole: whole[:, :3, :4], stream=kit.first)
    square = Twins((2, 2), "int16", np.transpose)
    yield
    box.check_reading(stream=kit.second)
    box.check_writing("copy_to_async")
    square.memory.copy_from(square.array)
    same(square.memory, square.view)


@scenario
def a_reversed_gpu_array(kit):
    twins = Twins(64, "int16", np.flip)
    yield
    twins.check_writing(stream=kit.second)
