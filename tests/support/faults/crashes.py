"""Device errors that strike while others wait. Each function needs a fresh process."""

import asyncio
import itertools
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudamem as cm
from support import MIB
from support.faults.kit import NOISE, ROWS, SCENARIOS, SMALL, same
from support.faults.sweep import settle, work_once

LARGE = NOISE[: 33 * MIB]


def recover():
    cm.Device(0).reset()
    for name in ("a_large_copy_from_async", "a_large_copy_to", "callbacks", "a_loader", "graphs"):
        work_once(SCENARIOS[name])
    settle()


def waiters_on(stream):
    """Calls that cannot return until `stream` has run."""
    buf, pin = cm.DeviceBuffer(len(LARGE), stream=stream), cm.PinnedHostBuffer(len(LARGE))
    pool = cm.MemPool(max_size=32 * MIB)
    saved = cm.DeviceBuffer(len(LARGE), stream=stream)  # since other threads write to `buf`
    np.save("large.npy", LARGE)
    yield
    saved.zero()
    buf.copy_from_async(LARGE)
    buf.copy_to_async(pin)
    buf.copy_to_async(np.empty_like(LARGE))
    pool.allocate(24 * MIB, stream).zero()
    event = stream.record()
    yield [
        *(stream.synchronize, event.synchronize, cm.Device(0).synchronize, pin.numpy, buf.to_host),
        *(stream.on_done(int).result, stream.launch_host_function(int).result, buf.ipc_handle),
        lambda: buf.copy_from(LARGE),
        lambda: cm.load("large.npy", out=buf),
        lambda: cm.save("saved.npy", saved),
        lambda: cm.save_async("saved.npy", saved).result(),
        lambda: pool.allocate(24 * MIB, backing="slabs"),
        lambda: asyncio.run(asyncio.wait_for(stream, 30)),
        lambda: asyncio.run(asyncio.wait_for(event, 30)),
        lambda: [batch.to_host() for batch in cm.data.Loader(ROWS, 1, stream=stream)],
        lambda: [
            batch.to_host() for batch in cm.data.prefetch(itertools.repeat(ROWS), stream=stream)
        ],
    ]


def wake_every_waiter():
    stream = cm.Stream()
    steps = waiters_on(stream)
    next(steps)
    with cm.testing.hold(stream, timeout=40), ThreadPoolExecutor(32) as threads:
        waiting = [threads.submit(wait) for wait in next(steps)]
        time.sleep(0.2)  # one that is late must fail just the same
        assert not [future.exception() for future in waiting if future.done()]
        cm.testing.crash(0)
        errors = [repr(future.exception(20)) for future in waiting]
    assert not (wrong := [each for each in enumerate(errors) if "ILLEGAL" not in each[1]]), wrong


def with_waiters():
    warnings.simplefilter("ignore", RuntimeWarning)
    wake_every_waiter()
    recover()


def in_a_capture():
    stream = cm.Stream()
    with pytest.raises(cm.CudaError, match="ILLEGAL_ADDRESS"), cm.Graph.capture(stream):
        cm.DeviceBuffer.zeros(8, stream=stream)
        cm.testing.crash(0)
    with pytest.raises(cm.CudaError, match="ILLEGAL_ADDRESS"):
        cm.Device(0).synchronize()
    recover()


def beside_another_device():
    """Staging buffers are shared, and what the failed device left in them stops nobody."""
    warnings.simplefilter("ignore", RuntimeWarning)
    doomed = [cm.DeviceBuffer(len(LARGE), stream=cm.Stream(0)) for _ in range(4)]
    for buf in doomed:
        buf.copy_from_async(LARGE)
        buf[:MIB].copy_from_async(LARGE[:MIB])
    with cm.testing.fail("cuMemcpyHtoDAsync", 2, sticky=True), pytest.raises(cm.CudaError):
        cm.DeviceBuffer.from_host(LARGE, device=0)
    for _ in ("before the reset", "after it"):
        for make, data in itertools.product(
            (cm.DeviceBuffer.from_host, cm.DeviceBuffer.from_host_async), (SMALL, LARGE[::-1])
        ):
            same(make(data, device=1), data)
        cm.Device(0).reset()
    del doomed, buf
    recover()
