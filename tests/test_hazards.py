"""Rare meetings of streams, captures, threads and the collector."""

import gc
import threading

import numpy as np
import pytest
from support import MIB, rawcuda, run_script

import cudamem as cm
from cudamem.adapters.client import LASTING_STREAMS, client


class Foreign:
    """Another library's view of a buffer."""

    def __init__(self, buf):
        self.__dlpack__, self.__dlpack_device__ = buf.__dlpack__, buf.__dlpack_device__


class TestTheCollector:
    @pytest.mark.parametrize("how", ["record_stream", "dlpack"])
    def test_a_buffer_in_a_cycle_remembers_its_streams(self, pool, how):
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

    def test_a_debug_pool_in_a_cycle_still_checks_guards(self, cuda):
        box = [cm.MemPool(debug=True)]
        box += [box[0].allocate(8), box]
        cuda.memset(box[1].ptr + 8, 0, 1, rawcuda.LEGACY_STREAM)
        del box
        with pytest.warns(RuntimeWarning, match="past the end"):
            gc.collect()
            cm.Device().synchronize()

    def test_a_long_chain_of_owners_is_dropped(self):
        script = """
            buf = cm.DeviceBuffer(8)
            for _ in range(100_000):
                buf = cm.DeviceBuffer.from_ptr(buf.ptr, 8, owner=buf)
            del buf
            cm.Device().synchronize()
            print(cm.get_pool().stats().allocations)
        """
        assert run_script(script) == "0\n"


class TestCaptures:
    def test_a_fork_may_be_dropped_inside(self, cuda):
        stream = cm.Stream()
        first, second = (cm.DeviceBuffer(8, stream=stream) for _ in range(2))
        with cuda.capture(stream.handle) as graph:
            for byte in (1, 2):  # the second fork would get the first one's handle
                with stream.fork() as fork:
                    first.memset(byte, fork)
            second.copy_from_async(first)
        graph.launch(stream.handle)
        assert second.to_host().tolist() == [2] * 8
        graph.destroy()

    @pytest.mark.parametrize("how", ["interface", "dlpack"])
    def test_an_export_ties_the_memory_to_the_graph(self, cuda, pool, how):
        stream = cm.Stream()
        buf = pool.allocate(2 * MIB, stream)
        address = buf.ptr
        with cuda.capture(stream.handle) as graph:
            assert (
                buf.__dlpack__(stream=stream) if how == "dlpack" else buf.__cuda_array_interface__
            )
            cuda.memset(address, 1, MIB, stream.handle)
        del buf
        cm.Device().synchronize()
        assert pool.allocate(2 * MIB, stream).ptr != address
        graph.destroy()

    def test_borrowing_leaves_a_blocking_streams_capture_alone(self, cuda):
        stream, buf = cm.Stream(blocking=True), cm.DeviceBuffer.zeros(8)
        cm.Device().synchronize()
        with cuda.capture(stream.handle) as graph:
            cm.DeviceBuffer.from_ptr(buf.ptr, 8).memset(3, stream)
        graph.launch(stream.handle)
        assert buf.to_host().tolist() == [3] * 8
        graph.destroy()

    @pytest.mark.sim
    def test_a_registration_outlasts_the_graph_that_uses_it(self, cuda):
        stream, array = cm.Stream(), np.zeros(MIB, np.uint8)
        buf = cm.DeviceBuffer(MIB, stream=stream)
        before = cm.testing.handles()["registrations"]
        cm.PinnedHostBuffer.register(array)
        with cuda.capture(stream.handle) as graph:
            buf.copy_from_async(array)
        cm.Device().synchronize()
        assert cm.testing.handles()["registrations"] == before + 1
        graph.destroy()
        cm.Device().synchronize()
        assert cm.testing.handles()["registrations"] == before


