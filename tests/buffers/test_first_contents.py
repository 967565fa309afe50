"""Making one small buffer after another from a host array keeps order, and leaks nothing."""

import numpy as np
import pytest
from support import KIB
from support.buffers import held_briefly, is_stuck, new_streams, settle, values

import cudamem as cm

SIZE = 4 * KIB


@pytest.fixture
def streams():
    return new_streams(2)


@pytest.fixture
def ones(streams):
    """An array that has just been uploaded into many new buffers in a row."""
    array = np.ones(SIZE, "uint8")
    for _ in range(100):
        cm.DeviceBuffer.from_host(array)
    settle()
    return array


@pytest.mark.parametrize("by_address", [False, True], ids=["itself", "by address"])
def test_another_stream_follows_the_first_contents(ones, streams, by_address):
    spare = cm.DeviceBuffer(SIZE, stream=streams[0])
    with cm.testing.hold(cm.DeviceBuffer(0).stream):
        buf = cm.DeviceBuffer.from_host(ones)
        ones[:] = 2
        name = cm.DeviceBuffer.from_ptr(buf.ptr, SIZE, stream=streams[0]) if by_address else buf
        spare.copy_from_async(name)
        assert is_stuck(streams[0])
    assert values(spare) == {1}


def test_the_first_contents_follow_a_download_into_the_array(ones, streams):
    twos = cm.DeviceBuffer.full(SIZE, 2, "uint8", stream=streams[0])
    twos.copy_to_async(
        np.empty_like(ones)
    )  # pinning its staging buffer would wait for a held stream
    settle()
    with held_briefly(streams[0]):
        twos.copy_to_async(ones)
        assert values(cm.DeviceBuffer.from_host(ones)) == {2}


@pytest.mark.sim
def test_first_contents_that_fail_leave_nothing_held(ones, pool):
    with cm.testing.fail("cuMemcpyHtoDAsync"), pytest.raises(cm.CudaError):
        cm.DeviceBuffer.from_host(ones, pool=pool)
    assert pool.stats().allocations == 0
    pool.sleep()
