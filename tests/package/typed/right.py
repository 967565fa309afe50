"""A user's script, for the type checker. It is never run."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

import cudamem as cm


def devices() -> None:
    assert_type(cm.is_available(), bool)
    assert_type(cm.device_count() + cm.driver_version() + cm.runtime_version(), int)
    with cm.Device(0) as device:
        assert_type(device.compute_capability, tuple[int, int])
        assert_type(device.attribute(cm.DeviceAttribute.WARP_SIZE), int)
        assert_type(device.properties(), cm.DeviceProperties)
        assert_type(device.flags, cm.DeviceFlags)


async def streams(device: cm.Device) -> None:
    with cm.Stream(device, priority=-1) as stream, cm.Event(timing=True) as start:
        start.record(stream)
        assert_type(start.elapsed_time(stream.record()), float)
        assert_type(stream.on_done(lambda: "done"), Future[str])
        assert_type(stream.capture_status, cm.CaptureStatus)
        cm.Stream.borrow(0).wait(start)
        with stream.scope() as same:
            assert_type(same, cm.Stream)
        await stream
        await start


def buffers(array: NDArray[np.float32], stream: cm.Stream) -> None:
    with cm.DeviceBuffer.from_host(array, stream=stream) as buf:
        assert_type(buf[1:].reshape(-1, 2).view(np.int32), cm.DeviceBuffer)
        assert_type([row.nbytes for row in buf], list[int])
        assert_type(buf.to_host(pinned=True), NDArray[Any])
        buf.fill(1.0, stream)
    pinned = cm.PinnedHostBuffer.zeros((2, 3), "float32", mapped=True)
    cm.DeviceBuffer(array.shape, array.dtype).copy_to_async(pinned, stream=0)
    assert_type(pinned.flags, cm.HostFlags)
    np.asarray(pinned).sum()
    np.from_dlpack(pinned)
    assert_type(cm.from_dlpack(cm.asbuffer(buf)), cm.DeviceBuffer)
    managed = cm.ManagedBuffer.full(4, 1.5)
    assert_type(managed[:2], cm.ManagedBuffer)
    managed.advise(cm.Advice.SET_READ_MOSTLY)
    managed.prefetch(cm.Location.host())
    cm.memcpy(buf.ptr, pinned.ptr, "1KiB", kind=cm.MemcpyKind.DEFAULT)
    cm.memset(buf.ptr, 0, 8)
    assert_type(cm.pointer_info(buf.ptr).memory_type, cm.MemoryType)


def pools() -> None:
    with cm.MemPool(max_size="8GiB", backing="pages") as pool, pool.record(Path("trace.csv")):
        cm.set_pool(pool)
        pool.max_size = "4GiB"
        assert_type(pool.max_size, int | None)
        assert_type(cm.install("cupy", pool=pool), tuple[str, ...])
        try:
            assert_type(pool.allocate(2**20), cm.DeviceBuffer)
        except cm.OutOfMemoryError as error:
            print(error.code, error.name)
        pool.set_access(cm.Location.device(1), cm.Access.READ_WRITE)
    assert_type(cm.get_pool().stats(), cm.PoolStats)
    assert_type(cm.pinned_pool().stats().used_current, int)
    with cm.DriverMemPool() as driver_pool:
        assert_type(driver_pool.handle_type, cm.HandleType | None)
        driver_pool.set_attribute(cm.PoolAttribute.RELEASE_THRESHOLD, "1GiB")


def kernels(buf: cm.DeviceBuffer, stream: cm.Stream) -> None:
    with cm.Module.from_file(Path("scale.ptx")) as module:
        scale = module.function("scale")
        assert_type(scale, cm.Function)
        with cm.Graph.capture(stream, cm.CaptureMode.THREAD_LOCAL) as graph:
            scale.launch(cm.LaunchConfig.covering(buf.size), buf, np.float32(2), stream=stream)
        assert_type(graph, cm.Graph)
        graph.launch()
        assert_type(cm.LaunchConfig((2, 2), 256).grid, tuple[int, int, int])


def sharing(handle: cm.IpcHandle, event: cm.Event) -> None:
    assert_type(handle.open().ipc_handle(), cm.IpcHandle)
    assert_type(event.ipc_handle(), cm.EventIpcHandle)
    with cm.ExternalMemory.from_fd(3, "1MiB") as memory:
        assert_type(memory.map(0, (16, 16), np.uint32), cm.DeviceBuffer)


def data(buf: cm.DeviceBuffer) -> None:
    cm.save("model.safetensors", {"weight": buf}, metadata={"step": "1"})
    cm.load(Path("model.safetensors"), names=["weight"], output="torch")
    sources = {"x": cm.data.Rows("x.npy"), "y": cm.data.Tokens("y.bin", 1024, dtype="uint16")}
    with cm.data.Loader(sources, 32, shuffle=True) as loader:
        assert_type(loader, cm.data.Loader)
        loader.load_state_dict(loader.state_dict())
        print(len(loader), next(iter(loader)))
    for batch in cm.data.prefetch([np.zeros(4)], depth=3):
        print(batch)


def testing(stream: cm.Stream) -> None:
    with cm.testing.hold(stream), cm.testing.fail("cuMemCreate", error=cm.OutOfMemoryError):
        assert_type(cm.testing.calls(), dict[str, int])
    assert_type(cm.testing.races(), list[str])
