"""Work that another library has queued on shared memory, on streams that it never names."""

import copy
import pickle

import numpy as np
import pytest
from support.buffers import Foreign, held_briefly, settle, values
from support.rawdlpack import Consumed

import cudamem as cm


def by_interface(buf):
    return buf, buf.__cuda_array_interface__["data"][0]


def by_dlpack(buf):
    with Consumed(buf.__dlpack__(stream=1)) as tensor:
        return buf, tensor.ptr


def imported(buf):
    return cm.asbuffer(Foreign.over(buf)), buf.ptr


def through_a_file(buf, folder):
    cm.save(folder / "x.npy", buf)
    return np.load(folder / "x.npy")


def into_pinned(buf, folder):
    buf.copy_to(pin := cm.PinnedHostBuffer(buf.shape, buf.dtype))
    return pin.numpy()


READS = {
    "to_host": lambda buf, _: buf.to_host(),
    "a view": lambda buf, _: buf[1:].to_host(),
    "pinned": into_pinned,
    "pickle": lambda buf, _: pickle.loads(pickle.dumps(buf)),
    "deepcopy": lambda buf, _: copy.deepcopy(buf),
    "save": through_a_file,
}


@pytest.mark.parametrize("share", [by_interface, by_dlpack, imported])
class TestBlockingCopies:
    @pytest.mark.parametrize("read", READS)
    def test_a_read_sees_it(self, cuda, scope, tmp_path, share, read):
        theirs, (buf, address) = scope.stream(), share(cm.DeviceBuffer.zeros(4096))
        READS[read](buf, tmp_path)  # so that nothing is allocated below, which could wait
        settle()
        with held_briefly(theirs):
            cuda.memset(address, 1, 4096, theirs)
            assert values(READS[read](buf, tmp_path)) == {1}

    def test_a_write_comes_after_it(self, cuda, scope, share):
        theirs, (buf, address) = scope.stream(), share(cm.DeviceBuffer.zeros(4096))
        buf.copy_from(np.zeros(4096, "u1"))
        settle()
        with held_briefly(theirs):
            cuda.memset(address, 1, 4096, theirs)
            buf.copy_from(np.full(4096, 2, "u1"))
        settle()
        assert values(buf) == {2}

    def test_naming_a_stream_waits_for_no_other(self, scope, share):
        theirs, (buf, _) = scope.stream(), share(cm.DeviceBuffer.zeros(4096))
        assert values(buf) == {0}
        with cm.testing.hold(theirs):
            assert values(buf.to_host(stream=buf.stream)) == {0}


def test_a_buffer_that_was_never_exported_waits_for_nothing_unrelated(scope, pool):
    theirs, ours = scope.stream(), cm.Stream()
    exported, buf = (cm.DeviceBuffer.full(4096, 3, "u1", pool=pool) for _ in range(2))
    by_interface(exported)
    buf.copy_from(buf.to_host())
    with cm.testing.hold(theirs), cm.testing.hold(ours):
        buf.copy_from(buf.to_host() + 1)
        assert values(buf) == {4}


@pytest.mark.parametrize("share", [by_interface, by_dlpack])
def test_its_memory_is_not_reused_under_that_work(cuda, scope, pool, share):
    theirs, result = scope.stream(), scope.memory(4096)
    buf, address = share(cm.DeviceBuffer.full(4096, 1, "u1", pool=pool))
    settle()
    with held_briefly(theirs):
        cuda.copy(result, address, 4096, theirs)
        del buf
        cm.DeviceBuffer.full(4096, 2, "u1", pool=pool).to_host()
    assert set(cuda.download(result, 4096, theirs)) == {1}
