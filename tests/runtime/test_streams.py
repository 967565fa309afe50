"""Stream: our own, the default ones, and other libraries'."""

import copy
import ctypes
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as bindings
from support import rawcuda
from support.rawcuda import Status

import cudamem as cm
from cudamem.runtime.spare_streams import drop_spares


def live_streams():
    drop_spares()
    return cm.testing.handles()["streams"]


class Theirs:
    """Another library's stream object."""

    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


FORMS = {
    "integer": int,
    "numpy": np.uint64,
    "cuda-python": bindings.CUstream,
    "protocol": Theirs,
    "borrowed": cm.Stream.borrow,
}


class TestMaking:
    @pytest.mark.parametrize(("options", "flags"), [({}, 1), ({"blocking": True}, 0)])
    def test_is_non_blocking_unless_asked(self, cuda, options, flags):
        stream = cm.Stream(**options)
        assert cuda.get("cuStreamGetFlags", stream.handle, kind=ctypes.c_uint) == flags

    def test_priority_is_clamped_to_what_the_device_offers(self):
        assert cm.Stream().priority == cm.Stream(priority=2**40).priority == 0
        assert cm.Stream(priority=-1).priority == -1
        assert cm.Stream(priority=-(2**40)).priority == cm.Stream(priority=-100).priority < 0

    def test_a_bad_priority(self):
        with pytest.raises(TypeError, match="priority"):
            cm.Stream(priority="high")

    def test_says_who_it_is(self):
        stream = cm.Stream()
        assert stream.__cuda_stream__() == (0, stream.handle)
        assert hex(stream.handle) in repr(stream)
        assert len({stream, cm.Stream.borrow(stream.handle), cm.Stream()}) == 2

    @pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
    def test_refuses_to_be_pickled(self, duplicate):
        for stream in (cm.Stream(), cm.Device().default_stream):
            with pytest.raises(TypeError, match="cannot be pickled"):
                duplicate(stream)

    def test_the_default_stream_has_several_names_and_cannot_be_closed(self):
        default = cm.Device().default_stream
        assert default == cm.Stream.borrow(0) == cm.Stream.borrow(1) == cm.DeviceBuffer(1).stream
        assert default != cm.Stream.borrow(2)
        default.close()
        cm.Device().default_stream.synchronize()
        assert default.query()

    def test_can_be_subclassed(self):
        class Named(cm.Stream):
            def __init__(self, name):
                super().__init__(priority=-1)
                self.name = name

        assert cm.DeviceBuffer.zeros(1, stream=Named("copies")).stream.name == "copies"

    def test_one_that_was_never_initialised_counts_as_closed(self):
        with pytest.raises(ValueError, match="closed"):
            cm.Stream.__new__(cm.Stream).synchronize()


class TestOrdering:
    def test_query_tells_busy_from_idle(self):
        stream = cm.Stream()
        with cm.testing.hold(stream):
            assert stream.query() is False
        stream.synchronize()
        assert stream.query() is True

    @pytest.mark.parametrize("form", [cm.Stream.record, lambda s: s, lambda s: s.handle, "theirs"])
    def test_wait_orders_work_that_cudamem_knows_nothing_of(self, cuda, own, form):
        first, second, address = cm.Stream(), cm.Stream(), own.memory(4)
        with cm.testing.hold(first):
            cuda.memset(address, 1, 4, first.handle)
            second.wait(Theirs(first.handle) if form == "theirs" else form(first))
            cuda.memset(address, 2, 2, second.handle)
            assert not second.query()
        assert cuda.download(address, 4, second.handle) == b"\2\2\1\1"

    def test_waiting_for_itself_changes_nothing(self):
        stream = cm.Stream()
        stream.wait(stream)
        stream.synchronize()
        assert stream.query()

    def test_a_fork_starts_after_its_parent(self, cuda, own):
        parent, address = cm.Stream(priority=-1), own.memory(4)
        cuda.memset(address, 3, 4, parent.handle)
        child = parent.fork()
        assert child != parent
        assert child.priority == parent.priority
        assert cuda.download(address, 4, child.handle) == b"\3" * 4

    @pytest.mark.parametrize("failing", [False, True])
    def test_a_scope_synchronises_however_it_ends(self, cuda, own, failing):
        stream, source, target = cm.Stream(), own.memory(4), own.pinned(4)
        ctypes.memset(target, 0, 4)
        try:
            with stream.scope() as inside:
                cuda.memset(source, 4, 4, inside.handle)
                cuda.copy(target, source, 4, inside.handle)
                if failing:
                    raise KeyError
        except KeyError:
            assert failing
        assert ctypes.string_at(target, 4) == b"\4" * 4

    def test_synchronize_lets_other_threads_run(self):
        stream = cm.Stream()
        with ThreadPoolExecutor(1) as thread:
            with cm.testing.hold(stream):
                waiting = thread.submit(stream.synchronize)
                assert not any(stream.query() for _ in range(1000))
                assert not waiting.done()
                stream.close()  # under the waiter's feet, unless it has not begun
            assert isinstance(waiting.exception(), (type(None), ValueError))


