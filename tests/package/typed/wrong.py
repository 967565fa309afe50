"""Mistakes that a type checker must catch. Strict mypy rejects an `ignore` that hides nothing."""

import cudamem as cm


def mistakes(buf: cm.DeviceBuffer, stream: cm.Stream, kernel: cm.Function) -> None:
    print(cm.DeviceBufer)  # type: ignore[attr-defined]
    cm.DeviceBuffer(1.5)  # type: ignore[arg-type]
    cm.DeviceBuffer(8, "uint8", stream)  # type: ignore[call-arg]
    cm.DeviceBuffer(8, stream="default")  # type: ignore[arg-type]
    cm.DeviceBuffer(8, pool=stream)  # type: ignore[arg-type]
    cm.ManagedBuffer(8, pool=cm.get_pool())  # type: ignore[call-arg]
    cm.PinnedHostBuffer(8).to_host()  # type: ignore[attr-defined]
    buf.nbytes = 0  # type: ignore[misc]
    buf[0, 1]  # type: ignore[index]
    buf.pool.trim_to(0)  # type: ignore[union-attr]
    cm.MemPool(backing="heap")  # type: ignore[arg-type]
    cm.get_pool().stats().used_current = 0  # type: ignore[misc]
    stream.on_done(lambda status: None)  # type: ignore[arg-type, misc]
    stream.record().elapsed_time(stream)  # type: ignore[arg-type]
    kernel.launch((1, 256), buf)  # type: ignore[arg-type]
    cm.Module("scale.ptx")  # type: ignore[arg-type]
    cm.data.Loader("x.npy")  # type: ignore[call-arg]
    cm.load("x.npy", output="pytorch")  # type: ignore[arg-type]
