"""Device: what it reports, and how cudamem treats contexts that are not its own."""

import ctypes
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as bindings
from support import FREE_THREADED, MIB, random_bytes, rawcuda
from support.driver import OtherContext

import cudamem as cm

without_an_owner = pytest.mark.skipif(FREE_THREADED, reason="a borrowed context needs an owner")


def current_context():
    return rawcuda._load().get("cuCtxGetCurrent")


@pytest.fixture(scope="module")
def other():
    return OtherContext(rawcuda.driver())


class TestFacts:
    def test_counts_and_versions_are_the_drivers(self, cuda):
        assert cm.is_available()
        assert cm.device_count() == cuda.get("cuDeviceGetCount", kind=ctypes.c_int)
        assert cm.driver_version() == cuda.get("cuDriverGetVersion", kind=ctypes.c_int) >= 12000

    def test_identity_is_the_drivers(self, cuda):
        device = cm.Device(0)
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        cuda.call("cuDeviceGetName", name, 256, 0)
        cuda.call("cuDeviceGetUuid", uuid, 0)
        assert device.name == name.value.decode()
        assert device.uuid.replace("-", "") == uuid.raw.hex()
        assert [len(part) for part in device.uuid.split("-")] == [8, 4, 4, 4, 12]
        assert device.context == device.handle == cuda.context
        assert device.name in repr(device)

    def test_sizes_are_the_drivers(self, cuda):
        device = cm.Device(0)
        free, total = device.memory_info()
        assert device.total_memory == cuda.create("cuDeviceTotalMem", 0)
        assert total == cuda.mem_info()[1]
        assert abs(free - cuda.mem_info()[0]) <= 16 * MIB
        assert device.l2_cache_size == device.attribute(38) > 0
        assert device.compute_capability == (device.attribute(75), device.attribute(76))


class TestNaming:
    def test_every_way_to_name_a_device_agrees(self, cuda):
        devices = [
            cm.Device(),
            cm.Device(0),
            cm.Device(np.int64(0)),
            cm.Device(cm.Device(0)),
            cm.Device.borrow(cuda.context),
            cm.Device.borrow(bindings.CUcontext(cuda.context)),
            pickle.loads(pickle.dumps(cm.Device(0))),
            cm.Stream().device,
            cm.Event().device,
            cm.get_pool().device,
            cm.DeviceBuffer(1).device,
        ]
        assert set(devices) == {cm.Device(0)}
        assert cm.Device(0) != "0"

    def test_cuda_pythons_device_handle_is_an_ordinal(self):
        assert cm.Device(bindings.CUdevice(0)) == cm.Device(0)

    @pytest.mark.parametrize("make", [cm.Device, cm.Stream, cm.Event, cm.MemPool, cm.get_pool])
    def test_an_ordinal_out_of_range_does_not_wrap_around(self, make):
        for ordinal in (-1, cm.device_count(), 2**32, -(2**32), 2**64):
            with pytest.raises(ValueError, match=f"no device {ordinal}"):
                make(ordinal)

    @pytest.mark.parametrize("ordinal", ["0", 0.0, [0]])
    def test_an_ordinal_of_the_wrong_type(self, ordinal):
        with pytest.raises(TypeError, match="device"):
            cm.Device(ordinal)

    @pytest.mark.parametrize("handle", [0, 1, -1, 2**64, None, "0x1000", True])
    def test_borrowing_what_cannot_be_a_context(self, handle):
        with pytest.raises((TypeError, ValueError), match="handle|context"):
            cm.Device.borrow(handle)


class TestClosing:
    def test_leaves_other_wrappers_and_their_memory_alone(self):
        with cm.Device(0) as device:
            buf = cm.DeviceBuffer.full(3, 5, "int16", device=device)
        device.close()
        buf.device.close()
        assert "closed" in repr(device)
        assert buf.to_host().tolist() == [5, 5, 5]
        assert buf.device.ordinal == 0

    def test_every_later_use_raises(self):
        device = cm.Device(0)
        device.close()
        for name in ("ordinal", "name", "uuid", "context", "total_memory", "default_stream"):
            with pytest.raises(ValueError, match="closed"):
                getattr(device, name)
        kind = cm.Device
        for use in (kind.synchronize, kind.memory_info, kind.make_current, cm.Stream, cm.MemPool):
            with pytest.raises(ValueError, match="closed"):
                use(device)

    def test_a_closed_device_can_still_be_taken_out_of_a_set(self):
        device = cm.Device(0)
        devices = {device}
        device.close()
        devices.remove(device)
        assert not devices