class TestBorrowing:
    @pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
    def test_work_goes_to_the_stream_that_was_named(self, cuda, own, form):
        handle = own.stream()
        buf = cm.DeviceBuffer(4, stream=form(handle))
        assert buf.stream.handle == cm.Stream.borrow(form(handle)).handle == handle
        with cm.testing.hold(form(handle)):
            buf.memset(6)
            assert cuda.status("cuStreamQuery", handle) == Status.NOT_READY
        assert cuda.download(buf.ptr, 4, handle) == b"\6" * 4

    @pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
    @pytest.mark.parametrize("handle", [0, 1, 2])
    def test_the_default_streams_in_every_form(self, form, handle):
        buf = cm.DeviceBuffer.full(2, 8, "int8", stream=form(handle))
        assert buf.stream.handle == max(handle, 1)
        assert buf.to_host().tolist() == [8, 8]

    def test_the_handle_is_never_destroyed(self, cuda, own):
        handle = own.stream()
        with cm.Stream.borrow(handle) as stream:
            assert "borrowed" in repr(stream)
        del stream
        assert cuda.status("cuStreamSynchronize", handle) == Status.SUCCESS

    @pytest.mark.parametrize(
        "wrap",
        [
            lambda owner: cm.Stream.borrow(owner.handle, owner),
            cm.Stream.borrow,
            lambda owner: cm.DeviceBuffer(1, stream=owner),
            lambda owner: cm.DeviceBuffer(1, stream=cm.Stream.borrow(owner.handle, owner)),
        ],
    )
    def test_the_owner_lives_until_the_wrapper_is_closed(self, own, wrap):
        owner = Theirs(own.stream())
        alive, wrapper = weakref.ref(owner), wrap(owner)
        del owner
        assert alive() is not None
        wrapper.close()
        assert alive() is None

    def test_an_owner_that_keeps_its_wrapper_is_collected(self, own):
        owner = Theirs(own.stream())
        owner.wrapper = cm.Stream.borrow(owner.handle, owner)
        owner.buffer = cm.DeviceBuffer.zeros(1, stream=owner)
        alive = weakref.ref(owner)
        del owner
        gc.collect()
        assert alive() is None

    def test_a_stream_that_its_library_has_closed_is_refused(self, cuda):
        theirs = Theirs(cuda.create_stream())
        buf = cm.DeviceBuffer.full(2, 3, "int8", stream=theirs)
        cuda.destroy_stream(theirs.handle)
        theirs.handle = 0
        with pytest.raises(ValueError, match="closed"):
            buf.zero()
        assert buf.to_host(stream=0).tolist() == [3, 3]

    def test_a_wrapper_of_a_closed_stream_is_refused(self):
        stream = cm.Stream()
        wrappers = [cm.Stream.borrow(stream), cm.Stream.borrow(stream.handle, stream)]
        wrappers.append(cm.Stream.borrow(stream, owner=object()))
        stream.close()
        for wrapper in wrappers:
            with pytest.raises(ValueError, match="closed"):
                _ = wrapper.handle

    @pytest.mark.parametrize("bad", [3, -1, 2**64, 1.0, True, "default", Theirs(None), Theirs(-1)])
    def test_what_cannot_be_a_stream(self, bad):
        for use in (cm.Stream.borrow, cm.Stream().wait, lambda s: cm.DeviceBuffer(1, stream=s)):
            with pytest.raises((TypeError, ValueError), match="stream|handle"):
                use(bad)

    @pytest.mark.parametrize("answer", [None, 0, (0,), (1, 0), (0, 0, 0)])
    def test_a_malformed_protocol(self, answer):
        theirs = type("Odd", (), {"__cuda_stream__": lambda self: answer})()
        with pytest.raises(TypeError, match="__cuda_stream__"):
            cm.Stream.borrow(theirs)


