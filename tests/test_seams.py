"""Order and lifetimes where two parts of cudamem meet: graphs, raw calls, files and the rest."""

import weakref

import numpy as np
import pytest
from support import run_script
from support.buffers import held_briefly, is_stuck, new_streams, settle, values

import cudamem as cm

N = 1024


@pytest.mark.parametrize("when", ["inside", "after"])
def test_a_replay_follows_outside_work_on_a_block_that_the_graph_owns(pool, when):
    stream, other = new_streams(2)
    result = cm.PinnedHostBuffer.zeros(N)

    def read_elsewhere(buf):
        buf.memset(7, other)
        buf.copy_to_async(result, other)

    with cm.testing.hold(other):
        with cm.Graph.capture(stream) as graph:
            temporary = cm.DeviceBuffer.zeros(N, stream=stream, pool=pool)
            if when == "inside":
                read_elsewhere(temporary)
            del temporary
            kept = pool.allocate(N, stream)  # the graph is never told of it
        if when == "after":
            read_elsewhere(kept)
        del kept
        graph.launch()
        assert is_stuck(stream)
    assert values(result) == {7}


@pytest.mark.parametrize("name", ["device_ptr", "array"])
def test_pinned_memory_outlives_a_raw_copy_by_any_of_its_addresses(name):
    stream, target = cm.Stream(), cm.DeviceBuffer(N)
    pin = cm.PinnedHostBuffer.from_host(np.full(N, 7, "u1"), mapped=name == "device_ptr")
    address = pin.device_ptr if name == "device_ptr" else pin.numpy().ctypes.data
    with cm.testing.hold(stream):
        cm.memcpy(target.ptr, address, N, stream=stream)
        del pin
        cm.Device().default_stream.synchronize()
        others = [cm.PinnedHostBuffer.zeros(N) for _ in range(8)]
        assert address not in [each.ptr for each in others]
    assert values(target) == {7}


@pytest.mark.parametrize("reader", ["save", "save by name", "loader"])
def test_host_arrays_are_read_after_the_downloads_into_them(reader, tmp_path):
    stream, buf, array = cm.Stream(), cm.DeviceBuffer.full(N, 7, "u1"), np.zeros(N, "u1")
    loader = cm.data.Loader(array, N)
    with held_briefly(stream):
        buf.copy_to_async(array, stream)
        if reader == "loader":
            (read,) = loader
        else:
            cm.save(tmp_path / "saved", array if reader == "save" else {"x": array})
    if reader != "loader":
        read = cm.load(tmp_path / "saved")
    assert values(read["x"] if isinstance(read, dict) else read) == {7}


@pytest.mark.sim
@pytest.mark.parametrize("made", ["DeviceBuffer.zeros", "DeviceBuffer.unpooled", "ManagedBuffer"])
def test_a_graph_refuses_to_replay_on_memory_that_another_device_lost(made):
    script = f"""
        stream, near, far = cm.Stream(0), cm.DeviceBuffer(8, device=0), cm.{made}(8, device=1)
        with cm.Graph.capture(stream) as graph:
            near.copy_from(far, stream)
        with cm.Graph.capture(stream) as local:
            near.memset(3, stream)
        graph.launch()
        stream.synchronize()
        cm.Device(1).reset()
        try:
            graph.launch()
        except cm.CudaError as error:
            print("reset" in str(error))
        local.launch()
        print(near.to_host()[0], cm.testing.races())
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "True\n3 []\n"


def test_what_outlives_cudamems_own_modules_at_exit_goes_quietly():
    run_script("""
        import sys
        from support.kernels import empty_kernel
        stream, buf = cm.Stream(), cm.DeviceBuffer.unpooled(8)
        with cm.Graph.capture(stream) as graph:
            buf.zero(stream)
        pin = cm.PinnedHostBuffer(8, write_combined=True)
        sys.kept = [empty_kernel(), graph, cm.ManagedBuffer(8), pin, list(sys.modules.values())]
    """)


def test_a_subclass_cannot_widen_a_view_by_its_own_idea_of_shape():
    class Image(cm.DeviceBuffer):
        shape = (N, N)

    image = Image(N)
    assert (image[:].nbytes, image[N - 1].nbytes, image.view("u4")[:].nbytes) == (N, 1, N)


def test_a_buffer_that_stands_for_its_dtype_is_not_kept():
    model = cm.DeviceBuffer(4, "f4")
    assert cm.DeviceBuffer(4, model).dtype == "f4"
    model = weakref.ref(model)
    settle()
    assert model() is None


@pytest.mark.parametrize("dtype", ["i4", "f4", "u8"])
def test_a_fill_takes_what_is_an_integer_only_by_index(dtype):
    class Seven:
        def __index__(self):
            return 7

    assert values(cm.DeviceBuffer.full(2, Seven(), dtype)) == {7}


@pytest.mark.sim
def test_a_reset_waits_for_other_devices_that_use_its_memory():
    script = """
        stream, near = cm.Stream(0), cm.DeviceBuffer(8, device=0)
        far = cm.DeviceBuffer.full(8, 7, "u1", device=1)
        near.copy_from(far, stream)
        cm.Device(1).reset()
        print(near.to_host()[0], cm.testing.races())
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "7 []\n"


@pytest.mark.parametrize("shift", [-100, 100])
@pytest.mark.parametrize("method", ["copy_from", "copy_from_async", "copy_to", "copy_to_async"])
@pytest.mark.parametrize("kind", ["managed", "mapped"])
def test_a_copy_may_overlap_its_own_memory_as_the_host_sees_it(kind, method, shift):
    expected = np.arange(N, dtype="int32")
    if kind == "managed":
        buf = cm.ManagedBuffer.from_host(expected)
        host = buf.numpy()
    else:
        host = cm.PinnedHostBuffer.from_host(expected, mapped=True)
        buf = cm.DeviceBuffer.from_ptr(host.device_ptr, N, "int32", owner=host)
    ours, theirs = slice(200, 700), slice(200 + shift, 700 + shift)
    getattr(buf[ours], method)(host[theirs])
    target, source = (ours, theirs) if "from" in method else (theirs, ours)
    expected[target] = expected[source].copy()
    assert buf.to_host().tolist() == expected.tolist()


def test_copying_managed_memory_onto_itself_needs_no_other():
    buf = cm.ManagedBuffer.from_host(np.arange(N))
    before = cm.get_pool().stats().total_allocations
    buf.copy_from(buf.numpy())
    buf.copy_to(buf.numpy())
    assert buf.numpy().tolist() == list(range(N))
    assert cm.get_pool().stats().total_allocations == before


def test_sharing_waits_for_the_oldest_of_very_many_recorded_streams(cuda, pool):
    streams, buf = new_streams(20), cm.DeviceBuffer.zeros(N, pool=pool)
    buf.ipc_handle()
    with held_briefly(streams[0]) as released:
        cuda.memset(buf.ptr, 1, N, streams[0].handle)
        for stream in streams:
            buf.record_stream(stream)
        buf.ipc_handle()
        assert released.is_set()