def everyday_work():
    data = random_bytes(9 * MIB)
    with cm.MemPool() as pool, cm.MemPool(backing="slabs") as slabs, cm.Stream() as stream:
        buf = cm.DeviceBuffer.from_host(data, pool=pool, stream=stream)
        twin = slabs.allocate(data.size)
        twin.copy_from(buf)
        stream.record().synchronize()
        pool.sleep()
        pool.wake()
        assert np.array_equal(twin.to_host(pinned=True), data)
        assert cm.Device().memory_info()[0] > 0
        del buf, twin


class TestContexts:
    def test_synchronize_waits_for_every_stream(self):
        streams = [cm.Stream(), cm.Stream(blocking=True)]
        buffers = [cm.DeviceBuffer.zeros(MIB, stream=stream) for stream in streams]
        cm.Device().synchronize()
        assert all(buf.stream.query() for buf in buffers)

    def test_a_fresh_thread_needs_no_setup(self):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(current_context).result() == 0
            thread.submit(everyday_work).result()

    def test_a_fresh_thread_frees_a_buffer_and_the_memory_returns(self, pool):
        buffers = [cm.DeviceBuffer.zeros(8 * MIB, pool=pool, stream=cm.Stream())]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(buffers.clear).result()
        assert pool.stats().used_current == 0
        cm.Device().synchronize()
        pool.trim_to(0)
        assert pool.stats().reserved_current == 0

    def test_make_current_is_for_the_calling_thread(self, cuda):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(cm.Device(0).make_current).result()
            assert thread.submit(current_context).result() == cuda.context

    def test_a_callers_context_is_left_as_it_was(self, cuda, other):
        with other.current():
            everyday_work()
            with pytest.raises(cm.OutOfMemoryError):
                cm.MemPool(max_size=MIB).allocate(2 * MIB)
            assert current_context() == other.handle
            assert cm.Device().context == cuda.context
        assert current_context() == cuda.context

    def test_a_stream_of_an_unknown_context_says_what_to_do(self, cuda, other):
        with other.current(), rawcuda.Scope(cuda) as own:
            handle = own.stream()
            with pytest.raises(ValueError, match="Device.borrow"):
                cm.DeviceBuffer(1, stream=handle)

    def test_a_borrowed_context_hosts_streams_events_and_buffers(self, cuda, other, pool):
        device = cm.Device.borrow(other.handle, other)
        assert (device.ordinal, device.context) == (0, other.handle)
        assert device == cm.Device.borrow(other.handle) != cm.Device(0)
        stream = cm.Stream(device)
        assert cuda.get("cuStreamGetCtx", stream.handle) == other.handle
        assert cm.Stream.borrow(stream.handle).device == device
        buf = cm.DeviceBuffer.full(4, 9, "int32", stream=stream, pool=pool)
        stream.record().synchronize()
        assert buf.to_host().tolist() == [9] * 4
        with pytest.raises(ValueError, match="context"):
            cm.Event().record(stream)
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(device)
        assert current_context() == cuda.context

    @pytest.mark.skipif(not FREE_THREADED, reason="with a GIL, the last object's destructor waits")
    def test_without_a_gil_it_needs_an_owner(self, other):
        with pytest.raises(ValueError, match="needs an owner"):
            cm.Device.borrow(other.handle)

    @pytest.mark.parametrize("again", [False, pytest.param(True, marks=without_an_owner)])
    def test_a_borrowed_context_lives_as_long_as_what_was_made_in_it(self, cuda, pool, again):
        owner = OtherContext(cuda)
        alive, earlier = weakref.ref(owner), again and cm.Device.borrow(owner.handle)
        buf = pool.allocate(MIB, cm.Stream(cm.Device.borrow(owner.handle, owner)))
        buf.stream.device.synchronize()  # which rules out a capture that it was never told of
        del owner, earlier
        buf.memset(1)
        assert alive() is not None
        del buf
        assert alive() is None
        assert not cm.DeviceBuffer.zeros(MIB, pool=pool).to_host().any()

    @without_an_owner
    def test_letting_go_of_a_borrowed_context_does_not_destroy_it(self, cuda, other):
        cm.Device.borrow(other.handle).close()
        with other.current():
            assert cuda.status("cuCtxSynchronize") == rawcuda.Status.SUCCESS