class TestClosing:
    def test_a_registration_keeps_its_array_in_order(self):
        first, second, array = cm.Stream(), cm.Stream(), np.zeros(MIB, np.uint8)
        source, target = cm.DeviceBuffer.full(MIB, 7, "uint8"), cm.DeviceBuffer(MIB)
        with cm.testing.hold(first):
            with cm.PinnedHostBuffer.register(array) as pin:
                source.copy_to_async(pin, first)
            target.copy_from_async(array, second)
        assert (target.to_host() == 7).all()

    def test_a_view_keeps_its_own_stream(self):
        buf, stream = cm.DeviceBuffer(8), cm.Stream()
        buf.__dlpack__(stream=stream.handle)
        view = cm.asbuffer(buf, stream=stream)[4:]
        stream.close()
        view.memset(5)
        assert view.to_host().tolist() == [5] * 4

    def test_during_a_copy_from_a_foreign_array(self):
        buf, source = cm.DeviceBuffer(8, stream=cm.Stream()), Foreign(cm.DeviceBuffer.zeros(8))
        source.__dlpack_device__ = lambda: buf.close() or (2, 0)
        with pytest.raises(ValueError, match="closed"):
            buf.copy_from(source)

    def test_during_detach(self, cuda):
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

    def test_a_pool_that_was_never_made_has_no_report(self):
        with pytest.raises(ValueError, match="closed"):
            cm.MemPool.__new__(cm.MemPool).report()


@pytest.mark.sim
class TestNothingPilesUp:
    def test_streams_that_took_a_buffer(self):
        buf, before = cm.DeviceBuffer.zeros(8), cm.testing.handles()["streams"]
        for _ in range(200):
            with cm.Stream() as stream:
                buf.__dlpack__(stream=stream)
        assert cm.testing.handles()["streams"] < before + 20

    def test_streams_that_read_a_buffer(self):
        buf, before = cm.DeviceBuffer.zeros(8), cm.testing.handles()["events"]
        pin = cm.PinnedHostBuffer(8)
        for _ in range(500):
            with cm.Stream() as stream:
                buf.copy_to_async(pin, stream)
                stream.record().synchronize()
        assert cm.testing.handles()["events"] < before + 100


@pytest.mark.sim
class TestTwoDevices:
    def test_sleep_waits_for_copies_from_other_devices(self):
        script = """
            pool, far = cm.MemPool(0), cm.Stream(1)
            buf, source = pool.allocate(8), cm.DeviceBuffer.full(8, 7, "uint8", stream=far)
            buf.copy_from_async(source, stream=far)
            pool.sleep()
            pool.wake()
            print(buf.to_host()[0], cm.testing.races())
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "7 []\n"


class TestClients:
    @pytest.fixture
    def lender(self, pool):
        made = client("hazards", LASTING_STREAMS)
        made.use(pool)
        yield made
        made.use(None)

    def test_one_graphs_output_stays_for_the_next_graph(self, cuda, own, pool, lender):
        stream, result = own.stream(), own.memory(8)
        with cuda.capture(stream) as first:
            output = lender.allocate(2 * MIB, stream)
            cuda.memset(output.ptr, 1, 8, stream)
        first.launch(stream)
        cuda.synchronize()
        with cuda.capture(stream) as second:
            lender.allocate(8, stream)
            cuda.copy(result, output.ptr, 8, stream)
            output.free()
        first.destroy()
        cm.Device().synchronize()
        sentinels = [cm.DeviceBuffer.zeros(2 * MIB, pool=pool) for _ in range(3)]
        sentinels[-1].stream.synchronize()
        second.launch(stream)
        assert cuda.download(result, 8, stream) == bytes([1] * 8)
        second.destroy()

    def test_other_streams_reuse_their_memory_during_a_capture(self, cuda, own, pool, lender):
        capturing, other = own.stream(), own.stream()
        with cuda.capture(capturing) as graph:
            lender.allocate(8, capturing)
            for _ in range(20):
                lender.allocate(8 * MIB, other)
        graph.destroy()
        assert pool.stats().reserved_high <= 16 * MIB

    @pytest.mark.sim
    def test_a_block_may_outlive_the_stream_that_it_was_made_on(self, cuda, own, lender):
        stream = cuda.create_stream()
        block = lender.allocate(MIB, stream)
        block.record_stream(own.stream())
        cuda.destroy_stream(stream)
        block.free()
        assert cm.testing.races() == []

    @pytest.mark.sim
    def test_recording_another_devices_stream_does_not_misplace_it(self):
        script = """
            from support import rawcuda
            from cudamem.adapters.client import client
            lender, cuda = client("hazards"), rawcuda.driver()
            near = lender.allocate(8, 0, 0)
            cm.Device(1).make_current()
            busy, other = cuda.create_stream(), cuda.create_stream()
            near.record_stream(busy)
            block = lender.allocate(2**21, busy, 1)
            address = block.ptr
            with cuda.hold(busy):
                block.free()
                print(lender.allocate(2**21, other, 1).ptr == address)
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "False\n"
