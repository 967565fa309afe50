"""Releases that wait do not pile up, and cost time in proportion to their number."""

import weakref
from concurrent.futures import wait

import numpy as np
import pytest
from support import KIB, MIB, run_script
from support.buffers import whole_pages
from support.driver_table import MOMENT
from support.peer import eventually

import cudamem as cm


def registered(nbytes, alive):
    array = whole_pages(nbytes)
    alive.add(token := object())
    weakref.finalize(array, alive.discard, token)
    return cm.PinnedHostBuffer.register(array)


class TestBacklog:
    def test_dropped_arrays_are_unpinned_on_an_idle_device(self):
        alive = set()
        pins = [registered(4 * MIB, alive) for _ in range(200)]
        assert len(alive) == 200
        del pins
        assert len(alive) * 4 * MIB <= 64 * MIB

    @pytest.mark.sim
    @pytest.mark.parametrize(
        "make",
        [cm.ManagedBuffer, lambda nbytes: cm.PinnedHostBuffer(nbytes, write_combined=True)],
        ids=["managed", "write-combined"],
    )
    def test_so_is_other_memory_that_needs_an_idle_device(self, make):
        def frees():
            return sum(cm.testing.calls().get(name, 0) for name in ("cuMemFree", "cuMemFreeHost"))

        buffers, before = [make(4 * MIB) for _ in range(40)], frees()
        del buffers
        assert frees() - before >= 32

    def test_dropping_does_not_wait_for_a_busy_device(self, own):
        alive = set()
        pins = [registered(4 * MIB, alive) for _ in range(20)]
        with cm.testing.hold(own.stream()):
            del pins
            assert len(alive) == 20
        cm.Device().synchronize()
        assert not alive

    def test_nor_for_one_that_cannot_be_asked(self, cuda, own):
        alive, stream = set(), own.stream()
        pins = [registered(4 * MIB, alive) for _ in range(20)]
        with cuda.capture(own.stream()) as graph:  # from now on, an event could ruin a capture
            pass
        graph.destroy()
        with cm.testing.hold(stream):
            del pins
            assert len(alive) == 20

    @pytest.mark.sim
    def test_nor_for_a_device_that_only_another_library_has_opened(self):
        run_script(
            """
            from support import rawcuda
            from support.buffers import whole_pages
            pins = [cm.PinnedHostBuffer.register(whole_pages(4 << 20)) for _ in range(20)]
            rawcuda.driver().create("cuDevicePrimaryCtxRetain", 1)
            del pins
            assert "cuMemHostUnregister" not in cm.testing.calls()
            """,
            CUDAMEM_SIM_DEVICES=2,
        )

    @pytest.mark.sim
    def test_a_loop_beside_a_busy_stream_waits_at_256_mib(self, others):
        alive = set()

        def loop():
            most = 0
            for _ in range(200):
                registered(4 * MIB, alive)
                most = max(most, len(alive))
            return most

        with cm.testing.hold(cm.Stream()):
            looping = others.submit(loop)
            eventually(lambda: len(alive) >= 63)
            assert not wait([looping], 10 * MOMENT).done
        assert looping.result() == 64


POLLING_CALLS = {
    "drop": lambda pin, stream, buf: None,
    "close": lambda pin, stream, buf: pin.close(),
    "Stream.synchronize": lambda pin, stream, buf: stream.synchronize(),
    "Stream.query": lambda pin, stream, buf: stream.query(),
    "Event.synchronize": lambda pin, stream, buf: stream.record().synchronize(),
    "to_host": lambda pin, stream, buf: buf.to_host(),
    "stats": lambda pin, stream, buf: cm.get_pool().stats(),
}


def in_use(make):
    def made(busy):
        (buf := make(busy)).record_stream(busy)
        return buf

    return made


KINDS = {
    "registered": lambda busy: cm.PinnedHostBuffer.register(whole_pages(4 * KIB)),
    "registered, in use": in_use(lambda busy: cm.PinnedHostBuffer.register(whole_pages(4 * KIB))),
    "managed": lambda busy: cm.ManagedBuffer(8),
    "unpooled": lambda busy: cm.DeviceBuffer.unpooled(8, stream=busy),
    "borrowed": in_use(lambda busy: cm.DeviceBuffer.from_ptr(0, 0, owner=np.zeros(1))),
    "driver pool": in_use(lambda busy: cm.DriverMemPool.default().allocate(8)),
}


@pytest.mark.sim
@pytest.mark.parametrize("call", POLLING_CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_work_beside_a_busy_stream_is_linear(kind, call):
    busy, stream = cm.Stream(), cm.Stream()
    buf = cm.DeviceBuffer.zeros(8, stream=stream)

    def driver_calls(count):
        buffers = [KINDS[kind](busy) for _ in range(count)]
        with cm.testing.hold(busy):
            before = sum(cm.testing.calls().values())
            while buffers:
                POLLING_CALLS[call](buffers.pop(), stream, buf)
            after = sum(cm.testing.calls().values())
        cm.Device().synchronize()
        return after - before

    # Ten times the buffers would take a hundred times the calls, were each poll to ask about all.
    assert driver_calls(600) <= 25 * max(driver_calls(60), 60)
