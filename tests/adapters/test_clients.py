"""The Client behind the adapters, among captures, dead streams and other devices."""

import pytest
from support import MIB, run_script

import cudamem as cm
from cudamem.adapters.client import LASTING_STREAMS, client


@pytest.fixture
def library(pool):
    made = client("borrower", LASTING_STREAMS)
    made.use(pool)
    yield made
    made.use(None)


def test_one_graphs_output_stays_for_the_next_graph(cuda, own, pool, library):
    stream, result = own.stream(), own.memory(8)
    with cuda.capture(stream) as first:
        output = library.allocate(2 * MIB, stream)
        cuda.memset(output.ptr, 1, 8, stream)
    first.launch(stream)
    cuda.synchronize()
    with cuda.capture(stream) as second:
        library.allocate(8, stream)
        cuda.copy(result, output.ptr, 8, stream)
        output.free()
    first.destroy()
    cm.Device().synchronize()
    sentinels = [cm.DeviceBuffer.zeros(2 * MIB, pool=pool) for _ in range(3)]
    sentinels[-1].stream.synchronize()
    second.launch(stream)
    assert cuda.download(result, 8, stream) == bytes([1] * 8)
    second.destroy()


def test_other_streams_reuse_their_memory_during_a_capture(cuda, own, pool, library):
    capturing, other = own.stream(), own.stream()
    with cuda.capture(capturing) as graph:
        library.allocate(8, capturing)
        for _ in range(20):
            library.allocate(8 * MIB, other)
    graph.destroy()
    assert pool.stats().reserved_high <= 16 * MIB


@pytest.mark.sim
def test_a_block_may_outlive_the_stream_that_it_was_made_on(cuda, own, library):
    stream = cuda.create_stream()
    block = library.allocate(MIB, stream)
    block.record_stream(own.stream())
    cuda.destroy_stream(stream)
    block.free()
    assert cm.testing.races() == []


@pytest.mark.sim
def test_recording_another_devices_stream_does_not_misplace_it():
    script = """
        from support import rawcuda
        from cudamem.adapters.client import client
        library, cuda = client("borrower"), rawcuda.driver()
        near = library.allocate(8, 0, 0)
        cm.Device(1).make_current()
        busy, other = cuda.create_stream(), cuda.create_stream()
        near.record_stream(busy)
        block = library.allocate(2**21, busy, 1)
        address = block.ptr
        with cuda.hold(busy):
            block.free()
            print(library.allocate(2**21, other, 1).ptr == address)
    """
    assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "False\n"
