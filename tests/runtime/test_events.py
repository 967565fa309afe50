"""Event: our own, and other libraries'."""

import ctypes
import pickle
import weakref

import pytest
from cuda.bindings import driver as bindings
from support import MIB
from support.rawcuda import Status

import cudamem as cm


class Owner:
    pass


class TestRecording:
    def test_one_never_recorded_has_finished(self):
        event, stream = cm.Event(), cm.Stream()
        event.synchronize()
        stream.wait(event)
        assert event.query() is True
        assert stream.query() is True

    @pytest.mark.parametrize("option", [None, "timing", "blocking", "interprocess"])
    def test_follows_the_work_before_it(self, option):
        stream, event = cm.Stream(), cm.Event(**({option: True} if option else {}))
        with cm.testing.hold(stream):
            assert stream.record(event) is event
            assert event.query() is False
        event.synchronize()
        assert event.query() is True

    def test_does_not_follow_the_work_after_it(self):
        stream = cm.Stream()
        event = stream.record()
        with cm.testing.hold(stream):
            event.synchronize()
            assert event.query()

    def test_goes_on_the_default_stream_unless_told(self):
        event = cm.Event()
        with cm.testing.hold(0):
            event.record()
            assert not event.query()

    @pytest.mark.parametrize("form", [int, bindings.CUstream])
    def test_takes_another_librarys_stream(self, own, form):
        handle, event = own.stream(), cm.Event()
        with cm.testing.hold(handle):
            event.record(form(handle))
            assert not event.query()

    def test_a_wait_is_for_the_recording_that_it_saw(self):
        busy, idle, waiter = cm.Stream(), cm.Stream(), cm.Stream()
        with cm.testing.hold(busy):
            event = busy.record()
            waiter.wait(event)
            event.record(idle)
            event.close()
            assert not any(waiter.query() for _ in range(10))

    def test_asking_does_not_ruin_somebodys_capture(self, cuda, own):
        event = cm.Stream().record()
        with cuda.capture(own.stream()) as graph:
            event.synchronize()
            assert event.query()
        graph.destroy()

    def test_asking_about_one_recorded_in_a_capture_is_refused_and_spares_it(self, cuda, own):
        stream, event, target = own.stream(), cm.Event(), own.memory(4)
        with cuda.capture(stream) as graph:
            event.record(stream)
            for ask in (event.query, event.synchronize):
                with pytest.raises(cm.CudaError, match="recorded in a capture"):
                    ask()
            cuda.memset(target, 7, 4, stream)
        graph.launch(stream)
        assert cuda.download(target, 4, stream) == b"\7" * 4
        graph.destroy()

    def test_a_stream_records_only_events(self):
        with pytest.raises(TypeError, match="Event"):
            cm.Stream().record(cm.Stream())


class TestTiming:
    def test_waits_for_both_and_agrees_with_the_driver(self, cuda):
        stream, start, end = cm.Stream(), cm.Event(timing=True), cm.Event(timing=True)
        start.record(stream)
        cm.DeviceBuffer.zeros(MIB, stream=stream)
        end.record(stream)
        milliseconds = start.elapsed_time(end)
        assert end.query()
        assert milliseconds >= 0
        assert milliseconds == cuda.create(
            "cuEventElapsedTime", start.handle, end.handle, kind=ctypes.c_float
        )

    def test_mistakes_are_named(self):
        stream = cm.Stream()
        timed = stream.record(cm.Event(timing=True))
        with pytest.raises(ValueError, match="timing=True"):
            timed.elapsed_time(stream.record())
        with pytest.raises(ValueError, match="recorded"):
            cm.Event(timing=True).elapsed_time(timed)
        with pytest.raises(TypeError):
            timed.elapsed_time(None)
        with pytest.raises(ValueError, match="interprocess"):
            cm.Event(timing=True, interprocess=True)


class TestBorrowing:
    @pytest.mark.parametrize("form", [int, bindings.CUevent])
    def test_orders_our_stream_after_theirs(self, cuda, own, form):
        theirs, handle, address, ours = own.stream(), own.event(), own.memory(4), cm.Stream()
        event = cm.Event.borrow(form(handle))
        assert event.handle == handle
        with cm.testing.hold(theirs):
            cuda.memset(address, 1, 4, theirs)
            cuda.call("cuEventRecord", handle, theirs)
            ours.wait(event)
            assert not event.query()
        assert cuda.download(address, 4, ours.handle) == b"\1" * 4

    def test_a_stream_waits_for_cuda_pythons_event_as_it_is(self, cuda, own):
        theirs, handle, ours = own.stream(), own.event(), cm.Stream()
        with cm.testing.hold(theirs):
            cuda.call("cuEventRecord", handle, theirs)
            ours.wait(bindings.CUevent(handle))
            assert not ours.query()

    def test_cuda_pythons_other_handles_are_not_taken_for_it(self, own):
        with pytest.raises(TypeError, match="CUstream"):
            cm.Event.borrow(bindings.CUstream(own.stream()))

    def test_keeps_the_owner_until_closed_and_never_destroys_the_handle(self, cuda, own):
        owner, handle = Owner(), own.event()
        alive, event = weakref.ref(owner), cm.Event.borrow(handle, owner)
        del owner
        assert alive() is not None
        event.close()
        assert alive() is None
        assert cuda.status("cuEventQuery", handle) == Status.SUCCESS

    def test_the_driver_judges_whether_it_can_time(self, own):
        stream = cm.Stream()
        timed, plain = (stream.record(cm.Event.borrow(own.event(on))) for on in (True, False))
        assert timed.elapsed_time(timed) == 0
        with pytest.raises(cm.CudaError, match="INVALID_HANDLE"):
            timed.elapsed_time(plain)

    @pytest.mark.parametrize("handle", [0, 1, -1, 2**64, None, 1.5])
    def test_what_cannot_be_an_event(self, handle):
        with pytest.raises((TypeError, ValueError), match="handle"):
            cm.Event.borrow(handle)


class TestClosing:
    def test_every_later_use_raises(self):
        with cm.Event(timing=True) as event:
            assert hex(event.handle) in repr(event)
        event.close()
        assert "closed" in repr(event)
        kind, stream = cm.Event, cm.Stream()
        for use in (
            *(kind.record, kind.query, kind.synchronize, kind.__enter__, stream.record),
            *(stream.wait, cm.Event(timing=True).elapsed_time, lambda e: e.handle),
        ):
            with pytest.raises(ValueError, match="closed"):
                use(event)

    def test_refuses_to_be_pickled(self):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(cm.Event())

    @pytest.mark.sim
    def test_closed_dropped_and_failed_events_leave_no_handle(self):
        first, second = cm.Stream(), cm.Stream()
        before = cm.testing.handles()["events"]
        closed = first.record()
        closed.close()
        first.record()
        second.wait(first)
        for function in ("cuEventCreate", "cuEventRecord", "cuStreamWaitEvent"):
            with cm.testing.fail(function), pytest.raises(cm.CudaError):
                second.wait(first)
        assert cm.testing.handles()["events"] == before

    @pytest.mark.sim
    def test_a_failed_destructor_is_a_warning(self, cuda):
        event = cm.Event()
        handle = event.handle
        with cm.testing.fail("cuEventDestroy"), pytest.warns(RuntimeWarning, match="event"):
            del event
        cuda.destroy_event(handle)