class TestClosing:
    def test_does_not_wait_and_queued_work_still_runs(self, cuda, own):
        stream, address = cm.Stream(), own.memory(4)
        with cm.testing.hold(stream):
            cuda.memset(address, 5, 4, stream.handle)
            done = stream.record()
            stream.close()
            assert not done.query()
        done.synchronize()
        assert cuda.download(address, 4) == b"\5" * 4

    def test_every_later_use_raises(self):
        with cm.Stream() as stream:
            pass
        stream.close()
        assert "closed" in repr(stream)
        for name in ("handle", "device", "priority", "is_capturing", "capture_status"):
            with pytest.raises(ValueError, match="closed"):
                getattr(stream, name)
        kind = cm.Stream
        for use in (
            *(kind.synchronize, kind.query, kind.record, kind.fork, kind.scope, kind.__enter__),
            *(kind.borrow, cm.Stream().wait, cm.Event().record, cm.DeviceBuffer(1).zero),
        ):
            with pytest.raises(ValueError, match="closed"):
                use(stream)

    def test_buffers_go_on_using_it(self):
        with cm.Stream() as stream:
            buf = cm.DeviceBuffer(2, stream=stream)
        buf.memset(7)
        again = buf.stream
        assert buf.to_host().tolist() == [7, 7]
        del buf
        again.synchronize()
        assert again.query()

    def test_inside_its_own_scope(self):
        stream = cm.Stream()
        with stream.scope():
            buf = cm.DeviceBuffer.zeros(2, stream=stream)
            stream.close()
        assert buf.to_host().tolist() == [0, 0]

    @pytest.mark.sim
    def test_the_handle_goes_with_its_last_user(self):
        before = live_streams()
        cm.Stream().fork()
        with cm.Stream() as stream:
            buf = cm.DeviceBuffer.zeros(1, stream=stream)
        assert live_streams() == before + 1
        buf.close()
        assert live_streams() == before

    @pytest.mark.sim
    @pytest.mark.parametrize("function", ["cuStreamCreateWithPriority", "cuStreamGetId"])
    def test_a_failed_constructor_leaks_nothing(self, function):
        before = live_streams()
        with cm.testing.fail(function), pytest.raises(cm.CudaError, match="stream"):
            cm.Stream()
        assert live_streams() == before


class TestCapturing:
    def test_is_seen_and_waiting_is_refused_without_ruining_it(self, cuda):
        stream = cm.Stream()
        with cuda.capture(stream.handle) as graph:
            assert stream.is_capturing
            assert stream.capture_status is cm.CaptureStatus.ACTIVE
            for wait in (stream.synchronize, stream.query, cm.Device().synchronize):
                with pytest.raises(cm.CudaError, match="CAPTURE"):
                    wait()
        graph.destroy()
        assert not stream.is_capturing
        for idle in (stream, cm.Device().default_stream):
            assert idle.capture_status is cm.CaptureStatus.NONE

    def test_a_fork_joins_the_capture(self, cuda):
        stream, buf = cm.Stream(), cm.DeviceBuffer.zeros(2)
        cm.Device().synchronize()
        with cuda.capture(stream.handle) as graph:
            branch = stream.fork()
            assert branch.is_capturing
            cuda.memset(buf.ptr, 9, 2, branch.handle)
            stream.wait(branch)
        assert buf.to_host().tolist() == [0, 0]
        graph.launch(stream.handle)
        assert buf.to_host(stream=stream).tolist() == [9, 9]
        graph.destroy()

    def test_a_ruined_capture_is_still_a_capture(self, cuda):
        stream = cm.Stream()
        with pytest.raises(rawcuda.DriverError), cuda.capture(stream.handle):
            cuda.status("cuStreamQuery", stream.handle)
            seen = stream.is_capturing, stream.capture_status
        assert seen == (True, cm.CaptureStatus.INVALIDATED)
        assert cm.DeviceBuffer.zeros(1, stream=stream).to_host().tolist() == [0]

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
