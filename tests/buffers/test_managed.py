"""ManagedBuffer: one memory for the host and the devices."""

import copy
import pickle

import numpy as np
import pytest
from support import MIB, run_script
from support.buffers import (
    DTYPES,
    assert_same,
    held_briefly,
    is_stuck,
    new_streams,
    sample,
    settle,
    values,
)

import cudamem as cm

HOST = cm.Location.host()


def is_managed(buf):
    kind = cm.pointer_info(buf.ptr).memory_type
    return type(buf) is cm.ManagedBuffer and kind is cm.MemoryType.MANAGED and buf.pool is None


def frees():
    return cm.testing.calls().get("cuMemFree", 0)


class TestMaking:
    @pytest.mark.parametrize("attach", ["global", cm.Attach.HOST])
    def test_every_constructor_gives_managed_memory(self, attach):
        kind, sevens = cm.ManagedBuffer, np.full((2, 3), 7)
        options = {"attach": attach, "stream": cm.Stream()}
        made = [
            kind.full((2, 3), 7, **options),
            kind.from_host(sevens.astype(">i8"), **options),
            kind.from_host(cm.PinnedHostBuffer.from_host(sevens), **options),
            kind.from_host_async(sevens.tolist(), **options),
        ]
        for buf in made:
            assert is_managed(buf) and buf.stream == options["stream"]
            assert_same(buf.numpy(), sevens)
        assert values(kind.zeros(5, "float32", **options)) == {0}

    def test_views_copies_and_pickles_stay_managed(self):
        buf = cm.ManagedBuffer.from_host(np.arange(6).reshape(2, 3)).as_readonly()
        views = [buf[:], buf.reshape(2, 3), buf.view("int64"), cm.asbuffer(buf)]
        copies = [buf.copy(), copy.copy(buf), copy.deepcopy(buf), pickle.loads(pickle.dumps(buf))]
        for other in views + copies:
            assert is_managed(other)
            assert_same(other.numpy(), buf.to_host())
        assert [other.ptr == buf.ptr for other in views + copies] == [True] * 4 + [False] * 4
        assert [other.readonly for other in copies] == [False, False, True, True]

    def test_only_its_own_pickles_need_the_newer_format(self):
        kinds = (cm.DeviceBuffer, cm.PinnedHostBuffer, cm.ManagedBuffer)
        assert [kind.zeros(1).__reduce__()[1][0] for kind in kinds] == [1, 1, 2]

    def test_an_empty_one_can_do_everything(self):
        buf = cm.ManagedBuffer((0, 3), "int16")
        buf.prefetch(0)
        buf.advise("set_read_mostly")
        buf.attach(cm.Stream())
        assert (buf.ptr, buf.numpy().shape, buf.copy().shape) == (0, (0, 3), (0, 3))
        assert (buf.read_mostly, buf.preferred_location, buf.accessed_by) == (False, None, set())

    def test_what_makes_no_sense_raises(self):
        kind, buf = cm.ManagedBuffer, cm.ManagedBuffer(8)
        for use, message in [
            (lambda: kind.unpooled(8), "never pooled"),
            (lambda: kind.from_ptr(buf.ptr, 8), "DeviceBuffer.from_ptr"),
            (lambda: kind.adopt(buf.ptr, 8), "cannot adopt"),
            (lambda: kind.zeros(8, pool=cm.get_pool()), "pool"),
            (lambda: kind(8, attach="single"), r"attach\(stream\)"),
            (lambda: kind(8, attach=None), "NoneType"),
            (lambda: kind(-1), "negative"),
            (lambda: buf.__init__(8), "already"),
            (buf.detach, "not managed memory"),
            (cm.DeviceBuffer.copy(buf).numpy, "not managed"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                use()

    @pytest.mark.parametrize("how", ["closed", "never made"])
    def test_use_after_close(self, how):
        buf = cm.ManagedBuffer.__new__(cm.ManagedBuffer)
        if how == "closed":
            buf.__init__(8)
            buf.close()
        for use in (
            *(buf.numpy, buf.wait, buf.copy, buf.__reduce__, lambda: buf.prefetch(0)),
            *(lambda: buf.advise(1, 0), lambda: buf.attach(0), lambda: buf.accessed_by),
        ):
            with pytest.raises(ValueError, match="closed"):
                use()

    @pytest.mark.sim
    def test_running_out(self):
        with pytest.raises(cm.OutOfMemoryError, match="managed bytes"):
            cm.ManagedBuffer(2**60)


class TestOnTheHost:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_both_sides_see_each_others_writes(self, dtype):
        data, buf = sample((2, 3), dtype), cm.ManagedBuffer((2, 3), dtype)
        buf[0].numpy()[...] = data[0]
        buf[1].copy_from(cm.DeviceBuffer.from_host(data[1]))
        assert_same(buf.to_host(), data)
        assert_same(np.asarray(buf), data)

    def test_an_array_keeps_the_memory_and_its_permissions(self):
        buf = cm.ManagedBuffer.full((), 7)
        array, frozen = buf.numpy(), buf.as_readonly().numpy()
        buf.close()
        del buf
        settle()
        array += 1
        assert (frozen.item(), frozen.flags.writeable) == (8, False)

    @pytest.mark.parametrize("how", ["queued", "own", "recorded", "attached", "dlpack"])
    def test_numpy_waits_for_every_stream_that_the_buffer_knows(self, cuda, how):
        stream = cm.Stream()
        buf = cm.ManagedBuffer.zeros(8, stream=stream if how == "own" else None)
        if how == "recorded":
            buf.record_stream(stream)
        elif how == "attached":
            buf.attach(stream)
        elif how == "dlpack":
            buf.__dlpack__(stream=stream.handle)
        cm.Device().synchronize()
        with held_briefly(stream) as released:
            if how == "queued":
                buf.memset(3, stream)
            else:
                cuda.memset(buf.ptr, 3, 8, stream.handle)
            assert values(buf.numpy()) == {3} and released.is_set()

    def test_numpy_does_not_wait_for_another_slice(self):
        buf, stream = cm.ManagedBuffer.zeros(16), cm.Stream()
        buf.wait()
        with cm.testing.hold(stream):
            buf[8:].memset(1, stream)
            assert values(buf[:8].numpy()) == {0}

    def test_arrays_over_it_are_ordered_like_any_other(self):
        buf, stream = cm.ManagedBuffer.zeros(8), cm.Stream()
        array, twin = buf.numpy(), cm.DeviceBuffer.zeros(8)
        with held_briefly(stream):
            buf.memset(4, stream)
            twin.copy_from(array)
        assert values(twin) == {4}
        twin.memset(5)
        twin.copy_to_async(array, stream)
        assert values(buf) == {5}

    def test_other_libraries_take_it_as_device_memory(self):
        buf = cm.ManagedBuffer.full(4, 2, "int32")
        assert buf.__dlpack_device__() == (2, 0)
        assert cm.from_dlpack(buf.__dlpack__()).ptr == buf.__cuda_array_interface__["data"][0]

    @pytest.mark.gpu
    def test_a_kernel_of_cupys(self):
        cupy = pytest.importorskip("cupy")
        buf = cm.ManagedBuffer.full(4, 2, "int32")
        cupy.from_dlpack(buf)[...] *= 21
        assert values(buf.numpy()) == {42}


class TestHints:
    @pytest.fixture
    def buf(self):
        return cm.ManagedBuffer.full(MIB, 1, "uint8")

    @pytest.mark.parametrize(
        ("location", "expected"),
        [
            (0, cm.Location("device", 0)),
            ("host", HOST),
            (cm.Location.numa(0), cm.Location.numa(0)),
        ],
        ids=str,
    )
    def test_prefetch_and_preference(self, buf, location, expected):
        assert buf.last_prefetch_location is buf.preferred_location is None
        buf.prefetch(location, cm.Stream())
        buf.advise("set_preferred_location", location)
        assert values(buf.numpy()) == {1}
        assert buf.last_prefetch_location == expected
        # Driver 580 accepts a preference for a node without reporting it back.
        unreported = expected.kind == "numa" and not cm.testing.is_simulated()
        assert buf.preferred_location in (expected, None if unreported else expected)
        buf.advise(cm.Advice.UNSET_PREFERRED_LOCATION)
        assert buf.preferred_location is None

    def test_the_nearest_node(self, buf):
        buf.prefetch(cm.Location.numa_current())
        buf.wait()
        assert buf.last_prefetch_location.kind in ("numa", "host")

    def test_a_slice_has_advice_of_its_own(self, buf):
        half = buf[: MIB // 2]
        half.advise("set_read_mostly")
        assert (half.read_mostly, buf.read_mostly) == (True, False)
        buf.advise("unset_read_mostly")
        assert not half.read_mostly

    def test_accessed_by(self, buf):
        buf.advise("set_accessed_by")
        buf.advise("set_accessed_by", HOST)
        assert buf.accessed_by == {HOST, cm.Location.device(0)}
        buf.advise("unset_accessed_by", cm.Device(0))
        assert buf.accessed_by == {HOST}

    @pytest.mark.sim
    def test_prefetch_follows_writes_and_attach_follows_reads(self, buf):
        busy, first, second = new_streams(3)
        twin = cm.DeviceBuffer(MIB)
        with cm.testing.hold(busy):
            twin.copy_from(buf, busy)
            buf.attach(first)
            buf.prefetch(0, second)
            assert is_stuck(first) and is_stuck(second)

    @pytest.mark.parametrize("mode", cm.Attach)
    def test_the_host_can_use_it_in_every_mode(self, buf, mode):
        buf.attach(cm.Stream(), mode)
        assert values(buf.numpy()) == {1}

    def test_bad_hints(self, buf):
        for use, message in [
            (lambda: buf.prefetch(None), "location"),
            (lambda: buf.prefetch(99), "no device 99"),
            (lambda: buf.prefetch(cm.Location("moon", 0)), "kind of location"),
            (lambda: cm.Location.numa(-1), "no NUMA node"),
            (lambda: buf.advise("hurry"), "Advice"),
            (lambda: buf.advise("set_accessed_by", cm.Location.numa(0)), "device or the host"),
            (lambda: buf.attach(0), "default stream"),
            (lambda: buf[1:].attach(cm.Stream()), "whole"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                use()

    def test_a_capture_refuses_hints_and_survives(self, buf, cuda):
        stream = cm.Stream()
        buf.wait()
        with cuda.capture(stream.handle) as graph:
            for use in (lambda: buf.prefetch(0, stream), lambda: buf.attach(stream)):
                with pytest.raises(cm.CudaError, match="cannot be captured"):
                    use()
            made = cm.ManagedBuffer.full(8, 2, "uint8", stream=stream)
        graph.launch(stream.handle)
        assert values(made.numpy()) == {2}
        graph.destroy()

    @pytest.mark.sim
    def test_drivers_before_12_2_go_by_ordinal(self):
        script = """
            import pytest
            buf = cm.ManagedBuffer(8)
            buf.prefetch("host")
            buf.advise("set_preferred_location", 1)
            pytest.raises(cm.NotSupportedError, buf.prefetch, cm.Location.numa(0)).match("12.2")
            print(buf.last_prefetch_location.kind, buf.preferred_location.id)
        """
        assert run_script(script, CUDAMEM_SIM_VERSION=12000, CUDAMEM_SIM_DEVICES=2) == "host 1\n"


class TestFreeing:
    def test_never_waits_and_queued_work_still_reads_it(self):
        stream, result = cm.Stream(), cm.DeviceBuffer.zeros(8)
        buf = cm.ManagedBuffer.full(8, 6, "uint8")
        buf.wait()
        with cm.testing.hold(stream):
            result.copy_from(buf, stream)
            buf.close()
        assert values(result) == {6}

    @pytest.mark.sim
    def test_happens_at_close_or_once_the_device_is_idle(self):
        settle()
        stream, before = cm.Stream(), frees()
        cm.ManagedBuffer(8).close()
        assert frees() == before + 1
        with cm.testing.hold(stream):
            cm.ManagedBuffer(8).close()
            assert frees() == before + 1
        settle()
        assert frees() == before + 2

    @pytest.mark.sim
    @pytest.mark.parametrize(("size", "count", "most"), [(8, 2500, 1024), (64 * MIB, 20, 4)])
    def test_a_loop_that_never_synchronises_piles_up_little(self, size, count, most):
        settle()
        before = frees()
        for made in range(1, count):
            cm.ManagedBuffer(size)[:8].zero()
            assert made % 19 or made - (frees() - before) <= most

    @pytest.mark.sim
    def test_a_failure_is_a_warning(self):
        script = """
            import pytest
            with cm.testing.fail("cuMemFree"), pytest.warns(RuntimeWarning, match="managed"):
                cm.ManagedBuffer(8).close()
        """
        run_script(script)
